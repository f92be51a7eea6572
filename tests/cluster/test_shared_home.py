"""One home for a lab: root's runs, as the ordinary user `nobody` finds them."""

import importlib
import json
import os
import pwd
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from project import until

import jobctl

LOGIN_SIDE = ("jobctl", "click", "yaml", "jinja2", "markupsafe", "rich", "submitit", "cloudpickle")
PYDANTIC = ("pydantic", "pydantic_core", "annotated_types", "typing_inspection")
TRAIN = """
import time

import jobctl

time.sleep(1)  # SLURM charges whole seconds, so a quicker job may cost nothing
job = jobctl.join()
for step in (1, 2):
    with job.checkpoint(step) as folder:
        (folder / "config.json").write_text('{"step": %d}' % step)
        (folder / "config.json").chmod(0o600)  # as safetensors leaves its files
"""
SETTINGS = """
name: first
evaluation: {commands: {score: "echo '{\\"loss\\": {step}}'"}, best: score/loss, higher_is_better: false}
"""


class Colleague:
    """With a Python and a copy of jobctl that they may read, which root's need not be."""

    def __init__(self, lab):
        user = pwd.getpwnam("nobody")
        self.dir = lab / "nobody"
        self.ids = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
        for name in LOGIN_SIDE + PYDANTIC:
            shutil.copytree(Path(importlib.import_module(name).__file__).parent, lab / "packages" / name)
        shutil.copy(importlib.import_module("typing_extensions").__file__, lab / "packages")
        self.dir.mkdir()
        os.chown(self.dir, user.pw_uid, user.pw_gid)
        own = {"HOME": self.dir, "XDG_CONFIG_HOME": self.dir / ".config", "PYTHONPATH": lab / "packages"}
        self.env = {"PATH": os.environ["PATH"], "SLURM_CONF": os.environ["SLURM_CONF"], "JOBCTL_HOME": lab / "home"}
        self.env |= own
        self.python = next(each for each in (sys.executable, "/usr/bin/python3") if self._can_run(each))

    def _can_run(self, program):
        return not subprocess.run(["/usr/bin/test", "-x", program], **self.ids).returncode

    def cli(self, *args, code=0):
        command = [self.python, "-m", "jobctl", *args]
        done = subprocess.run(command, cwd=self.dir, env=self.env, capture_output=True, text=True, **self.ids)
        assert done.returncode == code, done.stdout + done.stderr
        return done

    def json(self, *args):
        return json.loads(self.cli(*args, "--json").stdout)


@pytest.fixture
def lab(slurm, project, monkeypatch):
    """The group may add to the home's folders, while each user's own files have the usual umask."""
    umask = os.umask(0o022)
    with tempfile.TemporaryDirectory(prefix="jobctl-lab-") as folder:  # pytest's own is private
        Path(folder).chmod(0o755)
        home = Path(folder, "home")
        for shared in (home, home / "runs", home / "snapshots", home / "cache"):
            shared.mkdir()
            os.chown(shared, 0, pwd.getpwnam("nobody").pw_gid)
            shared.chmod(0o3775)
        monkeypatch.setenv("JOBCTL_HOME", str(home))
        yield Path(folder)
        project.cancel_everything()
    os.umask(umask)


def test_a_colleague_shows_totals_and_builds_on_runs_that_they_cannot_write(slurm, lab, project):
    project.script(TRAIN, SETTINGS)
    project.write("clusters/lab.yaml", f"device: cpu\nscratch: {lab / 'scratch'}")
    submitted = project.submit(cluster="lab")
    colleague = Colleague(lab)
    first = project.finish(submitted)
    shown = colleague.json("show", "first")
    assert (shown["state"], shown["best"]["step"], shown["user"]) == ("completed", 1, "root")
    assert shown["gpu_hours"]["total"] == first.gpu_hours.total > 0
    assert "belongs to root" in colleague.cli("resume", "first", code=2).stderr

    (colleague.dir / "main.py").write_text("import time\ntime.sleep(1)")
    (colleague.dir / "next.yaml").write_text("script: main.py\nmodel: {name: 'run:first@best'}")
    (queued,) = colleague.json("submit", "next.yaml")["runs"]
    colleague.cli("wait", queued["id"])
    second = jobctl.show(queued["id"])
    assert second.origin == {"model": {"run": first.id, "step": 1}}
    assert json.loads(Path(second.dir, "base/config.json").read_text()) == {"step": 1}

    (lab / "scratch").chmod(0o700)
    # As before the owner's first look: the colleague cannot store sacct's rows, and must still count them.
    for path in Path(first.dir, "jobs").glob("*.final.json"):
        path.unlink()
    for folder in [*project.home.glob("runs/*/jobs"), *project.home.glob("runs/*/launches")]:
        os.utime(folder, (0, 0))
    usage = colleague.json("usage", "--by", "user")
    expected = {"nobody": second.gpu_hours.total, "root": first.gpu_hours.total}
    assert {row["key"]: row["gpu_hours"]["total"] for row in usage["rows"]} == pytest.approx(expected)
    assert project.json("usage", "--by", "user") == usage
    assert sorted(path.name for path in project.home.glob("cache/usage-*")) == [
        "usage-nobody.jsonl",
        "usage-root.jsonl",
    ]

    # Root has stored its rows since, and indexes its run once that has been quiet.
    os.utime(Path(first.dir, "jobs"), (0, 0))
    jobctl.usage()
    (project.home / "cache/usage-nobody.jsonl").unlink()
    for folder in (project.home, project.home / "cache"):
        folder.chmod(0o755)
    Path(first.dir, "run.json").chmod(0o600)  # so only root's index can tell of it
    assert colleague.json("usage", "--by", "user") == usage

    Path(first.dir).chmod(0o700)
    done = colleague.cli("usage", "--by", "user", "--json")
    assert [row["key"] for row in json.loads(done.stdout)["rows"]] == ["nobody"]
    assert "leave out 1 run that cannot be read" in done.stderr


@pytest.mark.full
def test_an_ordinary_users_run_goes_on_after_preemption(slurm, lab, project):
    colleague = Colleague(lab)
    (colleague.dir / "main.py").write_text("import time\nprint('up', flush=True)\ntime.sleep(999)")
    (colleague.dir / "exp.yaml").write_text("script: main.py\nresources: {partition: scavenger}")
    (queued,) = colleague.json("submit", "exp.yaml")["runs"]
    try:
        for count in (1, 2):
            until(lambda count=count: len(jobctl.show(queued["id"]).attempts) == count, 180)
            slurm.preempt(jobctl.show(queued["id"]).attempts[-1].nodes[0])
        until(lambda: len(jobctl.show(queued["id"]).attempts) == 3, 180)
        assert [attempt.cause for attempt in jobctl.show(queued["id"]).attempts[:2]] == ["preempted", "preempted"]
    finally:
        colleague.cli("cancel", queued["id"])
