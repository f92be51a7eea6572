"""Whether runs may be deleted, and deleting them."""

import os
import shutil
import stat
from pathlib import Path

from jobctl.core.debug_log import passing_over
from jobctl.core.errors import InputError, Problem, SchedulerError
from jobctl.core.reconcile import leftover_copies
from jobctl.core.state.run_state import RunState
from jobctl.core.store import files, groups, homes, turns
from jobctl.core.store.run import Run
from jobctl.login.accounting import deleted, ledger
from jobctl.login.cleanup import clean_uses
from jobctl.login.cleanup.clean_uses import Uses

_BY_HAND = "remove it by hand if you are sure; its hours then leave the bill"


def folders_of(run: Run) -> list[Path]:
    """Those that exist. The record comes last, so that a deletion that was killed can be repeated."""
    return [folder for folder in dict.fromkeys([run.storage, run.dir]) if os.path.lexists(folder)]


def require_deletable(run_states: list[RunState], searched: list[Path]) -> list[str]:
    """Raises unless all of them may go together. Returns what the user should know first."""
    runs = [run_state.facts.run for run_state in run_states]
    all_homes = list({home.resolve(): home for home in [*(run.home for run in runs), *searched]}.values())
    uses = clean_uses.read(all_homes, without={run.dir.resolve() for run in runs})
    problems = []
    for run_state in run_states:
        run = run_state.facts.run
        problem = (
            problem_with_state(run_state) or _problem_with_folders(run, all_homes) or _problem_with_uses(run, uses)
        )
        if problem:
            problems.append(problem)
    if problems:
        raise InputError(*problems)
    notes = [
        f"{folder} cannot be read, so it is not known whether it needs them" for folder in uses.unreadable.values()
    ]
    for run in runs:
        if not os.path.lexists(run.storage):
            notes.append(f"{run.storage} is not on this machine; if it is elsewhere, remove it there")
        if os.path.isdir(run.undelivered_dir):
            notes.append(f"{run.undelivered_dir} has files that the run wrote and your project does not have")
    return notes


def problem_with_state(run_state: RunState) -> Problem | None:
    run = run_state.facts.run
    if run_state.staleness:
        raise SchedulerError(f"{run_state.staleness}\n  cannot tell whether {run.id} still runs; try again later")
    if run_state.facts.damage or run.is_guessed:
        return Problem("", f"the record in {run.dir} is damaged, so it is not known what it has cost", _BY_HAND)
    if not run_state.has_ended:
        return Problem("", f"{run.id} is still {run_state.training.state}", f"end it with `jobctl cancel {run.id}`")
    if not run_state.settled:
        remedy = f"`jobctl wait {run.id}` waits for it, and `jobctl cancel {run.id}` ends it"
        return Problem("", f"a job or an evaluation of {run.id} has not ended", remedy)
    if leftover_copies.find(run_state):
        remedy = f"`jobctl wait {run.id}` copies them there"
        return Problem("", f"{run.id} may have written files that are not in your project yet", remedy)
    return None


def _problem_with_folders(run: Run, all_homes: list[Path]) -> Problem | None:
    """Only folders that jobctl made for this very run are removed."""
    if run.dir != homes.run_dir(run.home, run.id):
        return Problem("", f"{run.dir} is not where jobctl keeps the run {run.id}, so it may be a copy", _BY_HAND)
    if run.storage.name != run.id:
        return Problem("", f"{run.storage} is not a folder that jobctl made for {run.id}", _BY_HAND)
    for folder in folders_of(run):
        if folder.is_symlink():
            return Problem("", f"{folder} is a link to {os.readlink(folder)}", _BY_HAND)
    for home in all_homes:
        twin = homes.run_dir(home, run.id)
        if run.identity.scratch and twin.is_dir() and not twin.samefile(run.dir):
            return Problem("", f"{twin} is a copy of {run.dir}, and they share {run.storage}", "remove one by hand")
    return None


def _problem_with_uses(run: Run, uses: Uses) -> Problem | None:
    later_id = uses.later_stage_of.get(run.id)
    if later_id:
        remedy = f"delete that first, or the whole pipeline with `jobctl delete {run.group_id}`"
        return Problem("", f"the later stage {later_id} needs {run.id}", remedy)
    for folder in (run.storage, run.dir):
        other_ids = uses.runs_naming_within.get(folder.resolve())
        if other_ids:
            remedy = f"delete that first; `jobctl clean {run.id}` frees what no run needs"
            return Problem("", f"the run {min(other_ids)} needs a file of {run.id}", remedy)
    return None


def remove(run_state: RunState) -> list[Path]:
    """Call it in the run's turn. Returns what could not be removed."""
    run = run_state.facts.run
    deleted.write(run, ledger.entry_of(run_state))
    remains = []
    for folder in folders_of(run):
        doomed = files.aside(folder)
        folder.rename(doomed)
        _remove_tree(doomed)
        if os.path.lexists(doomed):
            remains.append(doomed)
    return remains


def remove_if_empty(group: groups.GroupDir) -> None:
    """Else its name would go on standing for a sweep or pipeline without runs."""
    with turns.at_group(group.home, group.identity.file):
        if not any(os.path.lexists(homes.run_dir(group.home, run_id)) for run_id in group.all_run_ids()):
            doomed = files.aside(group.dir)
            with passing_over(FileNotFoundError):
                group.dir.rename(doomed)
                _remove_tree(doomed)


def _remove_tree(top: Path) -> None:
    """Links are removed, and never followed."""
    shutil.rmtree(top, ignore_errors=True)
    for parent, names, _ in os.walk(top):  # what is left may lie in folders that a program made read-only
        for folder in (Path(parent, name) for name in names):
            if not folder.is_symlink():
                with passing_over(OSError):
                    folder.chmod(stat.S_IRWXU)
    shutil.rmtree(top, ignore_errors=True)
