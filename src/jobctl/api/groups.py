"""Waiting for, cancelling and comparing several runs: a sweep, a pipeline, or runs that are named."""

import time
from collections.abc import Callable, Sequence

from jobctl.api.following import SHORTEST_PAUSE_S, least_pause_s, next_pause_s, with_final_accounting
from jobctl.api.locating import Reference, distinct, find_group, locate, locate_all
from jobctl.core.debug_log import passing_over
from jobctl.core.errors import JobctlError, SchedulerError, refuse
from jobctl.core.reconcile import arrays, cancelling, leftover_copies, news
from jobctl.core.reconcile.observe import observe
from jobctl.core.reconcile.outstanding import advance, reconcile
from jobctl.core.state.run_state import RunState
from jobctl.core.store import groups, turns
from jobctl.core.store.groups import GroupDir
from jobctl.core.store.run import current_user
from jobctl.login.report import comparison
from jobctl.login.report import status as statuses
from jobctl.login.report.comparison import Comparison
from jobctl.login.report.status import RunStatus


def group(name: Reference | None, *, cluster: str | None = None) -> groups.Group | None:
    """The sweep or pipeline that `name` stands for, if it is not a run's."""
    named = find_group(name, cluster)
    return named.identity if named else None


def wait_all(
    name: Reference,
    *,
    timeout_s: float | None = None,
    on_update: Callable[[list[RunStatus]], None] | None = None,
    cluster: str | None = None,
) -> list[RunStatus]:
    """Returns once every run of a sweep or pipeline has settled."""
    waited_for = _group_named(name, cluster)
    began = time.monotonic()
    run_states: dict[str, RunState] = {}
    pause_s = SHORTEST_PAUSE_S
    last_progress = None
    while True:
        run_states |= _look_after(waited_for, run_states)
        runs = [statuses.summarise(run_state) for run_state in run_states.values()]
        if on_update:
            on_update(runs)
        unsettled = sum(not run.settled for run in runs)
        if not unsettled:
            return _final_statuses(waited_for, list(run_states.values()))
        if timeout_s is not None and time.monotonic() - began > timeout_s:
            raise JobctlError(f"{unsettled} runs of {waited_for.id} have not settled after {timeout_s:g} s")
        progress = [(run.state, run.evaluations_left) for run in runs]
        pause_s = next_pause_s(pause_s, has_changed=progress != last_progress)
        last_progress = progress
        time.sleep(max(pause_s, least_pause_s(run_states.values())))


def _look_after(members: GroupDir, known: dict[str, RunState]) -> dict[str, RunState]:
    """Does what the group still needs, and returns the state of each run that had not settled."""
    if members.identity.user == current_user():
        with passing_over(SchedulerError):
            advance(members, in_job=False)
    settled = {run_id for run_id, run_state in known.items() if run_state.settled}
    run_states = {}
    for run_state in observe([run for run in members.runs() if run.id not in settled]):
        run = run_state.facts.run
        if run_state.evaluations.unsubmitted or run_state.training.needs_new_job or leftover_copies.find(run_state):
            run_state = reconcile(run)
        run_states[run.id] = run_state
    return run_states


def _final_statuses(members: GroupDir, run_states: list[RunState]) -> list[RunStatus]:
    lagging = [run_state for run_state in run_states if not all(job.is_final for job in run_state.facts.jobs)]
    if lagging:
        with_final_accounting(lagging[-1])
    if run_states and members.identity.user == current_user():
        news.tell_if_sweep_has_ended(run_states[0])
    return [statuses.summarise(run_state) for run_state in observe(members.runs())]


def cancel_all(name: Reference, *, cluster: str | None = None) -> list[RunStatus]:
    """Ends every run of a sweep or pipeline that has not settled, and those yet to be queued."""
    members = _group_named(name, cluster)
    if members.identity.user != current_user():
        raise refuse(f"{members.id} belongs to {members.identity.user}", "only its owner can change it")
    _cancel_members(members)
    with turns.at_group(members.home, members.identity.file):
        _cancel_members(members)  # those of a submission that was under way
    return [statuses.summarise(run_state) for run_state in observe(members.runs())]


def _cancel_members(members: GroupDir) -> None:
    with passing_over(OSError):
        arrays.recover(members)
    cancelling.cancel([run_state for run_state in observe(members.runs()) if not run_state.settled])


def compare(
    runs: Reference | Sequence[Reference] = (), *, metric: str | None = None, cluster: str | None = None
) -> Comparison:
    """Ranks runs, sweeps or pipelines by a metric. With none named, it is the sweep of the newest run."""
    named = runs or locate(None, cluster).group_id
    if not named:
        raise refuse("your newest run is not part of a sweep", "name a sweep, or the runs to compare")
    return comparison.compare(observe(distinct(locate_all(named, cluster))), metric)


def _group_named(name: Reference, cluster: str | None) -> GroupDir:
    named = find_group(name, cluster)
    if named is None:
        raise refuse(f"there is no sweep or pipeline {name}", "`jobctl status` gives the id of each run's")
    return named
