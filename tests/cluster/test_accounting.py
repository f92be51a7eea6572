import time
from pathlib import Path

import pytest
from project import until

import jobctl


@pytest.mark.parametrize("backend", ["sbatch", pytest.param("submitit", marks=pytest.mark.full)])
def test_requeued_job_counts_every_allocation_and_outlives_slurms_records(slurm, project, monkeypatch, backend):
    project.dawdling_countdown("resources: {nodes: 2, gpus_per_node: 2, gpu_type: a100}")
    run = project.submit(f"backend={backend}")
    project.reach_step(run, 101)
    slurm("scontrol", "requeue", run.job_id)
    until(lambda: slurm.field(run.job_id, "State") == "PENDING")
    waiting = jobctl.show(run.id)
    assert waiting.state == "pending"
    assert waiting.gpu_hours.total == pytest.approx(slurm.gpu_hours(slurm.rows([run.job_id])), rel=0.4)

    details = project.finish(run)
    rows = slurm.rows([run.job_id])
    assert [row["State"] for row in rows] == ["REQUEUED", "COMPLETED"]
    assert [(attempt.state, attempt.resumed_from_step) for attempt in details.attempts] == [
        ("interrupted", None),
        ("completed", 100),
    ]
    assert details.gpu_hours.total == pytest.approx(slurm.gpu_hours(rows), abs=1e-12)

    for command in ("sacct", "squeue"):
        project.wrap(monkeypatch, command, "exit 1")
    usage = project.json("usage")
    assert (usage["gpu_hours"]["total"], usage["source"], usage["stale"]) == (details.gpu_hours.total, "slurm", False)


def test_status_asks_squeue_once_and_sacct_only_for_what_newly_ended(slurm, project, monkeypatch):
    project.script("import sys, time\ntime.sleep(int(sys.argv[1]))")
    ended = [project.submit("args=[0]") for _ in range(2)]
    for running in [project.submit("args=[600]") for _ in range(2)]:
        until(Path(running.dir, "attempts/1").exists)
    for run in ended:
        slurm.await_end(run.job_id)
    time.sleep(7)  # slurmctld sends a very short job's start to the database up to 5 s after its end
    calls = project.dir / "calls"
    for command in ("sacct", "squeue"):
        project.wrap(monkeypatch, command, f'echo {command} >>{calls}; exec $real "$@"')
    monkeypatch.setenv("SLURM_TIME_FORMAT", "relative")
    monkeypatch.setenv("SQUEUE_PARTITION", "urgent")

    assert [run.state for run in jobctl.status()] == ["running", "running", "completed", "completed"]
    assert calls.read_text().split() == ["squeue", "sacct"]
    jobctl.status()
    assert calls.read_text().split() == ["squeue", "sacct", "squeue"]


@pytest.mark.parametrize(
    "sacct",
    ['echo "Slurm accounting storage is disabled" >&2; exit 1', '$real "$@" | sed -E "s#,gres/gpu[^,]*##g"'],
    ids=["no accounting", "no GPU accounting"],
)
def test_without_slurms_record_the_supervisors_clock_counts_and_says_so(slurm, project, monkeypatch, sacct):
    project.wrap(monkeypatch, "sacct", sacct)
    project.script("import time\ntime.sleep(3)", "resources: {gpus_per_node: 2}")
    details = project.finish(project.submit())
    assert details.gpu_hours_source == "clock"
    assert details.gpu_hours.total >= 2 * 3 / 3600
    assert details.gpu_hours.total == pytest.approx(2 * details.allocations[0]["elapsed_s"] / 3600)
    assert "own clock" in project.cli("show").stdout
    assert "own clock" in project.cli("usage").stderr


def test_while_sacct_is_down_the_figure_is_marked_and_later_corrected(slurm, project, monkeypatch):
    wrapper = project.wrap(monkeypatch, "sacct", 'echo "sacct: error: Connection refused" >&2; exit 1')
    project.script("import time\ntime.sleep(1)")
    details = project.finish(project.submit())
    assert (details.stale, details.gpu_hours_source) == (True, "clock")
    wrapper.unlink()
    details = project.finish(details)
    assert (details.stale, details.gpu_hours.total) == (False, slurm.gpu_hours(slurm.rows([details.job_id])))
