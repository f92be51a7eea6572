"""A user's runs that wait for room under a submit limit, for their training or for an evaluation.

The limit may be filled by other runs, so when any job ends, it tries for these too.
"""

from pathlib import Path

from jobctl.core.debug_log import passing_over
from jobctl.core.errors import InputError
from jobctl.core.store import files, groups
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


def announce_last_try(run: Run, job_id: str) -> None:
    """Tells the other jobs of the run or its group that this job will soon give up on what waits."""
    files.write_bytes(_last_tries_dir(run) / job_id, b"")


def jobs_on_last_try(run: Run) -> set[str]:
    return set(files.names_in(_last_tries_dir(run)))


def _last_tries_dir(run: Run) -> Path:
    owner = groups.group_of(run) or run
    return owner.dir / "last-tries"


def _folder(run: Run) -> Path:
    return run.home / "backlog" / run.identity.user
