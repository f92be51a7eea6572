"""Runs in a line each."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from jobctl.api.locating import Reference, homes_to_search, locate_all
from jobctl.core.reconcile.observe import observe
from jobctl.core.state.run_state import RunState
from jobctl.core.store import files, homes, unsettled
from jobctl.core.store.run import Run, current_user
from jobctl.login.report import status as statuses
from jobctl.login.report.status import RunStatus

_NEWEST = 20


def status(
    runs: Reference | Sequence[Reference] = (), *, all: bool = False, cluster: str | None = None
) -> list[RunStatus]:
    """The runs named, else the user's active runs and newest 20, newest first. `all` is everyone's."""
    if runs:
        run_states = observe(locate_all(runs, cluster))
    elif all:
        run_states = observe(list(homes.newest_first(homes_to_search(cluster))))
    else:
        run_states = _newest_and_active(homes_to_search(cluster))
    return [statuses.summarise(run_state) for run_state in run_states]


def _newest_and_active(searched: list[Path]) -> list[RunState]:
    user = current_user()
    names = {home: files.names_in(home / "runs") for home in searched}
    own = (run for run in homes.newest_among(names) if run.identity.user == user)
    newest = list(itertools.islice(own, _NEWEST))
    older: dict[Path, Run] = {}
    for home in searched:
        older |= {run.dir: run for run in unsettled.find(home, user, names[home])}
    for run in newest:
        older.pop(run.dir, None)
    run_states = observe([*newest, *sorted(older.values(), key=lambda run: run.id, reverse=True)])
    still_active = [run_state for run_state in run_states[len(newest) :] if not run_state.settled]
    return run_states[: len(newest)] + still_active
