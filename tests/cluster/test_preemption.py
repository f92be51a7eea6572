"""Preemption in every mode, with nothing set in the profile."""

from pathlib import Path

import pytest
from project import until
from weights import largest_difference

import jobctl

LONG = "args: {steps: 100000, step-seconds: 0.1}\n"


def await_attempts(run, count):
    until(lambda: len(jobctl.show(run.id).attempts) >= count)
    return jobctl.show(run.id).attempts


def preempt_attempt(slurm, project, run, number, step=1):
    """Returns once the next attempt has begun."""
    project.reach_step(run, step, number)
    slurm.preempt(jobctl.show(run.id).attempts[number - 1].nodes[0])
    until(Path(run.dir, "attempts", str(number + 1)).exists, 180)


@pytest.mark.parametrize("partition", ["killable", "killgrace"])
def test_a_run_goes_on_where_preemption_cancels_jobs(slurm, project, partition):
    project.countdown(LONG + f"resources: {{partition: {partition}}}")
    run = project.submit()
    preempt_attempt(slurm, project, run, 1)
    first, second = await_attempts(run, 2)
    assert first.cause == "preempted"
    if partition == "killgrace":  # without a grace time, a save is a matter of luck
        assert second.resumed_from_step is not None


def test_scancel_in_the_grace_time_is_the_users_cancel(slurm, project):
    code = "import signal, time\nsignal.signal(signal.SIGTERM, lambda *_: print('told'))\nprint('up')\ntime.sleep(999)"
    project.script(code, "resources: {partition: killgrace}")
    run = project.submit()
    until(lambda: "up" in project.output(run))
    slurm.preempt(jobctl.show(run.id).attempts[0].nodes[0])
    until(lambda: "told" in project.output(run))
    slurm("scancel", run.job_id)
    assert len(project.finish(run, "cancelled").attempts) == 1


def test_a_job_that_slurm_holds_after_a_failed_launch_is_released(slurm, project, monkeypatch):
    """Only a sick node gives this reason, so a hold of ours is passed off as one."""
    project.wrap(monkeypatch, "squeue", '$real "$@" | sed "s/JobHeldUser/launch failed requeued held/"')
    project.script("print('ran')", "resources: {sbatch: {hold: true}}")
    assert "ran" in project.output(project.finish(project.submit()))


@pytest.mark.full
@pytest.mark.parametrize("command", ["sacct", "squeue"])
def test_a_hung_command_costs_neither_the_save_nor_the_next_job(slurm, project, monkeypatch, tmp_path, command):
    hang = tmp_path / "hang"
    project.wrap(monkeypatch, command, f'test -e {hang} -a -n "$SLURM_JOB_ID" && exec sleep 99\nexec $real "$@"')
    project.countdown(LONG + "resources: {partition: scavenger}")
    run = project.submit()
    preempt_attempt(slurm, project, run, 1)  # so that there is an allocation to ask sacct about
    project.reach_step(run, 1, 2)
    hang.touch()
    slurm.preempt(jobctl.show(run.id).attempts[1].nodes[0])
    until(lambda: len(list(Path(run.dir).glob("jobs/train-*.stay-*.json"))) == 3, 180)  # the next allocation has begun
    hang.unlink()
    attempts = await_attempts(run, 3)
    assert attempts[2].resumed_from_step > attempts[1].resumed_from_step


@pytest.mark.full
def test_seven_preemptions_by_requeue_do_not_hold_the_job(slurm, project):
    project.countdown(LONG + "resources: {partition: scavenger}")
    run = project.submit()
    for number in range(1, 8):
        preempt_attempt(slurm, project, run, number)
    assert jobctl.show(run.id).state == "running"


@pytest.mark.full
@pytest.mark.timeout(1500)
def test_six_preemptions_in_three_modes_end_in_the_uninterrupted_model(slurm, project, tiny_model):
    slow = """
        import os, time, transformers

        class Slow(transformers.TrainerCallback):
            def on_step_end(self, *args, **options):
                time.sleep(0 if os.path.exists("hurry") else 1)
    """
    project.write("slow.py", slow)
    settings = """
        data: {eval: null}
        training: {max_steps: 300, save_steps: 2, save_total_limit: 1, learning_rate: 1e-3}
        trainer: {callbacks: [slow.py:Slow]}
    """
    project.sft(tiny_model, settings)
    run = project.submit("resources.partition=scavenger")
    number = 1
    for following in ("killable", "killgrace", None):
        for _ in range(2):
            preempt_attempt(slurm, project, run, number, step=3 * number)
            number += 1
        project.reach_step(run, 3 * number, number)
        if following:
            jobctl.save(run.id, stop=True)
            jobctl.resume(run.id, [f"resources.partition={following}"])
            number += 1
    (project.dir / "hurry").touch()
    details = project.finish(run)
    assert [attempt.cause for attempt in details.attempts].count("preempted") == 6
    assert {allocation["partition"] for allocation in details.allocations} == {"scavenger", "killable", "killgrace"}
    assert largest_difference(details.model, project.finish(project.submit()).model) == 0
