"""The real four-node SLURM of tests/slurm-sandbox, asked without any of jobctl's code."""

import contextlib
import os
import re
import subprocess
from collections import Counter
from datetime import timedelta
from pathlib import Path

from project import until

SCRIPT = Path(__file__).parent / "slurm-sandbox"
HOUR = timedelta(hours=1)
VERSIONS = {"22.05": [], "24.11": ["newer"]}
NEWER_PROGRAMS = "/var/tmp/slurm-24.11/bin"
# Each of pytest-xdist's workers has a cluster of its own.
NUMBER = os.environ.get("SANDBOX") or str(int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) + 1)


class Sandbox:
    dir = Path(f"/tmp/slurm-sandbox-{NUMBER}")
    conf = str(dir / "slurm.conf")
    may_have_lost_gpus = False

    @classmethod
    @contextlib.contextmanager
    def started(cls, version="22.05"):
        """One that was already up is left up, if it has this version."""
        sandbox = cls()
        was_up = (cls.dir / "env").exists() and (NEWER_PROGRAMS in (cls.dir / "env").read_text()) == (
            version == "24.11"
        )
        if not was_up:
            sandbox.script("down")
        sandbox.script("up", *VERSIONS[version])
        sandbox.version = version
        try:
            yield sandbox
        finally:
            if not was_up:
                sandbox.script("down")

    @property
    def path(self):
        return f"{NEWER_PROGRAMS}:{os.environ['PATH']}" if self.version == "24.11" else os.environ["PATH"]

    def script(self, *args):
        subprocess.run([SCRIPT, *map(str, args)], env=os.environ | {"SANDBOX": NUMBER}, check=True)

    def __call__(self, *argv):
        env = os.environ | {"SLURM_CONF": self.conf}
        return subprocess.check_output(list(map(str, argv)), env=env, text=True).strip()

    def field(self, job_id, name):
        return self("squeue", "-h", "--states=all", "-j", job_id, "-O", f"{name}:")

    def await_end(self, job_id):
        until(lambda: not self("squeue", "-h", "-j", job_id), 300)

    def rows(self, job_ids, steps=False):
        fields = ["JobID", "JobName", "State", "ElapsedRaw", "AllocTRES"]
        options = ["-D", "-n", "-P", "-j", ",".join(job_ids), "-o", ",".join(fields), *([] if steps else ["-X"])]
        return [dict(zip(fields, line.split("|"), strict=True)) for line in self("sacct", *options).splitlines()]

    def await_accounting(self, job_ids):
        """SLURM 22.05 can tell sacct of a short job's end some seconds before it tells of its start."""

        def is_whole(line):
            state, eligible, tres = line.split("|")
            if state.startswith("CANCELLED"):
                return True
            return state not in ("PENDING", "RUNNING") and eligible != "Unknown" and bool(tres)

        def have_ended():
            if {*self("squeue", "-h", "-o", "%F").split()} & {job_id.partition("_")[0] for job_id in job_ids}:
                return False
            lines = self("sacct", "-DXnP", "-j", ",".join(job_ids), "-o", "State,Eligible,AllocTRES").splitlines()
            return len(lines) >= len(job_ids) and all(map(is_whole, lines))

        until(have_ended, 300)

    def gpu_hours(self, rows):
        counts = [re.search(r"gres/gpu=(\d+)", row["AllocTRES"]) for row in rows]
        return sum(int(row["ElapsedRaw"]) * int(n[1]) for row, n in zip(rows, counts, strict=True) if n) / 3600

    def reported_s(self, account, start, end):
        """By TRES. sreport leaves the present hour out of a longer period, so each hour is asked for alone."""
        used_s = Counter()
        for hours in range((end - start) // HOUR):
            used_s.update(self.reported_in_hour_s(account, start + hours * HOUR))
        return used_s

    def reported_in_hour_s(self, account, start):
        """sreport has only whole hours, and only those that have been rolled up."""
        first, last = (f"{moment:%Y-%m-%dT%H:%M:%S}" for moment in (start, start + HOUR))
        self("sacctmgr", "-i", "rollup", first, last)
        report = ["cluster", "AccountUtilizationByUser", f"start={first}", f"end={last}", f"accounts={account}"]
        lines = self("sreport", "-nP", "-t", "seconds", "-T", "gres/gpu,billing", *report, "format=Login,TresName,Used")
        return {tres: int(used) for login, tres, used in (line.split("|") for line in lines.splitlines()) if login}

    @contextlib.contextmanager
    def node_down(self, node):
        self("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test")
        try:
            yield
        finally:
            # It comes back by itself if it answers the controller in the meantime.
            subprocess.run(["scontrol", "update", f"NodeName={node}", "State=RESUME"], capture_output=True)

    def has_steps(self, node):
        """Whether a step's daemon is left there. SLURM drains a node that is given the same job again."""
        return any(self.dir.glob(f"spool/{node}/{node}_[0-9]*"))

    def outage(self, seconds):
        self.script("outage", seconds)
        self.may_have_lost_gpus = self.version == "22.05"

    def free_lost_gpus(self):
        """SLURM 22.05 can go on counting the GPUs of jobs that ended just as its controller came back.

        A preempting job, which asks for all of a node's GPUs, would then never start.
        """
        if self.may_have_lost_gpus:
            self("scontrol", "reconfigure")
            self.may_have_lost_gpus = False

    def jobs_named(self, *ids):
        """The ids of those in the queue that belong to these runs or groups."""
        rows = map(str.split, self("squeue", "-h", "-r", "-o", "%i %j").splitlines())
        return [job_id for job_id, name in rows if set(ids) & set(name.split("."))]

    def preempt(self, node):
        """Takes all of a node's GPUs for a moment."""
        options = ["--parsable", "-p", "urgent", "-w", node, "--gres=gpu:4", "-o", "/dev/null"]
        return self("sbatch", *options, "--wrap", "true")
