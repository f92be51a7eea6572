"""Deleting runs."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from jobctl.api.following import with_final_accounting
from jobctl.api.locating import Reference, distinct, homes_to_search, locate_all, require_own
from jobctl.core.errors import InputError, refuse
from jobctl.core.reconcile.observe import observe, observe_one
from jobctl.core.state.run_state import RunState
from jobctl.core.store import groups, homes, turns
from jobctl.core.store.run import Run, current_user
from jobctl.login.cleanup import clean
from jobctl.login.cleanup import delete as deleting
from jobctl.login.report import status as statuses

_MOST_IDS_LISTED = 5


@dataclass(frozen=True)
class DeletedRun:
    id: str
    name: str
    state: str
    gpu_hours: float  # which stay on the bill
    folders: list[str]
    freed_bytes: int


@dataclass(frozen=True)
class Deletion:
    deleted: bool  # else this is only what would be
    runs: list[DeletedRun]
    notes: list[str]


def delete(
    runs: Reference | Sequence[Reference],
    *,
    yes: bool = False,
    confirm: Callable[[Deletion], bool] | None = None,
    cluster: str | None = None,
) -> Deletion:
    """Removes runs, sweeps or pipelines for good, but only with `yes`, or if `confirm` agrees.

    If one of the runs is active, is needed by another or is a colleague's, none is deleted.
    """
    own = _own_runs(runs, cluster)
    searched = homes_to_search(cluster)
    run_states = observe(own)
    notes = deleting.require_deletable(run_states, searched)
    planned = Deletion(False, _described(run_states), notes)
    if not (yes or (confirm and confirm(planned))):
        return planned
    if not yes:  # much may have happened while the question stood
        deleting.require_deletable(observe(own), searched)
    remains = []
    # The newest go first, since a run may need an older one, and the deletion may be cut short.
    for shown in sorted(run_states, key=lambda run_state: run_state.facts.run.id, reverse=True):
        with turns.at_checkpoints(shown.facts.run):
            remains += deleting.remove(_unchanged(shown))
    for member in {run.group_id: run for run in own}.values():
        group = groups.group_of(member)
        if group:
            deleting.remove_if_empty(group)
    notes = [*notes, *(f"some files in {folder} could not be removed" for folder in remains)]
    return replace(planned, deleted=True, notes=notes)


def _own_runs(references: Reference | Sequence[Reference], cluster: str | None) -> list[Run]:
    if isinstance(references, str | os.PathLike):
        references = [references]
    if not references:
        raise refuse("no run was named", "name the runs to delete")
    _require_unambiguous([os.fspath(reference) for reference in references], cluster)
    return [require_own(run) for run in distinct(locate_all(references, cluster))]


def _require_unambiguous(references: list[str], cluster: str | None) -> None:
    """Other commands take a name for the newest run that has it, but here the same command would delete another."""
    searched = homes_to_search(cluster)
    named = [run.identity for run in homes.newest_first(searched) if run.identity.name in references]
    named_groups = [group.identity for group in groups.newest_first(searched) if group.identity.name in references]
    for reference in references:
        ids = {each.id for each in named if each.name == reference and each.user == current_user()}
        ids |= {each.id for each in named_groups if each.name == reference and each.user == current_user()}
        if len(ids) > 1:
            newest = ", ".join(sorted(ids, reverse=True)[:_MOST_IDS_LISTED])
            raise refuse(f"{len(ids)} of your runs or sweeps are named {reference}", f"give an id, such as {newest}")


def _unchanged(shown: RunState) -> RunState:
    """The run as it is now, with its last hours, unless it has gone on since the user saw it."""
    run = shown.facts.run
    run_state = with_final_accounting(observe_one(run))
    problem = deleting.problem_with_state(run_state)
    if problem:
        raise InputError(problem)
    if run_state.facts.launch != shown.facts.launch or run_state.job_states.keys() != shown.job_states.keys():
        raise refuse(f"{run.id} has just been resumed or evaluated, and was kept", "look at it, and then try again")
    return run_state


def _described(run_states: list[RunState]) -> list[DeletedRun]:
    folders = [deleting.folders_of(run_state.facts.run) for run_state in run_states]
    sizes_bytes = iter(clean.freed_bytes([clean.Waste("run", folder) for own in folders for folder in own]))
    described = []
    for run_state, own in zip(run_states, folders, strict=True):
        run = statuses.summarise(run_state)
        freed_bytes = sum(next(sizes_bytes) for _ in own)
        described.append(DeletedRun(run.id, run.name, run.state, run.gpu_hours.total, list(map(str, own)), freed_bytes))
    return described
