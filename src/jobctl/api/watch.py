"""A live view of runs."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from jobctl.api.locating import Reference, homes_to_search, locate, locate_all
from jobctl.api.wait import follow_all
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
    named = [runs] if isinstance(runs, str | os.PathLike) else runs
    found = {run.dir: run for name in named for run in locate_all(name, cluster)}
    return _frames(observe(list(found.values())) if named else _active_or_newest(cluster), in_full)


def _active_or_newest(cluster: str | None) -> list[RunState]:
    user, newest = current_user(), locate(None, cluster)
    found = [
        run for home in homes_to_search(cluster) for run in unsettled.find(home, user, files.names_in(home / "runs"))
    ]
    run_states = observe(sorted({run.dir: run for run in [newest, *found]}.values(), key=lambda run: run.id))
    return [run_state for run_state in run_states if not run_state.settled] or run_states[-1:]


def _frames(first: list[RunState], in_full: int | None) -> Iterator[list[Watched]]:
    losses = Losses(live_view.CURVE_POINTS)
    shown: dict[Path, tuple[RunState, bool, Watched]] = {}
    for run_states in follow_all(first):
        frame = []
        for index, run_state in enumerate(
            sorted(run_states, key=lambda each: _ORDER_OF_STATES.get(each.training.state, 3))
        ):
            key, is_full = run_state.facts.run.dir, in_full is None or index < in_full
            if key not in shown or shown[key][0] is not run_state or shown[key][1] != is_full:
                shown[key] = run_state, is_full, live_view.of(run_state, losses if is_full else None)
            frame.append(shown[key][2])
        yield frame
        if all(run_state.settled for run_state in run_states):
            return
