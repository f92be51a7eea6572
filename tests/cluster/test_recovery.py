"""Faults on the real cluster. The countdown script's total is right only if no step is lost or done twice."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
from project import until
from weights import largest_difference

import jobctl

TWO_NODES = "resources: {nodes: 2}\n"


def check_total(project, run, steps):
    assert f"the total is {sum(range(steps + 1))}" in project.output(run, rank=1)


def causes(details):
    return [attempt.cause for attempt in details.attempts]


def test_preemption_saves_and_goes_on_from_that_step(slurm, project):
    project.countdown("args: {steps: 99, step-seconds: 0.1}\nresources: {nodes: 2, partition: scavenger}")
    run = project.submit()
    project.reach_step(run, 5)
    slurm.preempt(jobctl.show(run.id).attempts[0].nodes[1])
    details = project.finish(run)
    assert causes(details) == ["preempted", None]
    assert 5 <= details.attempts[1].resumed_from_step < 99
    assert details.gpu_hours_breakdown.redone == 0
    check_total(project, run, 99)


def test_a_killed_rank_restarts_in_the_same_allocation(slurm, project):
    project.dawdling_countdown(TWO_NODES)
    run = project.submit()
    project.reach_step(run, 103)
    os.kill(project.rank_process(run, 1), signal.SIGKILL)
    details = project.finish(run)
    assert [(attempt.state, attempt.resumed_from_step) for attempt in details.attempts] == [
        ("failed", None),
        ("completed", 100),
    ]
    assert "signal 9" in details.attempts[0].reason
    assert jobctl.why(run.id).rank == 1
    assert len(slurm.rows([run.job_id])) == 1
    assert details.gpu_hours_breakdown.redone > 0
    check_total(project, run, 130)


def test_a_stopped_rank_is_named_and_the_stacks_are_logged(slurm, project):
    project.dawdling_countdown(TWO_NODES + "recovery: {hang_timeout: 4s}")
    run = project.submit()
    project.reach_step(run, 103)
    os.kill(project.rank_process(run, 1), signal.SIGSTOP)
    details = project.finish(run)
    assert causes(details) == ["hang", None]
    assert f"rank 1 on {details.attempts[0].nodes[1]} stalled" in details.attempts[0].reason
    for rank in (0, 1):
        assert 'main.py", line' in project.output(run, rank=rank)
    assert details.gpu_hours_breakdown.stalls >= 2 * 3.5 / 3600
    assert len(slurm.rows([run.job_id])) == 1
    check_total(project, run, 130)


def test_a_stopped_rank_is_restarted_without_waiting_for_any_time_out(slurm, project):
    project.dawdling_countdown(TWO_NODES)
    run = project.submit()
    project.reach_step(run, 103)
    os.kill(project.rank_process(run, 1), signal.SIGSTOP)
    details = project.finish(run, timeout_s=170)
    assert causes(details) == ["hang", None]
    assert details.attempts[0].reason.endswith("its process was stopped")
    assert '"lost_work": true' in next(project.home.glob("cache/faults-*")).read_text()
    check_total(project, run, 130)


@pytest.mark.full
@pytest.mark.parametrize("profile", ["requeue: true", "requeue: false"])
def test_a_job_out_of_main_memory_asks_for_more_while_the_node_has_it(slurm, project, profile):
    """The test cluster has no cgroups, so the program says what slurmstepd would."""
    code = """
        import os, sys, jobctl
        job = jobctl.join()
        job.should_save(1)
        print("with", os.environ["SLURM_MEM_PER_NODE"], "MB")
        sys.exit("slurmstepd: error: Detected 1 oom_kill event in StepId=1.0.")
    """
    project.script(code, "resources: {memory: 100000M}")
    project.write("site.yaml", profile)
    details = project.finish(project.submit(cluster="site.yaml"), "failed")
    assert causes(details) == ["host_oom"] * 3
    logs = sorted(Path(details.dir).glob("attempts/*/rank-0.log"))
    assert [log.read_text().split()[1] for log in logs] == ["100000", "200000", "256000"]


@pytest.mark.parametrize(
    ("position", "profile"),
    [
        (1, "requeue: true"),
        pytest.param(0, "requeue: true", marks=pytest.mark.full),
        pytest.param(1, "requeue: false", marks=pytest.mark.full),
        pytest.param(0, "requeue: false", marks=pytest.mark.full),
    ],
)
def test_a_node_that_goes_down_is_kept_off_by_this_run_and_the_next(slurm, project, position, profile):
    project.dawdling_countdown(TWO_NODES)
    project.write("site.yaml", profile)
    run = project.submit(cluster="site.yaml")
    project.reach_step(run, 103)
    node = jobctl.show(run.id).attempts[0].nodes[position]
    with slurm.node_down(node):
        until(lambda: jobctl.show(run.id).excluded_nodes == [node])
        time.sleep(1)
    details = project.finish(run)
    assert causes(details) == ["node_failure", None]
    assert node not in details.attempts[1].nodes
    check_total(project, run, 130)

    other = project.submit("args.steps=1")
    assert f"keeping off {node}" in other.notes[0]
    assert slurm("squeue", "-h", "--states=all", "-j", other.job_id, "-o", "%x") == node


def test_a_gpu_hardware_error_moves_the_run_off_that_node(slurm, project):
    code = """
        import os
        if os.environ["JOBCTL_ATTEMPT"] == "1":
            raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
    """
    project.script(code)
    details = project.finish(project.submit())
    assert causes(details) == ["gpu_hardware", None]
    assert details.excluded_nodes == details.attempts[0].nodes != details.attempts[1].nodes


@pytest.mark.full
def test_a_node_that_takes_no_tasks_is_left_before_slurm_notices(slurm, project, monkeypatch):
    error_line = "srun: error: Task launch for StepId=1.0 failed on node gpu01: Communication connection failure"
    project.wrap(
        monkeypatch, "srun", f'[ "$SLURMD_NODENAME" = gpu01 ] || exec $real "$@"; echo "{error_line}" >&2; exit 1'
    )
    project.script("")
    details = project.finish(project.submit())
    assert (causes(details), details.excluded_nodes) == (["node_failure", None], ["gpu01"])


def test_a_kill_during_a_save_leaves_the_last_good_checkpoint(slurm, project):
    code = """
        import os, signal, jobctl
        job = jobctl.join()
        print("from", job.step, job.resume_from and sorted(os.listdir(job.resume_from)))
        for step in range(job.step + 1, 3):
            with job.checkpoint(step) as folder:
                (folder / f"{job.rank}-of-attempt-{os.environ['JOBCTL_ATTEMPT']}").touch()
                if (step, job.rank, job.step) == (2, 1, 0):
                    os.kill(os.getpid(), signal.SIGKILL)
    """
    project.script(code, TWO_NODES)
    run = project.submit()
    details = project.finish(run)
    assert "from 1 ['0-of-attempt-1', '1-of-attempt-1', 'jobctl-checkpoint.json']" in project.output(run)
    assert sorted(os.listdir(details.checkpoints[1].path))[:-1] == ["0-of-attempt-2", "1-of-attempt-2"]
    assert sorted(os.listdir(Path(run.dir, "checkpoints"))) == ["checkpoint-1", "checkpoint-2"]


def test_a_crash_loop_ends_after_max_restarts(slurm, project):
    project.script("import os\nos.kill(os.getpid(), 9)", "recovery: {max_restarts: 2}")
    details = project.finish(project.submit(), "failed")
    assert len(details.attempts) == 3
    assert "gave up after 2 restarts without progress" in details.reason


@pytest.mark.parametrize("moment", ["before", "after"])
def test_scancel_racing_a_requeue_never_restarts_the_run(slurm, project, monkeypatch, moment):
    """The wrapper fixes the order, which is otherwise a matter of milliseconds."""
    steps = ['scancel "$3"', '$real "$@"; code=$?']
    if moment == "after":
        steps.reverse()
    race = "; ".join(steps)
    project.wrap(monkeypatch, "scontrol", f'[ "$1" = requeue ] || exec $real "$@"\n{race}; exit $code')
    project.script("raise RuntimeError('CUDA error: uncorrectable ECC error encountered')")
    run = project.submit()
    details = project.finish(run, "cancelled")
    assert len(details.attempts) == 1
    assert run.id not in slurm("squeue", "-h", "-o", "%j")


@pytest.mark.parametrize("profile", ["requeue: true", "requeue: false", "{requeue: false, submit_from_job: false}"])
def test_a_plain_scancel_never_restarts_the_run(slurm, project, profile):
    project.countdown("args: {steps: 9999, step-seconds: 0.1}")
    project.write("site.yaml", profile)
    run = project.submit(cluster="site.yaml")
    project.reach_step(run, 1)
    slurm("scancel", run.job_id)
    until(lambda: run.id not in slurm("squeue", "-h", "-o", "%j"))
    assert len(project.finish(run, "cancelled").attempts) == 1


@pytest.mark.full
def test_time_limits_are_crossed_by_requeue_by_a_new_job_and_by_a_chain(slurm, project):
    project.countdown(TWO_NODES + "args: {steps: 70, step-seconds: 1}")
    profiles = ["requeue: true", "requeue: false", "{requeue: false, submit_from_job: false}"]
    runs = [
        project.submit("resources.time=1", cluster=str(project.write("site.yaml", profile))) for profile in profiles
    ]
    project.write("main.sh", "sleep 600")
    plain = project.submit("script=main.sh", "resources.time=1")
    own_job = ["--parsable", "--time=1", "--nodes=2", "--gres=gpu:1", "-o", "/dev/null"]
    own_id = slurm("sbatch", *own_job, "--wrap", "jobctl run exp.yaml")

    for run, jobs in zip(runs, (1, 2, 2), strict=True):
        details = project.finish(run)
        assert causes(details) == ["time_limit", None]
        assert len({attempt.job_id for attempt in details.attempts}) == jobs
        assert details.gpu_hours_breakdown.redone == 0
        assert run.id not in slurm("squeue", "-h", "-o", "%j")
        check_total(project, run, 70)
    details = project.finish(plain, "failed")
    assert causes(details) == ["time_limit"]
    in_own_allocation = jobctl.show(own_id)
    assert (in_own_allocation.state, in_own_allocation.cause, in_own_allocation.checkpoints[-1].step) == (
        "stopped",
        "time_limit",
        in_own_allocation.step,
    )


def test_where_requeueing_is_refused_without_warning_a_new_job_takes_over(slurm, project, monkeypatch):
    project.wrap(monkeypatch, "scontrol", '[ "$1" = requeue ] && { echo "Access denied" >&2; exit 1; }; $real "$@"')
    fault = "raise RuntimeError('CUDA error: uncorrectable ECC error encountered')"
    project.script(f"import os\nif os.environ['JOBCTL_ATTEMPT'] == '1':\n    {fault}")
    first, second = project.finish(project.submit()).attempts
    assert first.job_id != second.job_id
    assert first.nodes != second.nodes


@pytest.mark.full
def test_a_limit_that_comes_unannounced_is_survived_too(slurm, project):
    project.countdown("args: {steps: 100000, step-seconds: 0.02}\nresources: {time: 1h}")
    run = project.submit()
    project.reach_step(run, 101)
    slurm("scontrol", "update", f"JobId={run.job_id}", "TimeLimit=1")
    until(Path(run.dir, "attempts/2/progress.json").exists, 180)
    details = jobctl.show(run.id)
    assert (details.state, causes(details)) == ("running", ["time_limit", None])
    assert details.attempts[1].resumed_from_step >= 100


@pytest.mark.full
def test_a_limit_or_preemption_during_start_up_costs_no_more_than_the_start_up(slurm, project):
    slow_start = "import os, time\ntime.sleep(90 * (os.environ['JOBCTL_ATTEMPT'] == '1'))\n"
    project.countdown("args: {steps: 3, step-seconds: 0}\nrecovery: {max_restarts: 1}")
    project.write("main.py", slow_start + (project.dir / "main.py").read_text())
    limited = project.submit("resources.time=1", "resources.sbatch.nodelist=gpu01")
    preempted = project.submit("resources.partition=scavenger", "resources.sbatch.nodelist=gpu02")
    until(lambda: project.rank_process(preempted, 0))
    slurm.preempt("gpu02")
    assert causes(project.finish(preempted)) == ["preempted", None]
    assert causes(project.finish(limited)) == ["time_limit", None]


SFT = """
    training: {learning_rate: 3e-3, weight_decay: 0.1, per_device_train_batch_size: 2, global_batch_size: 8,
               save_strategy: 'no', dataloader_num_workers: 1}
    data: {eval: null}
    resources: {nodes: 2}
"""


@pytest.mark.full
def test_three_time_limits_and_a_preemption_end_in_the_uninterrupted_model(slurm, project, tiny_model):
    """The run is stopped once it has met them all, since how far it gets depends on the machine."""
    project.sft(tiny_model, SFT)
    settings = ["deepspeed=zero2", "training.max_steps=100000", "training.lr_scheduler_type=constant"]
    run = project.submit(
        *settings, "resources.time=1", "resources.partition=scavenger", "recovery.save_before_limit=25s"
    )
    third = Path(run.dir, "attempts/3/attempt.json")
    until(lambda: third.exists() and json.loads(third.read_text())["ended_at"], 600)
    # On a busy machine a start takes most of a minute, so a fourth limit could come before the preemption.
    slurm("scontrol", "update", f"JobId={run.job_id}", "TimeLimit=10")

    def once_it_trains(number):
        until(Path(run.dir, f"attempts/{number}/progress.json").exists, 600)
        attempt = jobctl.show(run.id).attempts[number - 1]
        project.reach_step(run, attempt.resumed_from_step + 1, number)
        return attempt

    slurm.preempt(once_it_trains(4).nodes[0])
    once_it_trains(5)
    jobctl.save(run.id, stop=True)
    details = project.finish(run, "stopped")
    assert causes(details) == ["time_limit", "time_limit", "time_limit", "preempted", None]
    assert details.gpu_hours_breakdown.redone == 0

    (last,) = details.checkpoints
    straight = project.finish(project.submit(*settings, f"training.max_steps={last.step}"))
    assert largest_difference(last.path, straight.model) == 0


@pytest.mark.full
def test_deepspeed_ranks_recover_from_a_kill_and_a_stop(slurm, project, tiny_model):
    project.sft(tiny_model, SFT)
    recovery = "recovery={save_every: 2s, hang_timeout: 10s, save_timeout: 30s}"  # the stop may come amid a save
    settings = ["deepspeed=zero3", "training.max_steps=60", recovery]
    run = project.submit(*settings)
    for attempt, step, fault in [(1, 15, signal.SIGKILL), (2, 35, signal.SIGSTOP)]:
        project.reach_step(run, step, attempt)
        os.kill(project.rank_process(run, 1), fault)
    details = project.finish(run)
    assert causes(details) == ["unknown", "hang", None]
    assert all(attempt.resumed_from_step for attempt in details.attempts[1:])
    assert largest_difference(details.model, project.finish(project.submit(*settings)).model) == 0


def test_a_full_disk_leaves_the_last_checkpoint_and_resume_goes_on(slurm, project, tmp_path):
    """Local, since the cluster's nodes do not see a new mount. `slurm` is asked for only as a sign of root."""
    disk = tmp_path / "disk"
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk], check=True)
    try:
        code = """
            import jobctl
            job = jobctl.join()
            for step in range(job.step + 1, 3):
                with job.checkpoint(step) as folder:
                    (folder / "weights").write_bytes(bytes([step]) * 700_000)
        """
        project.script(code)
        project.write("site.yaml", f"scratch: {disk}")
        run = project.submit(local=True, cluster="site.yaml")
        details = project.finish(run, "failed")
        assert causes(details) == ["disk_full"]
        assert Path(details.checkpoints[-1].path, "weights").read_bytes() == b"\1" * 700_000

        subprocess.run(["mount", "-o", "remount,size=2m", disk], check=True)
        jobctl.resume(run.id)
        assert project.finish(run).attempts[1].resumed_from_step == 1
    finally:
        subprocess.run(["umount", disk], check=True)
