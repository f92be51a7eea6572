"""Running the job's Python on the login node, for nodes without internet."""

import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from jobctl.core.errors import JobctlError
from jobctl.login.checks.job_python import JobPython, Unreadable
from jobctl.login.snapshot import runtime

_OFFLINE = ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "WANDB_MODE")


def run_online(
    python: JobPython, home: Path, role: list[str], env: Mapping[str, str], folders: list[Path], what: str
) -> None:
    """In the job's Python, which has the hub's libraries. Its progress goes to stderr."""
    snapshot = runtime.snapshot()
    snapshot.store(home)
    try:
        argv, its_env = python.command([*map(str, folders)])
    except Unreadable:
        argv = [sys.executable]
        its_env = {}
    online = {name: value for name, value in (os.environ | env | its_env).items() if name not in _OFFLINE}
    done = subprocess.run([*argv, str(home / "snapshots" / snapshot.name), *role], env=online, stdout=2)
    if done.returncode:
        raise JobctlError(f"{what} failed, for the reason above; it can be repeated")
