"""HOME/cache/unsettled-USER/: an empty file for each run that may not have settled, so that `status` opens no other.

It may be deleted. `through` names the newest run that has been looked at; any after it are looked at anew.
"""

import os
from pathlib import Path

from jobctl.core.debug_log import passing_over
from jobctl.core.errors import InputError
from jobctl.core.store import attempts, files, jobs, requests
from jobctl.core.store.run import Run


def mark(run: Run) -> None:
    """Call after writing what makes it so."""
    with passing_over(OSError):
        folder = _folder(run.home, run.identity.user)
        if not os.path.isdir(folder):
            folder.mkdir(parents=True, exist_ok=True)
        os.close(os.open(f"{folder}/{run.dir.name}", os.O_WRONLY | os.O_CREAT, 0o666))


def find(home: Path, user: str, names: list[str]) -> list[Run]:
    """The user's runs that have a job without its final record, or wait for their first. `names` are all the runs."""
    folder = _folder(home, user)
    through, marked = files.read_json(folder / ".through") or "", set(files.names_in(folder))
    found = []
    for name in marked.union(name for name in names if name > through):
        run = _if_open(home / "runs" / name, user)
        if run is None and name in marked:
            with passing_over(OSError):
                os.unlink(folder / name)
            run = _if_open(home / "runs" / name, user)  # it may have been resumed between the two
            marked.discard(name)
        if run:
            found.append(run)
            if name not in marked:
                mark(run)
    with passing_over(OSError):
        if names and max(names) > through and all(os.path.exists(folder / run.dir.name) for run in found):
            files.write_json(folder / ".through", max(names))
    return found


def _if_open(folder: Path, user: str) -> Run | None:
    with passing_over(InputError, PermissionError, *files.MISREAD):
        run = Run.open(folder)
        if run.identity.user == user and (jobs.any_open(run) or _waits_its_turn(run)):
            return run
    return None


def _waits_its_turn(run: Run) -> bool:
    if not run.group_id:
        return False
    launch = run.last_launch()
    return not (
        attempts.read_outcome(run, launch)
        or requests.cancel(launch) in requests.pending(run)
        or any(job.submission.launch == launch for job in jobs.read_all(run))
    )


def _folder(home: Path, user: str) -> Path:
    return home / "cache" / f"unsettled-{user}"
