"""A sweep and a pipeline, through random faults and commands that race each other."""

import contextlib
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import pytest
from project import until

import jobctl

pytestmark = [pytest.mark.full, pytest.mark.timeout(1800)]
STEPS = 400
STRIKES = 60
# It dawdles until the faults are over, so that each of them finds runs at work.
SCRIPT = f"""
    import os, sys, time, jobctl
    job = jobctl.join()
    total = int((job.resume_from / "total").read_text()) if job.resume_from else 0
    for step in range(job.step + 1, {STEPS} + 1):
        time.sleep(0 if os.path.exists("calm") else 0.2)
        total += step
        if job.should_save(step) or step % 80 == 0:
            with job.checkpoint(step) as folder:
                (folder / "total").write_text(str(total))
    open(f"total-{{os.environ['JOBCTL_RUN_ID']}}.txt", "w").write(str(total))
"""
SETTINGS = """
    script: main.py
    resources: {partition: scavenger}
    recovery: {max_restarts: 30}
    checkpoints: {limit: 1}
    evaluation: {commands: {score: 'echo "{\\"score\\": $(({step} % 7))}"'}}
"""


class RunningJob(NamedTuple):
    id: str
    node: str
    name: str


class Faults:
    """Each public method is one fault, and returns whether it found something to strike."""

    def __init__(self, slurm, project, seed):
        self.slurm = slurm
        self.project = project
        self.draws = random.Random(seed)
        self.commands = []

    def kill_a_rank(self):
        return self._kill(b"main.py")

    def kill_an_evaluation(self):
        return self._kill(b"\0work\0")

    def kill_a_supervisor(self):
        return self._kill(b"\0supervise\0")

    def preempt(self):
        job = self._running_job()
        return job and self.slurm.preempt(job.node)

    def requeue(self):
        job = self._running_job()
        return job and self._try("scontrol", "requeue", "Incomplete", job.id)

    def take_a_node_down(self):
        job = self._running_job()
        if job:
            # Else it returns at once, and SLURM holds a job that is sent there while its old step lives.
            self.slurm("scontrol", "update", f"NodeName={job.node}", "State=DRAIN", "Reason=test")
            with self.slurm.node_down(job.node):
                until(lambda: not self.slurm.has_steps(job.node), 120)  # as after a reboot
        return job

    def scancel_an_evaluation(self):
        job = self._running_job(".eval-")
        return job and self._try("scancel", job.id)

    def stop_the_controller(self):
        self.slurm.outage(4)
        return True

    def submit_the_sweep_twice(self):
        return self._start("submit sweep.yaml", "submit sweep.yaml")

    def cancel_and_resume_beside_clean(self):
        run = self._any_run()
        return self._start(f"cancel {run}; resume {run}", "clean --yes")

    def stop_and_resume_twice(self):
        run = self._any_run()
        return self._start(f"save {run} --stop; resume {run}", f"resume {run}")

    def save_and_evaluate(self):
        run = self._any_run()
        return self._start(f"save {run}", f"eval {run}", f"eval {run}")

    def look(self):
        return self._start("status", "usage", "clean --yes")

    def _any_run(self):
        return self.draws.choice(sorted(path.parent.name for path in self.project.home.glob("runs/*/run.json")))

    def _start(self, *lines):
        for line in lines:
            shell = "; ".join(f"{sys.executable} -m jobctl {each}" for each in line.split("; "))
            log = self.project.dir.parent / f"command-{len(self.commands)}.log"
            with log.open("w") as output:
                self.commands.append((subprocess.Popen(shell, shell=True, stdout=output, stderr=output), log))
        return True

    def _running_job(self, part="."):
        listed = self.slurm("squeue", "-h", "-t", "R", "-p", "scavenger", "-o", "%i %N %j").splitlines()
        jobs = sorted(RunningJob(*line.split()) for line in listed if part in line)
        if not jobs:
            return None
        return self.draws.choice(jobs)

    def _try(self, *argv):
        return subprocess.run(argv, capture_output=True).returncode == 0

    def _kill(self, sign):
        """Only a process of this test's home."""
        pids = []
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                is_ours = f"JOBCTL_HOME={self.project.home}\0".encode() in (folder / "environ").read_bytes()
                if is_ours and sign in (folder / "cmdline").read_bytes():
                    pids.append(int(folder.name))
        with contextlib.suppress(IndexError, ProcessLookupError):
            os.kill(self.draws.choice(sorted(pids)), signal.SIGKILL)
            return True
        return False


def test_every_run_ends_with_nothing_lost_doubled_or_miscounted(slurm, project):
    project.write("main.py", SCRIPT)
    project.write("sweep.yaml", SETTINGS + "    sweep: {seeds: 4, max_parallel: 3}")
    project.write("stages.yaml", SETTINGS + "    stages: {a: {}, b: {after: a}, c: {after: b}}")
    groups = [jobctl.submit(name).group for name in ("sweep.yaml", "stages.yaml")]
    faults = Faults(slurm, project, int(os.environ.get("SEED", 1)))
    struck = Counter()
    kinds = [name for name in vars(Faults) if not name.startswith("_")]
    while struck.total() < STRIKES:
        weights = [1 / (1 + struck[kind]) ** 2 for kind in kinds]  # so that all come up
        (kind,) = faults.draws.choices(kinds, weights)
        hit = bool(getattr(faults, kind)())
        struck[kind] += hit
        if hit:
            time.sleep(faults.draws.uniform(1, 5))
        else:
            time.sleep(0.5)
    print(struck)
    (project.dir / "calm").touch()
    for command, log in faults.commands:
        command.wait()
        assert "Traceback" not in log.read_text()

    ids = [*os.listdir(project.home / "runs"), *(group.id for group in groups)]
    until(lambda: not slurm.jobs_named(*ids), 600)  # with no help from any command
    runs = [jobctl.show(status.id) for status in jobctl.status(all=True)]
    assert [(run.id, run.state, run.reason) for run in runs if not run.settled] == []
    assert len(os.listdir(project.home / "groups")) == 2
    assert not list(project.dir.parent.glob(".jobctl-copy-*"))
    for run in runs:
        check_run(project, run)
    completed = Counter(run.name for run in runs if run.state == "completed" and len(run.launches) == 1)
    assert set(completed.values()) <= {1}
    assert any(run.state == "completed" for run in runs)

    def expected_hours():
        job_ids = slurm("sacct", "-n", "-X", "-P", "-S", "now-1hour", "-o", "JobID,JobName%200").splitlines()
        own = {line.partition("|")[0].partition("_")[0] for line in job_ids if set(ids) & set(line.split("."))}
        rows = slurm.rows(own)
        return slurm.gpu_hours(rows) + hours_by_clock(project, rows)

    until(lambda: jobctl.usage().gpu_hours.total == pytest.approx(expected_hours(), abs=1e-9), 60)


def hours_by_clock(project, rows):
    """After an outage, SLURM 22.05 may start a job without its GPU.

    If the job is struck before it finds that out, it looks like one on a cluster that does not account for GPUs.
    """
    without_gpus = {row["JobID"] for row in rows} - {row["JobID"] for row in rows if "gres/gpu" in row["AllocTRES"]}
    seconds = 0
    for path in project.home.glob("runs/*/jobs/*.stay-*.json"):
        clock = json.loads(path.read_text())
        if clock["job_id"] in without_gpus and clock["interrupted_by"] != "no_gpus":
            seconds += clock["seen_at"] - clock["started_at"]
    return seconds / 3600


def check_run(project, run):
    assert run.state in ("completed", "cancelled", "stopped"), (run.id, run.reason)
    if run.state == "completed":
        assert (project.dir / f"total-{run.id}.txt").read_text() == str(sum(range(STEPS + 1)))
    for earlier, later in itertools.pairwise(run.attempts):
        assert earlier.ended_at <= later.started_at, f"two jobs trained {run.id} at once"
    assert "failed" not in {evaluation.state for evaluation in run.evaluations}, (run.id, run.evaluations)
    needed = {evaluation.step for evaluation in run.evaluations if evaluation.state != "completed"}
    if run.best:
        needed.add(run.best.step)
    assert needed <= {checkpoint.step for checkpoint in run.checkpoints if Path(checkpoint.path, "total").exists()}, (
        run.id
    )
