"""Runs in a line each."""

import itertools
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from jobctl.api.locating import Reference, homes_to_search, locate_all
from jobctl.core.errors import refuse, suggest
from jobctl.core.reconcile.observe import observe
from jobctl.core.state import training
from jobctl.core.state.run_state import RunState
from jobctl.core.store import files, homes, unsettled
from jobctl.core.store.run import Run, current_user
from jobctl.login.accounting import periods
from jobctl.login.report import finding
from jobctl.login.report import status as statuses
from jobctl.login.report.finding import Filter
from jobctl.login.report.status import RunStatus

_NEWEST = 20
_STATES = (*training.ACTIVE, "completed", *training.BROKEN, "damaged")


def status(
    runs: Reference | Sequence[Reference] = (),
    *,
    all: bool = False,
    state: str | Sequence[str] = (),
    tag: str | Sequence[str] = (),
    name: str | None = None,
    model: str | None = None,
    since: str | datetime | None = None,
    cluster: str | None = None,
) -> list[RunStatus]:
    """The runs named, else the user's active runs and newest 20, newest first. `all` is everyone's.

    With a filter, it gives every such run that passes, however old: in one of the states, and with all the tags.
    """
    is_filtered = state or tag or name is not None or model is not None or since is not None
    if is_filtered:
        return _filtered(runs, _filter(state, tag, name, model, since), everyones=all, cluster=cluster)
    if runs:
        run_states = observe(locate_all(runs, cluster))
    elif all:
        run_states = observe(list(homes.newest_first(homes_to_search(cluster))))
    else:
        run_states = _newest_and_active(homes_to_search(cluster))
    return [statuses.summarise(run_state) for run_state in run_states]


def _filter(
    state: str | Sequence[str],
    tag: str | Sequence[str],
    name: str | None,
    model: str | None,
    since: str | datetime | None,
) -> Filter:
    states = _words(state)
    for word in states:
        if word not in _STATES:
            raise refuse(f"no run can be in the state {word!r}", suggest(word, _STATES))
    return Filter(states, _words(tag), name, model, periods.moment_of(since))


def _words(given: str | Sequence[str]) -> tuple[str, ...]:
    """From one text or several, each of which may hold commas."""
    if not isinstance(given, str):
        given = ",".join(given)
    return tuple(word for word in given.split(",") if word)


def _filtered(
    runs: Reference | Sequence[Reference], wanted: Filter, *, everyones: bool, cluster: str | None
) -> list[RunStatus]:
    if runs:
        return [statuses.summarise(run_state) for run_state in finding.among(locate_all(runs, cluster), wanted)]
    if not everyones:
        wanted = wanted._replace(user=current_user())
    found = []
    for home in homes_to_search(cluster):
        found += [statuses.summarise(run_state) for run_state in finding.in_home(home, wanted)]
    return sorted(found, key=lambda run: run.id, reverse=True)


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
