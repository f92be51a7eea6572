import pytest
from project import until

import jobctl


def gpu_seconds(run):
    return run.gpu_hours.total * 3600


@pytest.mark.full
def test_a_budget_stops_a_run_across_a_restart_and_a_larger_one_goes_on(project, slurm):
    project.countdown("args: {steps: 400, step-seconds: 0.05}\nresources: {gpus: 2}\nbudget: {gpu_hours: 0.005}")
    run = project.submit()
    project.reach_step(run, 10)
    slurm("scontrol", "requeue", run.job_id)
    stopped = project.finish(run, "stopped")
    assert (stopped.cause, len(stopped.allocations)) == ("budget", 2)
    assert 18 <= gpu_seconds(stopped) <= 18 + 2 * 3  # SLURM counts whole seconds
    assert stopped.checkpoints[-1].step == stopped.step < 400
    assert "budget.gpu_hours" in project.cli("resume", code=2).stderr
    jobctl.resume(run.id, ["budget.gpu_hours=1"])
    assert project.finish(run).attempts[-1].resumed_from_step == stopped.step


def test_a_waiting_evaluation_holds_its_time_limit_and_gets_no_more_than_is_left(project, slurm):
    evaluation = (
        """evaluation: {commands: {n: 'echo "{\\"n\\": 1}"'}, resources: {time: 10m, sbatch: {begin: now+1hour}}}"""
    )
    project.countdown(f"args: {{steps: 9000, step-seconds: 0.01}}\nbudget: {{gpu_hours: 0.1}}\n{evaluation}")
    run = project.submit()
    assert "a waiting evaluation holds" in run.notes[-1]
    until(lambda: jobctl.show(run.id).state == "stopped")
    stopped = jobctl.show(run.id)
    assert "held for evaluations" in stopped.reason
    assert gpu_seconds(stopped) < 60
    assert slurm.field(stopped.evaluations[0].job_id, "TimeLimit") == "5:00"


def test_submit_refuses_what_cannot_fit_the_budget_unless_forced(project, slurm, tiny_model):
    endless = "budget: {gpu_hours: 0.2}\ntraining: {max_steps: 10000000, save_strategy: 'no'}"
    project.sft(tiny_model, endless + "\nresources: {gpu_type: a100, sbatch: {hold: true}}")
    with pytest.raises(jobctl.InputError, match=r"exp.yaml:2: the run needs .* and its budget is 0.2\n.*--force"):
        project.submit()
    assert "its budget is 0.2" in project.plan().notes[0]
    assert project.json("submit", "exp.yaml", "--force")["runs"][0]["job_id"]


def test_a_grant_that_is_used_up_refuses_more(project, slurm):
    project.write("site.yaml", "device: cpu\ngrant: {gpu_hours: 0.001, since: 2026-01-01}")
    project.script("import time; time.sleep(2)", "resources: {gpus: 2}")
    project.finish(project.submit(cluster="site.yaml"))
    with pytest.raises(jobctl.InputError, match=r"site.yaml:2: 0 of the grant's 0.001 GPU-hours are left"):
        project.submit(cluster="site.yaml")
    assert "are left" in project.submit(cluster="site.yaml", force=True).notes[0]


def test_what_queued_runs_will_spend_counts_against_the_grant(project, slurm, tiny_model):
    long = "training: {max_steps: 10000000, save_strategy: 'no'}\nbudget: {gpu_hours: 0.6}"
    project.sft(tiny_model, long + "\nresources: {gpu_type: a100, account: root, sbatch: {hold: true}}")
    project.write("site.yaml", "device: cpu\ngrant: {gpu_hours: 1, account: root}")
    first = project.submit(cluster="site.yaml", force=True)
    assert not any("grant" in note for note in first.notes)
    crowded = "1 of the grant's 1 GPU-hours are left, with about 0.6 still to go in 1 unfinished run"
    second = project.submit(cluster="site.yaml", force=True)
    assert f"this needs about 0.6 GPU-hours, and {crowded}" in second.notes

    project.script("", "resources: {sbatch: {hold: true}}")
    with pytest.raises(jobctl.InputError, match=r"about 1.2 still to go in 2 unfinished runs\n.*cancel another run"):
        project.submit(cluster="site.yaml")
    jobctl.cancel(second.id)
    assert project.submit(cluster="site.yaml").notes == []
