"""Runs in a line each."""

import itertools
import os
from collections.abc import Sequence

from jobctl.api.locating import Reference, homes_to_search, locate_all
from jobctl.core.reconcile.observe import observe
from jobctl.core.store import files, homes, unsettled
from jobctl.core.store.run import current_user
from jobctl.login.report import status as statuses
from jobctl.login.report.status import RunStatus

_NEWEST = 20


def status(
    runs: Reference | Sequence[Reference] = (), *, all: bool = False, cluster: str | None = None
) -> list[RunStatus]:
    """The runs named, else the user's active runs and newest 20, newest first. `all` is everyone's."""
    if runs:
        named = [runs] if isinstance(runs, str | os.PathLike) else runs
        return [
            statuses.of(run_state)
            for run_state in observe([run for name in named for run in locate_all(name, cluster)])
        ]
    user, searched = current_user(), homes_to_search(cluster)
    if all:
        return [statuses.of(run_state) for run_state in observe(list(homes.newest_first(searched)))]
    names = {home: files.names_in(home / "runs") for home in searched}
    newest = list(itertools.islice((run for run in homes.newest_among(names) if run.identity.user == user), _NEWEST))
    older = {run.dir: run for home in searched for run in unsettled.find(home, user, names[home])}
    for run in newest:
        older.pop(run.dir, None)
    run_states = observe([*newest, *sorted(older.values(), key=lambda run: run.id, reverse=True)])
    return [
        statuses.of(run_state)
        for index, run_state in enumerate(run_states)
        if index < len(newest) or not run_state.settled
    ]
