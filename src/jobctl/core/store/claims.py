"""claims/: `mkdir` decides which of several processes takes an action. It is atomic on NFS and Lustre."""

import time
from pathlib import Path

from jobctl.core.debug_log import passing_over
from jobctl.core.store.run import Run

# Longer than the slowest sbatch, with the search for its job afterwards.
ABANDONED_AFTER_S = 300


def take(run: Run, action: str) -> bool:
    try:
        _folder(run, action).mkdir(parents=True)
    except FileExistsError:
        return False
    return True


def release(run: Run, action: str) -> None:
    with passing_over(FileNotFoundError):
        _folder(run, action).rmdir()


def release_if_abandoned(run: Run, action: str) -> None:
    with passing_over(FileNotFoundError):
        if time.time() - _folder(run, action).stat().st_mtime > ABANDONED_AFTER_S:
            release(run, action)


def _folder(run: Run, action: str) -> Path:
    return run.dir / "claims" / action
