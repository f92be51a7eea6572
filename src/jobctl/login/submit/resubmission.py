"""A sweep that is submitted again: which of its runs are missing or have failed."""

import os
from typing import NamedTuple

from jobctl.core.backends.submitting import Refused
from jobctl.core.errors import refuse
from jobctl.core.reconcile import arrays
from jobctl.core.reconcile.observe import observe
from jobctl.core.state.run_state import RunState
from jobctl.core.store import groups, placeholders
from jobctl.core.store.groups import GroupDir
from jobctl.core.store.run import Run, current_user
from jobctl.core.store.spec import JobSpec
from jobctl.login.snapshot import code_changes
from jobctl.login.submit.prepare import PreparedRun

_TO_BE_REPEATED = ("failed", "cancelled", "unknown")


class _Versions(NamedTuple):
    """One run as it was submitted, and as it would be now. Its key holds neither its code nor its model."""

    then: JobSpec
    now: PreparedRun


def earlier_sweep(first: PreparedRun, name: str, keys: set[str]) -> GroupDir | None:
    """The user's newest sweep of this name and file that has one of these runs."""
    wanted = (name, groups.SWEEP, current_user(), str(first.loaded.file))
    for group in groups.newest_first([first.home]):
        identity = group.identity
        if (identity.name, identity.kind, identity.user, identity.file) != wanted:
            continue
        if any(member.key in keys for member in group.roster().members):
            return group
    return None


def keys_it_has(group: GroupDir, runs: dict[str, PreparedRun], notes: list[str], *, may_mix: bool) -> set[str]:
    """The keys of the runs that need not be started again."""
    arrays.recover(group)
    existing = _existing_runs(group, set(runs))
    kept = {}
    for key, run_state in zip(existing, observe(list(existing.values())), strict=True):
        if run_state.outage:
            raise Refused(f"cannot tell which runs of {group.id} have failed: {run_state.outage}")
        if not _is_to_be_repeated(run_state):
            kept[key] = run_state.facts
    versions = [_Versions(facts.spec, runs[key]) for key, facts in kept.items() if not facts.damage]
    change = _change_in_code(versions) or _change_in_inputs(versions)
    if change:
        cause = f"{change} since sweep {group.id} was submitted"
        if not may_mix:
            remedy = "add --anew to start all its runs again, or --force to keep those that it has and add the rest"
            raise refuse(cause, remedy)
        notes.append(f"{cause}; without --anew, its runs are of two versions")
    if kept:
        notes.append(f"sweep {group.id} already has {len(kept)} of these runs; --anew starts them all again")
    return set(kept)


def _existing_runs(group: GroupDir, keys: set[str]) -> dict[str, Run]:
    runs = {}
    for member in group.roster().members:
        run = group.run(member.run) if member.key in keys else None
        if run:
            runs[member.key] = run
    return runs


def _is_to_be_repeated(run_state: RunState) -> bool:
    if run_state.has_ended or not run_state.training.awaits_first_job:
        return run_state.training.state in _TO_BE_REPEATED
    # A secret that only this run has went with its submission, so nothing else can queue it.
    has_own_secret = any(map(placeholders.is_one_runs_secret, run_state.facts.spec.secrets))
    return has_own_secret and not run_state.facts.training_jobs


def _change_in_code(versions: list[_Versions]) -> str | None:
    distinct = {
        (then.code.snapshot, now.spec.code.snapshot): (then, now) for then, now in versions if then.reads_project
    }
    for then, now in distinct.values():
        if now.snapshot.archive is None:
            continue
        passed_over = {str(now.loaded.file), *now.loaded.files}
        names = code_changes.since(then.code, now.home, now.snapshot.archive, passed_over)
        if names:
            return f"the code has changed ({code_changes.described(names)})"
    return None


def _change_in_inputs(versions: list[_Versions]) -> str | None:
    for then, now in versions:
        for key, commit in now.spec.commits.items():
            if then.commits.get(key, commit) != commit:
                return f"{key.partition(':')[2].removesuffix('@')} has changed on the hub"
        if then.model_files and now.spec.model_files and then.model_files != now.spec.model_files:
            return f"the model in {os.path.dirname(now.spec.model_files[0].path)} has changed"
    return None
