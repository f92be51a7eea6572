"""A live view of runs."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from jobctl.api.following import follow_all
from jobctl.api.locating import Reference, distinct, homes_to_search, locate, locate_all
from jobctl.core.reconcile.observe import observe
from jobctl.core.state.run_state import RunState
from jobctl.core.store import files, unsettled
from jobctl.core.store.run import current_user
from jobctl.login.report import live_view
from jobctl.login.report.curves import Losses
from jobctl.login.report.live_view import Watched

_ORDER_OF_STATES = {"running": 0, "failed": 1, "unknown": 1, "pending": 2}


def watch(
    runs: Reference | Sequence[Reference] = (), *, in_full: int | None = None, cluster: str | None = None
) -> Iterator[list[Watched]]:
    """How the runs stand, again and again until all have settled. With none named: the active ones, else the newest.

    Those that are running come first. With `in_full`, only so many have their curve and log read.
    """
    if runs:
        return _frames(observe(distinct(locate_all(runs, cluster))), in_full)
    return _frames(_active_or_newest(cluster), in_full)


def _active_or_newest(cluster: str | None) -> list[RunState]:
    runs = [locate(None, cluster)]
    for home in homes_to_search(cluster):
        runs += unsettled.find(home, current_user(), files.names_in(home / "runs"))
    run_states = observe(sorted(distinct(runs), key=lambda run: run.id))
    return [run_state for run_state in run_states if not run_state.settled] or run_states[-1:]


class _Shown(NamedTuple):
    """A run's view, and what it was made from."""

    run_state: RunState
    is_full: bool
    view: Watched


def _frames(first: list[RunState], in_full: int | None) -> Iterator[list[Watched]]:
    losses = Losses(live_view.CURVE_POINTS)
    shown: dict[Path, _Shown] = {}
    for run_states in follow_all(first):
        frame = []
        for index, run_state in enumerate(sorted(run_states, key=_urgency)):
            key = run_state.facts.run.dir
            is_full = in_full is None or index < in_full
            last = shown.get(key)
            if last is None or last.run_state is not run_state or last.is_full != is_full:
                shown[key] = _Shown(run_state, is_full, live_view.watched(run_state, losses if is_full else None))
            frame.append(shown[key].view)
        yield frame
        if all(run_state.settled for run_state in run_states):
            return


def _urgency(run_state: RunState) -> int:
    return _ORDER_OF_STATES.get(run_state.training.state, len(_ORDER_OF_STATES))
