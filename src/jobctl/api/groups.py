"""Waiting for, cancelling and comparing several runs: a sweep, a pipeline, or runs that are named."""

import os
import time
from collections.abc import Callable, Sequence

from jobctl.api.locating import Reference, find_group, locate, locate_all
from jobctl.api.wait import with_final_accounting
from jobctl.core.debug_log import passing_over
from jobctl.core.errors import JobctlError, SchedulerError, refuse
from jobctl.core.reconcile import arrays, cancelling, leftover_copies, news
from jobctl.core.reconcile.observe import observe
from jobctl.core.reconcile.outstanding import advance, reconcile
from jobctl.core.state.run_state import RunState
from jobctl.core.store import groups, turns
from jobctl.core.store.groups import Campaign
from jobctl.core.store.run import current_user
from jobctl.login.report import comparison
from jobctl.login.report import status as statuses
from jobctl.login.report.comparison import Comparison
from jobctl.login.report.status import RunStatus

_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 60.0


def group(name: Reference | None, *, cluster: str | None = None) -> groups.Group | None:
    """The sweep or pipeline that `name` stands for, if it is not a run's."""
    found = find_group(name, cluster)
    return found.identity if found else None


def wait_all(
    name: Reference,
    *,
    timeout_s: float | None = None,
    on_update: Callable[[list[RunStatus]], None] | None = None,
    cluster: str | None = None,
) -> list[RunStatus]:
    """Returns once every run of a sweep or pipeline has settled."""
    found, began = _group_named(name, cluster), time.monotonic()
    run_states: dict[str, RunState] = {}
    pause_s, before = _SHORTEST_PAUSE_S, None
    while True:
        if found.identity.user == current_user():
            with passing_over(SchedulerError):
                advance(found, in_job=False)
        for run_state in observe(
            [run for run in found.runs() if not (run.id in run_states and run_states[run.id].settled)]
        ):
            needs_care = (
                run_state.evaluations.unsubmitted or run_state.training.needs_new_job or leftover_copies.find(run_state)
            )
            run_states[run_state.facts.run.id] = reconcile(run_state.facts.run) if needs_care else run_state
        runs = [statuses.of(run_state) for run_state in run_states.values()]
        if on_update:
            on_update(runs)
        if all(run.settled for run in runs):
            lagging = [
                run_state for run_state in run_states.values() if not all(job.is_final for job in run_state.facts.jobs)
            ]
            for run_state in lagging[-1:]:
                with_final_accounting(run_state)
            if run_states and found.identity.user == current_user():
                news.tell_if_sweep_has_ended(next(iter(run_states.values())))
            return [statuses.of(run_state) for run_state in observe(found.runs())]
        if timeout_s is not None and time.monotonic() - began > timeout_s:
            raise JobctlError(
                f"{sum(not run.settled for run in runs)} runs of {found.id} have not settled after {timeout_s:g} s"
            )
        states = [(run.state, run.evaluations_left) for run in runs]
        pause_s, before = _SHORTEST_PAUSE_S if states != before else min(1.3 * pause_s, _LONGEST_PAUSE_S), states
        time.sleep(
            max([pause_s, *(run_state.facts.spec.site.poll_interval_s or 0 for run_state in run_states.values())])
        )


def cancel_all(name: Reference, *, cluster: str | None = None) -> list[RunStatus]:
    """Ends every run of a sweep or pipeline that has not settled, and those yet to be queued."""
    found = _group_named(name, cluster)
    if found.identity.user != current_user():
        raise refuse(f"{found.id} belongs to {found.identity.user}", "only its owner can change it")
    _cancel_members(found)
    with turns.at_group(found.home, found.identity.file):
        _cancel_members(found)  # those of a submission that was under way
    return [statuses.of(run_state) for run_state in observe(found.runs())]


def _cancel_members(found: Campaign) -> None:
    with passing_over(OSError):
        arrays.settle(found)
    cancelling.cancel([run_state for run_state in observe(found.runs()) if not run_state.settled])


def compare(
    runs: Reference | Sequence[Reference] = (), *, metric: str | None = None, cluster: str | None = None
) -> Comparison:
    """Ranks runs, sweeps or pipelines by a metric. With none named, it is the sweep of the newest run."""
    named = [runs] if isinstance(runs, str | os.PathLike) else list(runs)
    if not named and not (named := list(filter(None, [locate(None, cluster).group_id]))):
        raise refuse("your newest run is not part of a sweep", "name a sweep, or the runs to compare")
    found = {run.dir: run for name in named for run in locate_all(name, cluster)}
    return comparison.of(observe(list(found.values())), metric)


def _group_named(name: Reference, cluster: str | None) -> Campaign:
    if (found := find_group(name, cluster)) is None:
        raise refuse(f"there is no sweep or pipeline {name}", "`jobctl status` gives the id of each run's")
    return found
