"""Reporting on runs. These store final accounting, and change nothing else."""

import os
import time
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from jobctl import units
from jobctl.api.locating import Reference, homes_to_search, locate
from jobctl.errors import refuse, suggest
from jobctl.reconcile.observe import observe, observe_one
from jobctl.report import status as statuses
from jobctl.report.status import RunStatus
from jobctl.runs import homes, jobs
from jobctl.runs.run import current_user

if TYPE_CHECKING:
    from jobctl.report.details import RunDetails
    from jobctl.report.usage import Usage
    from jobctl.report.why import Explanation

_NEWEST = 20


def status(
    runs: Reference | Sequence[Reference] = (), *, all: bool = False, cluster: str | None = None
) -> list[RunStatus]:
    """The runs named, else the user's active runs and newest 20, newest first. `all` is everyone's."""
    if runs:
        named = [runs] if isinstance(runs, str | os.PathLike) else runs
        return [statuses.of(view) for view in observe([locate(run, cluster) for run in named])]
    user = current_user()
    found = [run for run in homes.newest_first(homes_to_search(cluster)) if all or run.identity.user == user]
    newest = found if all else found[:_NEWEST]
    views = observe([*newest, *(run for run in found[len(newest) :] if jobs.any_open(run))])
    return [statuses.of(view) for index, view in enumerate(views) if index < len(newest) or not view.settled]


def show(run: Reference | None = None, *, cluster: str | None = None) -> "RunDetails":
    from jobctl.report import details

    return details.of(observe_one(locate(run, cluster)))


def usage(*, by: str = "run", since: str | datetime | None = None, cluster: str | None = None) -> "Usage":
    """`since` is a date, a date and time, or a span such as "30d"."""
    from jobctl.report import usage as usages

    if by not in usages.GROUPINGS:
        raise refuse(f"usage cannot be grouped by {by!r}", suggest(by, usages.GROUPINGS))
    start = None if since is None else _moment(since)
    return usages.of(observe(list(homes.newest_first(homes_to_search(cluster)))), by, start)


def why(run_or_log: Reference | None = None, *, cluster: str | None = None) -> "Explanation":
    from jobctl.diagnosis import first_cause
    from jobctl.report import why as explanations

    if run_or_log is not None and os.path.isfile(run_or_log):
        return explanations.of_diagnosis(first_cause.of_log(Path(run_or_log)))
    return explanations.of(observe_one(locate(run_or_log, cluster)))


def _moment(since: str | datetime) -> float:
    try:
        if isinstance(since, str) and since[-1:].isalpha() and not since.endswith("Z"):
            return time.time() - units.parse_duration_s(since)
        return (datetime.fromisoformat(since) if isinstance(since, str) else since).timestamp()
    except ValueError:
        raise refuse(
            f"{since!r} is not a date or a span of time", "write it like 2026-01-31, 2026-01-31T09:00 or 30d"
        ) from None
