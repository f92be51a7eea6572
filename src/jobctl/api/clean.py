"""Freeing disk."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from jobctl.api.locating import Reference, homes_to_search, locate_all, locate_own
from jobctl.core.reconcile.observe import observe
from jobctl.core.store import homes, shelf, turns
from jobctl.core.store.run import Run, current_user
from jobctl.login.cleanup import clean as cleaning
from jobctl.login.cleanup import clean_uses
from jobctl.login.cleanup.clean import Survey


@dataclass(frozen=True)
class Removal:
    run: str | None  # None for what belongs to no run
    kind: str  # optimizer | checkpoint | data | shared_data | superseded | leftover | snapshot
    path: str
    freed_bytes: int


@dataclass(frozen=True)
class Kept:
    run: str | None
    path: str
    reason: str


@dataclass(frozen=True)
class Cleaning:
    removed: bool  # else this is only what would be
    freed_bytes: int
    items: list[Removal]
    kept: list[Kept]


def clean(
    runs: Reference | Sequence[Reference] = (),
    *,
    yes: bool = False,
    confirm: Callable[[Cleaning], bool] | None = None,
    best_optimizer: bool = False,
    cluster: str | None = None,
) -> Cleaning:
    """Of the runs or groups named, else of all the user's runs. It removes only with `yes`, or if `confirm` agrees."""
    named = None
    if runs:
        named = [locate_own(run.dir, cluster) for run in locate_all(runs, cluster)]
    survey = _survey(named, cluster, best_optimizer)
    shown = _report(survey, removed=False)
    if not survey.waste or not (yes or (confirm and confirm(shown))):
        return shown
    if not yes:  # a run may have been resumed while the question stood
        agreed = {(each.kind, each.path) for each in survey.waste}
        survey = _survey(named, cluster, best_optimizer)
        survey.waste = [each for each in survey.waste if (each.kind, each.path) in agreed]
    return _remove(survey)


def _remove(survey: Survey) -> Cleaning:
    """Each run in its turn, so that no `resume` or `eval` picks a checkpoint meanwhile."""
    done = _report(survey, removed=True)
    spared: set[str] = set()
    for run, waste in itertools.groupby(survey.waste, lambda each: each.run):
        with turns.at_checkpoints(run) if run else contextlib.nullcontext():
            is_in_use = run is not None and survey.has_moved_on(run)
            spared |= {str(each.path) for each in waste if is_in_use or not cleaning.remove(each)}
    items = [each for each in done.items if each.path not in spared]
    kept = [Kept(each.run, each.path, "it has just come into use") for each in done.items if each.path in spared]
    return Cleaning(True, sum(each.freed_bytes for each in items), items, [*done.kept, *kept])


def _survey(named: list[Run] | None, cluster: str | None, best_optimizer: bool) -> Survey:
    searched = homes_to_search(cluster)
    own = named
    if own is None:
        own = [run for run in homes.newest_first(searched) if run.identity.user == current_user()]
    own = list({run.dir.resolve(): run for run in own}.values())
    run_states = observe(own)
    survey = Survey()
    all_homes = list({home.resolve(): home for home in [*(run.home for run in own), *searched]}.values())
    uses = clean_uses.read(all_homes)
    for run_state in run_states:
        survey.add_run(run_state, uses, best_optimizer=best_optimizer)
    shelves = {shelf.shared_folder(run) for run in own}
    if named is None:  # whose runs may all have been deleted
        shelves |= {shelf.folder_in_home(home, current_user()) for home in all_homes}
    in_use = {shelf.shared_folder(each.facts.run).resolve() for each in run_states if not each.settled}
    for folder in sorted({folder.resolve() for folder in shelves}):
        survey.add_shelf(folder, whole=named is None, is_in_use=folder in in_use)
    if named is None:
        scratches = {Path(run.identity.scratch).parent for run in own if run.identity.scratch}
        for home in all_homes:
            survey.add_home(home, uses, scratches)
            scratches = set()  # they are searched once
    return survey


def _report(survey: Survey, *, removed: bool) -> Cleaning:
    items = [
        Removal(each.run.id if each.run else None, each.kind, str(each.path), size_bytes)
        for each, size_bytes in zip(survey.waste, cleaning.freed_bytes(survey.waste), strict=True)
    ]
    kept = [Kept(run, str(path), reason) for run, path, reason in survey.kept]
    return Cleaning(removed, sum(each.freed_bytes for each in items), items, kept)
