"""Reporting on runs. These store final accounting, and change nothing else."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from jobctl.api.locating import Reference, homes_to_search, locate, locate_all
from jobctl.reconcile.observe import observe, observe_one
from jobctl.report import status as statuses
from jobctl.report.status import RunStatus
from jobctl.runs import files, groups, homes, unsettled
from jobctl.runs.run import current_user

if TYPE_CHECKING:
    from jobctl.report.details import RunDetails
    from jobctl.report.why import Explanation

_NEWEST = 20


def status(
    runs: Reference | Sequence[Reference] = (), *, all: bool = False, cluster: str | None = None
) -> list[RunStatus]:
    """The runs named, else the user's active runs and newest 20, newest first. `all` is everyone's."""
    if runs:
        named = [runs] if isinstance(runs, str | os.PathLike) else runs
        return [statuses.of(view) for view in observe([run for name in named for run in locate_all(name, cluster)])]
    user, searched = current_user(), homes_to_search(cluster)
    if all:
        return [statuses.of(view) for view in observe(list(homes.newest_first(searched)))]
    names = {home: files.names_in(home / "runs") for home in searched}
    newest = list(itertools.islice((run for run in homes.newest_among(names) if run.identity.user == user), _NEWEST))
    older = {run.dir: run for home in searched for run in unsettled.find(home, user, names[home])}
    for run in newest:
        older.pop(run.dir, None)
    views = observe([*newest, *sorted(older.values(), key=lambda run: run.id, reverse=True)])
    return [statuses.of(view) for index, view in enumerate(views) if index < len(newest) or not view.settled]


def show(run: Reference | None = None, *, cluster: str | None = None) -> "RunDetails":
    from jobctl.report import details

    return details.of(observe_one(locate(run, cluster)))


def why(run_or_log: Reference | None = None, *, cluster: str | None = None) -> "Explanation":
    from jobctl.diagnosis import first_cause
    from jobctl.report import why as explanations

    if run_or_log is not None and os.path.isfile(run_or_log):
        return explanations.of_diagnosis(first_cause.of_log(Path(run_or_log)))
    view = observe_one(locate(run_or_log, cluster))
    group = groups.of(view.facts.run) if view.training.awaits_first_job else None
    is_stalled = group is not None and not any(each.live_jobs for each in observe(group.runs()))
    return explanations.of(view, is_stalled=is_stalled)
