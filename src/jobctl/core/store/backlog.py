"""A user's runs that have an evaluation waiting for room under a submit limit.

The limit may be filled by other runs, so when any job ends, it tries for these too.
"""

from pathlib import Path

from jobctl.core.debug_log import passing_over
from jobctl.core.errors import InputError
from jobctl.core.store import files
from jobctl.core.store.run import Run


def add(run: Run) -> None:
    files.write_bytes(_folder(run) / run.id, b"")


def remove(run: Run) -> None:
    (_folder(run) / run.id).unlink(missing_ok=True)


def others(run: Run) -> list[Run]:
    """The other runs in the backlog of this run's user."""
    waiting = []
    for run_id in files.names_in(_folder(run)):
        with passing_over(InputError):  # deleted since
            waiting.append(Run.open(run.dir.with_name(run_id)))
    return [other for other in waiting if other.id != run.id]


def _folder(run: Run) -> Path:
    return run.home / "backlog" / run.identity.user
