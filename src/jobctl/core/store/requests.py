"""requests/: empty files that ask something of a job. A signal would also hit the ranks' children."""

from __future__ import annotations

import os
from pathlib import Path

from jobctl.core.store import files
from jobctl.core.store.attempts import Diagnosis
from jobctl.core.store.run import Run

_SAVE = "save-"


def cancel(launch: int) -> str:
    return f"cancel-{launch}"


def stop(launch: int) -> str:
    """The user's `save --stop`."""
    return f"stop-{launch}"


def halt(launch: int) -> str:
    """jobctl's own save and stop, for the budget or by halving. It holds the reason."""
    return f"halt-{launch}"


def is_stopping(launch: int, pending: set[str]) -> bool:
    return stop(launch) in pending or halt(launch) in pending


def post_halt(run: Run, launch: int, why: Diagnosis) -> None:
    files.write_json(_folder(run) / halt(launch), why)


def reason_to_halt(run: Run, launch: int) -> Diagnosis | None:
    return files.read_as(Diagnosis, _folder(run) / halt(launch))


def enough(launch: int) -> str:
    """Early stopping: save, and end as completed."""
    return f"enough-{launch}"


def make_way(attempt: int) -> str:
    """The supervisor's: save and exit, since the allocation is ending."""
    return f"make-way-{attempt}"


def new_save() -> str:
    return _SAVE + os.urandom(4).hex()


def saves(pending: set[str]) -> set[str]:
    return {name for name in pending if name.startswith(_SAVE)}


def post(run: Run, name: str) -> None:
    _folder(run).mkdir(exist_ok=True)
    (_folder(run) / name).touch()


def remove(run: Run, name: str) -> None:
    (_folder(run) / name).unlink(missing_ok=True)


def pending(run: Run) -> set[str]:
    return set(files.names_in(_folder(run)))


def is_cancelled(run: Run, launch: int) -> bool:
    return cancel(launch) in pending(run)


def _folder(run: Run) -> Path:
    return run.dir / "requests"
