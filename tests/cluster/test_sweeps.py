import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from project import until

import jobctl

TIMED = """
import argparse, os, pathlib, time
parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int)
seed, began = parser.parse_args().seed, time.time()
assert not os.path.exists(f"broken-{seed}")
time.sleep(float(os.environ.get("PAUSE", 0)))
pathlib.Path(f"span-{seed}").write_text(f"{began} {time.time()}")
"""


def most_at_once(project):
    spans = [tuple(map(float, path.read_text().split())) for path in project.dir.glob("span-*")]

    def running_at(moment):
        return sum(began <= moment < ended for began, ended in spans)

    return max(running_at(began) for began, _ in spans)


def unattended(slurm, group):
    """The group's runs once all have ended, without any help from jobctl."""

    def has_left_the_queue():
        if any(run.state == "pending" for run in jobctl.status(group.id)):
            return False
        return group.id not in slurm("squeue", "-h", "-o", "%j")

    until(has_left_the_queue, 240)
    until(lambda: all(run.settled for run in jobctl.status(group.id)))
    return jobctl.status(group.id)


def test_one_array_keeps_to_its_limit_and_submitting_again_starts_only_what_failed_or_is_new(project, slurm):
    project.script(TIMED, "env: {PAUSE: 1.5}\nsweep: {seeds: 4, max_parallel: 2}")
    project.write("broken-2", "")
    first = jobctl.submit("exp.yaml")
    array = first[0].job_id.partition("_")[0]
    assert [run.job_id for run in first] == [f"{array}_{task}" for task in range(4)]
    runs = project.json("wait", "exp", code=1)["runs"]
    assert [run["state"] for run in runs] == ["completed", "completed", "failed", "completed"]
    assert most_at_once(project) == 2
    until(lambda: {run.gpu_hours_source for run in jobctl.status("exp")} == {"slurm"})
    assert jobctl.compare("exp").gpu_hours == pytest.approx(slurm.gpu_hours(slurm.rows([array])))
    assert "attempt 1" in Path(first[1].dir, "jobs/train-1.log").read_text()
    assert len(list((project.home / "snapshots").glob("code-*"))) == 1
    (project.dir / "broken-2").unlink()
    again = jobctl.submit("exp.yaml", ["sweep.seeds=5"])
    assert ([run.name for run in again], again.group) == (["exp-2", "exp-4"], first.group)
    assert [run.state for run in jobctl.wait_all("exp")] == ["completed"] * 5
    assert jobctl.submit("exp.yaml", ["sweep.seeds=5"]) == []
    assert [row.settings for row in jobctl.compare().runs] == [{"args.seed": seed} for seed in (0, 1, 3, 2, 4)]


def test_what_exceeds_the_array_and_submit_limits_goes_in_later_by_itself(project, slurm, monkeypatch):
    project.script(TIMED, "resources: {qos: two-jobs}\nsweep: {seeds: 5}")
    runs = jobctl.submit("exp.yaml")
    assert 0 < sum(run.job_id is not None for run in runs) <= 2
    assert "the rest go in as others end" in runs.notes[0]
    assert [run.state for run in unattended(slurm, runs.group)] == ["completed"] * 5
    small = '[[ $* != *--array=0-[2-9]* ]] || { echo "Invalid job array specification" >&2; exit 1; }; exec $real "$@"'
    project.wrap(monkeypatch, "sbatch", small)
    runs = jobctl.submit("exp.yaml", ["resources.qos=normal"], anew=True)
    assert len({run.job_id.partition("_")[0] for run in runs}) == 3


@pytest.mark.full
def test_runs_of_two_shapes_share_the_limit_and_one_restarts_without_its_siblings(project, slurm):
    sweep = "sweep: {grid: {resources.gpus: [1, 2]}, variants: [{env.A: 1}, {env.A: 2}], max_parallel: 2}"
    project.countdown("args: {steps: 60, step-seconds: 0.05}\n" + sweep)
    runs = jobctl.submit("exp.yaml")
    assert len({run.job_id.partition("_")[0] for run in runs}) == 2
    project.reach_step(runs[1], 1)
    slurm("scontrol", "requeue", runs[1].job_id)
    jobctl.wait_all("exp", timeout_s=200)
    done = [jobctl.show(run.id) for run in runs]
    assert [(run.state, len(run.attempts)) for run in done] == [("completed", count) for count in (1, 2, 1, 1)]
    assert done[1].attempts[-1].ended_at <= done[2].attempts[0].started_at


@pytest.mark.parametrize("then", ["finish", "cancel"])
def test_a_submission_killed_after_sbatch_leaves_no_orphan(project, slurm, monkeypatch, then):
    project.script(TIMED, "resources: {sbatch: {begin: now+1hour}}\nsweep: {seeds: 3}")
    wrapper = project.wrap(monkeypatch, "sbatch", '$real "$@"; [[ $1 == --test-only ]] || kill -9 $PPID')
    project.cli("submit", "exp.yaml", code=-signal.SIGKILL)
    wrapper.unlink()
    group = jobctl.group("exp")

    def queued():
        return slurm("squeue", "-h", "-r", "-o", "%j").count(group.id)

    if then == "finish":
        assert jobctl.submit("exp.yaml") == []
        assert (queued(), [run.job_id[-2:] for run in jobctl.status("exp")]) == (3, ["_0", "_1", "_2"])
    assert [run["state"] for run in project.json("cancel", "exp")["runs"]] == ["cancelled"] * 3
    assert queued() == 0
    until(lambda: all(Path(run.dir, "jobs/train-1.final.json").exists() for run in jobctl.status("exp")), 30)


def test_a_submission_killed_while_it_writes_the_runs_is_finished_by_the_next(project, slurm):
    project.script(TIMED, "resources: {sbatch: {begin: now+1hour}}\nsweep: {seeds: 300}")
    with subprocess.Popen([sys.executable, "-m", "jobctl", "submit", "exp.yaml"]) as process:
        while len(list(project.home.glob("runs/*/run.json"))) < 3:
            assert process.poll() is None
        os.kill(process.pid, signal.SIGKILL)
    assert 0 < len(jobctl.submit("exp.yaml")) < 300
    runs = jobctl.status("exp")
    assert sorted(run.name for run in runs if run.job_id) == sorted(f"exp-{seed}" for seed in range(300))
    assert "a sweep: 300 pending" in project.cli("status").stdout
    jobctl.cancel_all("exp")


def test_an_identical_finished_experiment_is_pointed_out(project, slurm):
    project.script("print(1)")
    run = project.finish(project.submit())
    assert project.plan("name=other", "resources.time=5m").notes == [
        f"run {run.id} has completed this same experiment; see `jobctl show {run.id}`"
    ]
    assert project.plan("args=[1]").notes == []
    project.write("main.py", "print(2)")
    assert project.plan().notes == []


@pytest.mark.full
def test_halving_stops_a_poor_run_at_its_rung_from_an_evaluation_inside_the_job(project, slurm, tiny_model):
    sweep = "sweep: {grid: {training.learning_rate: [1e-9, 1e-2]}, halving: {min_steps: 4}, max_parallel: 1}"
    project.sft(tiny_model, f"training: {{max_steps: 12}}\n{sweep}")
    printed = project.cli("submit", "exp.yaml", "--wait").stdout
    good, poor = (jobctl.show(row.id) for row in jobctl.compare().runs)
    assert (good.state, good.step, poor.state, poor.cause, poor.step) == ("completed", 12, "stopped", "halving", 4)
    assert [(evaluation.step, evaluation.job_id == good.job_id) for evaluation in good.evaluations] == [
        (4, True),
        (12, False),
    ]
    assert "halved" in printed
    assert json.loads(Path(poor.dir, "launches/1/spec.json").read_text())["halving"]["min_steps"] == 4
