"""Repeating a run from its record."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, overload

from jobctl.api.archives import run_or_archive
from jobctl.api.locating import Reference
from jobctl.api.recorded_command import equivalent_command
from jobctl.api.submit import Plan, Submitted, plan_of, with_backend
from jobctl.core.errors import refuse
from jobctl.login.reproduce import rerun as rerunning
from jobctl.login.reproduce.rerun_original import Difference, Original
from jobctl.login.submit import costs, grants, start


@dataclass(frozen=True)
class Rerun(Submitted):
    original: str = field(kw_only=True)  # the id of the run that it repeats
    differences: list[Difference] = field(kw_only=True)


@dataclass(frozen=True)
class RerunPlan(Plan):
    original: str = field(kw_only=True)
    differences: list[Difference] = field(kw_only=True)


@overload
def rerun(
    run: Reference | None = ...,
    overrides: Sequence[str] = ...,
    *,
    dry_run: Literal[False] = ...,
    cluster: str | None = ...,
    local: bool = ...,
    launch: int | None = ...,
    force: bool = ...,
    check: bool = ...,
    command: Sequence[str] | None = ...,
) -> list[Rerun]: ...


@overload
def rerun(
    run: Reference | None = ...,
    overrides: Sequence[str] = ...,
    *,
    dry_run: Literal[True],
    cluster: str | None = ...,
    local: bool = ...,
    launch: int | None = ...,
    force: bool = ...,
    check: bool = ...,
) -> list[RerunPlan]: ...


def rerun(
    run: Reference | None = None,
    overrides: Sequence[str] = (),
    *,
    dry_run: bool = False,
    cluster: str | None = None,
    local: bool = False,
    launch: int | None = None,
    force: bool = False,
    check: bool = True,
    command: Sequence[str] | None = None,
) -> list[Rerun] | list[RerunPlan]:
    """Repeats a run or an exported archive from its record.

    `force` accepts a local model or large data that has changed, and an estimate above the budget.
    """
    try:
        os.getcwd()
    except FileNotFoundError:  # it was in the checkout
        raise refuse("the current directory has been deleted", "cd to another, and repeat the command") from None
    with run_or_archive(run, cluster) as source:
        original = Original.read(source, launch)
        changes = with_backend(overrides, local)
        with rerunning.prepared_rerun(original, changes, cluster=cluster, check=check, force=force) as repetition:
            (grant_left,) = grants.check([repetition.prepared], force=force or dry_run)
            if dry_run:
                return [_plan(repetition, source.run.id, grant_left)]
            subject = run if run and source.archive else source.run.id
            flags = {"cluster": cluster, "local": local, "launch": launch, "force": force, "no_check": not check}
            argv = command or equivalent_command("rerun", subject, overrides, **flags)
            new_run, prepared = rerunning.create(repetition, argv)
    job_id = start.submit_first(new_run, prepared).job_id
    submitted = Submitted(new_run.id, new_run.identity.name, str(new_run.dir), job_id, prepared.notes)
    return [Rerun(**vars(submitted), original=source.run.id, differences=repetition.differences)]


def _plan(repetition: rerunning.PreparedRerun, original: str, grant_left_gpu_hours: float | None) -> RerunPlan:
    prepared = rerunning.with_final_paths(repetition.prepared, repetition.staging, "NEW-RUN")
    (cost,) = costs.costs_of([prepared], [grant_left_gpu_hours])
    plan = plan_of(prepared, cost, False, inherits=False)
    return RerunPlan(**vars(plan), original=original, differences=repetition.differences)
