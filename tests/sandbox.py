"""The real four-node SLURM of tests/slurm-sandbox, asked without any of jobctl's code."""

import contextlib
import os
import re
import subprocess
from pathlib import Path

from project import until

SCRIPT = Path(__file__).parent / "slurm-sandbox"


class Sandbox:
    conf = "/tmp/slurm-sandbox/slurm.conf"

    @classmethod
    @contextlib.contextmanager
    def started(cls):
        """One that was already up is left up."""
        pids = Path(cls.conf).with_name("pids")
        before = pids.read_text() if pids.exists() else None
        subprocess.run([SCRIPT, "up"], check=True)
        was_up = pids.read_text() == before
        try:
            yield cls()
        finally:
            if not was_up:
                subprocess.run([SCRIPT, "down"], check=True)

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

    def gpu_hours(self, rows):
        counts = [re.search(r"gres/gpu=(\d+)", row["AllocTRES"]) for row in rows]
        return sum(int(row["ElapsedRaw"]) * int(n[1]) for row, n in zip(rows, counts, strict=True) if n) / 3600

    @contextlib.contextmanager
    def node_down(self, node):
        self("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test")
        try:
            yield
        finally:
            # It comes back by itself if it answers the controller in the meantime.
            subprocess.run(["scontrol", "update", f"NodeName={node}", "State=RESUME"], capture_output=True)

    def outage(self, seconds):
        subprocess.run([SCRIPT, "outage", str(seconds)], check=True)

    def jobs_named(self, *ids):
        """The ids of those in the queue that belong to these runs or groups."""
        rows = map(str.split, self("squeue", "-h", "-r", "-o", "%i %j").splitlines())
        return [job_id for job_id, name in rows if set(ids) & set(name.split("."))]

    def preempt(self, node):
        """Takes all of a node's GPUs for a moment."""
        options = ["--parsable", "-p", "urgent", "-w", node, "--gres=gpu:4", "-o", "/dev/null"]
        return self("sbatch", *options, "--wrap", "true")
