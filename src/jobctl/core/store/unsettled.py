"""HOME/cache/unsettled-USER/: an empty file for each run that may not have settled, so that `status` opens no other.

This is a list of runs to look at, and says nothing of any. It is no table of index.py, since a table learns that an
old run was resumed only by a `stat` call for every run, and since jobs on many nodes add to this list at once.

It may be deleted. `.through` names the newest run that has been looked at; any after it are looked at anew.
"""

import os
from pathlib import Path

from jobctl.core.debug_log import passing_over
from jobctl.core.errors import InputError
from jobctl.core.store import attempts, files, jobs, requests
from jobctl.core.store.run import Run

_THROUGH = ".through"


def mark(run: Run) -> None:
    """Lists the run. Call it after writing the job or the launch that unsettles it."""
    with passing_over(OSError):
        folder = _folder(run.home, run.identity.user)
        if not os.path.isdir(folder):
            folder.mkdir(parents=True, exist_ok=True)
        os.close(os.open(folder / run.dir.name, os.O_WRONLY | os.O_CREAT, 0o666))


def find(home: Path, user: str, run_ids: list[str]) -> list[Run]:
    """The user's runs that have a job without its final record, or wait for their first. `run_ids` are all runs."""
    folder = _folder(home, user)
    looked_through = files.read_json(folder / _THROUGH) or ""
    marked_ids = set(files.names_in(folder))
    new_ids = {run_id for run_id in run_ids if run_id > looked_through}
    open_runs = []
    for run_id in marked_ids | new_ids:
        is_marked = run_id in marked_ids
        run = _open_run(home, run_id, user)
        if run is None and is_marked:
            with passing_over(OSError):
                os.unlink(folder / run_id)
            is_marked = False
            run = _open_run(home, run_id, user)  # it may have been resumed between the look and the unlink
        if run is None:
            continue
        open_runs.append(run)
        if not is_marked:
            mark(run)
    if new_ids and all(os.path.exists(folder / run.dir.name) for run in open_runs):
        with passing_over(OSError):
            files.write_json(folder / _THROUGH, max(new_ids))
    return open_runs


def _open_run(home: Path, run_id: str, user: str) -> Run | None:
    """None unless the run is the user's, and its files leave open whether it has settled."""
    with passing_over(InputError, PermissionError, *files.MISREAD):
        run = Run.open(home / "runs" / run_id)
        if run.identity.user == user and (jobs.any_open(run) or _may_wait_its_turn(run)):
            return run
    return None


def _may_wait_its_turn(run: Run) -> bool:
    if not run.group_id:
        return False
    launch = run.last_launch()
    if attempts.read_outcome(run, launch) or requests.is_cancelled(run, launch):
        return False
    return all(job.submission.launch != launch or job.submission.prepares for job in jobs.read_all(run))


def _folder(home: Path, user: str) -> Path:
    return home / "cache" / f"unsettled-{user}"
