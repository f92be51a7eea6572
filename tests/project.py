"""A user's project folder, and jobctl run in it as a user would."""

import contextlib
import json
import os
import shutil
import stat
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

import jobctl
from jobctl.ranks.starter import processes

REPOSITORY = Path(__file__).parent.parent


def until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.2)
    return value


class Project:
    def __init__(self, folder):
        self.dir = folder
        folder.mkdir()

    @property
    def home(self):
        return Path(os.environ["JOBCTL_HOME"])

    def write(self, name, text):
        path = self.dir / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        return path

    def script(self, code, settings=""):
        self.write("main.py", code)
        return self.write("exp.yaml", "script: main.py\n" + textwrap.dedent(settings).lstrip("\n"))

    def countdown(self, settings=""):
        """The example script, which saves on request and sums the steps that it has done."""
        return self.script((REPOSITORY / "jobs/countdown.py").read_text(), settings)

    def dawdling_countdown(self, settings=""):
        """130 steps. The first attempt saves at 100 and then slows down, which leaves time to strike it."""
        self.countdown("args: {steps: 130, step-seconds: 0.01}\n" + settings)
        pause = 'time.sleep(1 if step > 102 and os.environ["JOBCTL_ATTEMPT"] == "1" else args.step_seconds)'
        self.write(
            "main.py",
            "import os\n" + (self.dir / "main.py").read_text().replace("time.sleep(args.step_seconds)", pause),
        )

    def sft(self, model="org/model", settings=""):
        """exp.yaml holds only `settings`, from its second line on."""
        shutil.copytree(REPOSITORY / "jobs/data", self.dir / "data", dirs_exist_ok=True)
        self.write("base.yaml", f"model: {{name: {model}}}\ndata: {{train: data/train.jsonl, eval: data/valid.jsonl}}")
        return self.write("exp.yaml", "extends: base.yaml\n" + textwrap.dedent(settings).lstrip("\n"))

    def git(self, *args):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        return subprocess.check_output(["git", *identity, *args], cwd=self.dir, text=True).strip()

    def cli(self, *args, code=0, **options):
        command = [sys.executable, "-m", "jobctl", *map(str, args)]
        done = subprocess.run(command, cwd=self.dir, capture_output=True, text=True, timeout=900, **options)
        assert done.returncode == code, done.stdout + done.stderr
        return done

    def json(self, *args, **options):
        return json.loads(self.cli(*args, "--json", **options).stdout)

    def submit(self, *overrides, **options):
        return jobctl.submit("exp.yaml", overrides, **options)[0]

    def finish(self, run, state="completed", timeout_s=600):
        details = jobctl.wait(run.id, timeout_s=timeout_s)
        assert details.state == state, "".join(piece.text for piece in jobctl.logs(run.id, lines=40))
        return details

    def output(self, run, **options):
        return "".join(piece.text for piece in jobctl.logs(run.id, **options) if not piece.from_supervisor)

    def reach_step(self, run, step, attempt=1):
        """By the files alone, so that it does not ask SLURM five times a second."""
        path = Path(run.dir, "attempts", str(attempt), "progress.json")

        def has_reached_it():
            has_ended = Path(run.dir, "launches/1/outcome.json").exists() and not Path(run.dir, "launches/2").exists()
            if path.exists() and json.loads(path.read_text())["step"] >= step:
                return True
            assert not has_ended, self.output(run, lines=40)
            return False

        until(has_reached_it)

    def rank_process(self, run, rank, evaluating=False):
        """The process of the program itself, which only this run's ranks can match."""
        wanted = {f"JOBCTL_RUN_ID={run.id}".encode(), f"RANK={rank}".encode()}
        parents = {}
        for pid in filter(str.isdecimal, os.listdir("/proc")):
            try:
                variables = set(Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"))
                _, parent, *_ = processes.stat_fields(int(pid))
            except OSError:
                continue
            if wanted <= variables and evaluating == any(each.startswith(b"JOBCTL_EVAL_STEP=") for each in variables):
                parents[int(pid)] = int(parent)
        # Its children match too. Their ids may be lower, since ids wrap around.
        return next((pid for pid, parent in parents.items() if parent not in parents), None)

    def process_of(self, run, role, key=None):
        """The `job` or the `supervise` process of one of the run's jobs."""
        wanted = [os.fsencode(word) for word in (role, run.dir, key) if word]
        for pid in filter(str.isdecimal, os.listdir("/proc")):
            with contextlib.suppress(OSError):
                if Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")[4 : 4 + len(wanted)] == wanted:
                    return int(pid)
        return None

    def held(self, *overrides):
        """Submits local jobs that wait, as in a queue. Returns the runs, and a function that lets them start."""
        gate = self.dir.parent / f"gate-{time.monotonic_ns()}"
        profile = self.dir.parent / "held.yaml"
        profile.write_text(f"setup: ['until test -e {gate}; do sleep 0.05; done']")
        return jobctl.submit("exp.yaml", overrides, local=True, cluster=str(profile)), gate.touch

    def plan(self, *overrides, **options):
        return jobctl.plan("exp.yaml", overrides, **options)[0]

    def problems(self, *overrides, **options):
        with pytest.raises(jobctl.InputError) as caught:
            jobctl.plan("exp.yaml", overrides, **options)
        return [str(problem) for problem in caught.value.problems]

    def wrap(self, monkeypatch, command, shell):
        """Puts a shell script before a command, for what the test cluster cannot produce. $real is the command."""
        path = self.dir.parent / "bin" / command
        path.parent.mkdir(exist_ok=True)
        path.unlink(missing_ok=True)
        path.write_text(f"#!/bin/bash\nreal={shutil.which(command)}\n{textwrap.dedent(shell)}\n")
        path.chmod(path.stat().st_mode | stat.S_IXUSR)
        if not os.environ["PATH"].startswith(str(path.parent)):
            monkeypatch.setenv("PATH", f"{path.parent}{os.pathsep}{os.environ['PATH']}")
        return path

    def cancel_everything(self):
        for run in jobctl.status():
            if not run.settled and not run.stale:
                jobctl.cancel(run.id)
