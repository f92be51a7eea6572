"""The job without GPUs that prepares large data."""

import json
from pathlib import Path

import pytest
from project import REPOSITORY, until

import jobctl

pytestmark = pytest.mark.full
ROWS = 3000
STEPS = """
    import os, time

    def gated(record):
        while not os.path.exists(os.environ["GATE"]):
            time.sleep(0.1)
        return record

    def stuck_once(record):
        with open(os.environ["GATE"], "a") as notes:
            notes.write(record["text"].split()[0] + "\\n")
        is_first_stay = os.environ.get("SLURM_RESTART_COUNT", "0") == "0"
        if record["text"].startswith("2000 ") and is_first_stay:
            time.sleep(600)
        return record

    def broken(record):
        if record["text"].startswith("2000 ") and not os.path.exists(os.environ["GATE"]):
            raise ValueError("no good")
        return record
"""


@pytest.fixture
def large(project, slurm, tiny_model, monkeypatch, tmp_path):
    """Writes an experiment whose data counts as large, and a profile with these lines."""

    def write(settings="", profile="prepare_resources: {partition: urgent, cpus_per_gpu: 2}"):
        lines = [json.dumps({"text": f"{number} " + "the boat is yellow " * 30}) for number in range(ROWS)]
        (tmp_path / "large.jsonl").write_text("\n".join(lines))
        project.write("steps.py", STEPS)
        base = f"model: {{name: {tiny_model}}}\ndata: {{train: {tmp_path}/large.jsonl}}\n"
        project.write("base.yaml", f"{base}training: {{max_steps: 2, max_length: 64}}\nenv: {{GATE: {tmp_path}/gate}}")
        project.write("exp.yaml", f"extends: base.yaml\n{settings}")
        text = (REPOSITORY / "jobs/clusters/cpu.yaml").read_text() + f"prepare_above_mb: 1\n{profile}\n"
        (tmp_path / "profile.yaml").write_text(text)
        monkeypatch.setenv("JOBCTL_CLUSTER", str(tmp_path / "profile.yaml"))
        return tmp_path / "gate"

    return write


def job_id(run, key):
    return json.loads(Path(run.dir, f"jobs/{key}.json").read_text())["job_id"]


def training_log(run, attempt=1):
    return Path(run.dir, f"attempts/{attempt}/rank-0.log").read_text()


def await_preparing(run):
    until(lambda: jobctl.why(run.id).cause == "preparing_data")


def test_plan_shows_the_job_only_for_large_data_and_a_mistake_in_it_is_found_before_the_wait(project, large):
    large()
    assert "--partition=urgent" in project.plan().prepare_script
    assert "gres" not in project.plan().prepare_script
    assert "a job without GPUs prepares the data first" in project.cli("plan", "exp.yaml").stderr
    assert project.plan(f"data.train={REPOSITORY}/jobs/data/train.jsonl").prepare_script is None
    assert project.plan("data.streaming=true").prepare_script is None
    assert project.plan(local=True).prepare_script is None
    large(profile="prepare_resources: {partition: urgnet}")
    (problem,) = project.problems()
    assert "profile.yaml:6" in problem
    assert "prepare_resources.partition" in problem
    large(profile="prepare_resources: {gpus: 1}")
    assert "takes no gpus" in project.problems()[0]


def test_no_gpu_is_held_until_the_data_is_tokenized_and_packed(project, slurm, large):
    gate = large(
        "data: {preprocess: steps.py:gated, holdout: 4}\n"
        "training: {packing: true, eos_token: <pad>, shuffle_dataset: true}",
        "prepare_resources: {nodes: 2, cpus_per_gpu: 2}",
    )
    run = project.submit()
    await_preparing(run)
    (status,) = jobctl.status(run.id)
    assert (status.state, status.job_id) == ("pending", run.job_id)
    assert f"job {job_id(run, 'prepare-1')} is preparing its data" in status.reason
    assert slurm.field(run.job_id, "Reason") == "Dependency"
    gate.touch()
    details = project.finish(run)

    assert f"tokenizing {ROWS - 4:,} rows: another job has done that" in training_log(run)
    assert "reading" not in training_log(run)
    output = project.output(run)
    assert output.index("rows: done in") < output.index("rows: another job")
    until(lambda: jobctl.status(run.id)[0].gpu_hours_source == "slurm")
    (prepared,) = slurm.rows([job_id(run, "prepare-1")])
    assert prepared["State"] == "COMPLETED"
    assert "gpu" not in prepared["AllocTRES"]
    assert details.allocations[0]["kind"] == "prepare"
    rows = slurm.rows(sorted({allocation["job_id"] for allocation in details.allocations}))
    assert jobctl.usage().gpu_hours.total == pytest.approx(slurm.gpu_hours(rows))


def test_at_its_time_limit_the_job_is_requeued_and_keeps_its_parts(project, slurm, large):
    notes = large(
        "data: {preprocess: steps.py:stuck_once, parallel_preprocess: true}",
        "prepare_resources: {cpus_per_gpu: 2, time: 1m}",
    )
    run = project.submit()
    details = project.finish(run)
    assert [allocation["kind"] for allocation in details.allocations] == ["prepare", "prepare", "train"]
    assert notes.read_text().split().count("1000") == 1
    assert "another job has done that" in training_log(run)


@pytest.mark.parametrize("with_scancel", [False, True])
def test_cancelling_ends_both_jobs(project, slurm, large, with_scancel):
    large("data: {preprocess: steps.py:gated}")
    run = project.submit()
    await_preparing(run)
    if with_scancel:
        slurm("scancel", job_id(run, "prepare-1"))
    else:
        jobctl.cancel(run.id)
    until(lambda: not slurm.jobs_named(run.id))
    assert project.finish(run, "cancelled").attempts == []


def test_a_sweep_has_one_such_job_and_fails_with_it_before_any_gpu_is_held(project, slurm, large):
    gate = large("data: {preprocess: steps.py:broken}\nsweep: {seeds: 2}")
    runs = jobctl.submit("exp.yaml")
    until(lambda: not slurm.jobs_named(runs.group.id, *(run.id for run in runs)), 240)
    for run in runs:
        details = project.finish(run, "failed")
        assert (details.attempts, details.gpu_hours.total) == ([], 0)
        why = jobctl.why(run.id)
        assert why.cause == "bad_data"
        assert "large.jsonl:2001" in why.summary
    assert "no good" in project.output(runs[0])

    gate.touch()
    again = jobctl.submit("exp.yaml")
    for run in again:
        project.finish(run)
        assert training_log(run).count("another job has done that") >= 1
        assert "done in" not in training_log(run)
    assert sum(Path(run.dir, "jobs/prepare-1.json").exists() for run in again) == 1


def test_a_stage_and_a_resumed_run_get_the_job_unless_they_have_their_data(project, slurm, large):
    project.write("first.py", "")
    gate = large()
    stages = (
        "first: {script: first.py}, second: {extends: base.yaml, after: first, data: {preprocess: steps.py:broken}}"
    )
    project.write("exp.yaml", f"stages: {{{stages}}}")
    _, second = jobctl.submit("exp.yaml")
    assert project.finish(second, "failed").attempts == []
    gate.touch()
    until(lambda: not slurm.jobs_named(second.id))
    project.finish(jobctl.resume(second.id)[0])
    assert "done in" not in training_log(second)
    details = project.finish(jobctl.resume(second.id, ["training.max_steps=3"])[0])
    assert [allocation["kind"] for allocation in details.allocations] == ["prepare", "prepare", "train", "train"]


def test_where_the_queue_has_room_for_one_job_training_gets_it(project, slurm, large, monkeypatch):
    large()
    refusal = "sbatch: error: QOSMaxSubmitJobPerUserLimit"
    refuse_second = f'case "$*" in *--dependency*) echo {refusal} >&2; exit 1;; esac; exec $real "$@"'
    project.wrap(monkeypatch, "sbatch", refuse_second)
    run = project.submit()
    assert "the queue has no room for two jobs" in run.notes[-1]
    project.finish(run)
    assert "done in" in training_log(run)
