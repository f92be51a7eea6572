"""Repeating a run from its record."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, overload

from jobctl.api.locating import Reference, locate
from jobctl.api.submit import Plan, Submitted, equivalent_command, plan_of
from jobctl.core.errors import refuse
from jobctl.core.store import export_archive
from jobctl.core.store.export_archive import Source
from jobctl.login.reproduce import rerun as rerunning
from jobctl.login.reproduce.rerun_original import Difference, Original
from jobctl.login.submit import grants, start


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
    with opened(run, cluster) as source:
        original, given = Original.of(source, launch), [*overrides, *(["backend=local"] if local else [])]
        with rerunning.prepared_rerun(original, given, cluster=cluster, check=check, force=force) as repetition:
            grants.check([repetition.prepared], force=force or dry_run)
            if dry_run:
                return [_plan(repetition, source.run.id)]
            subject = run if run is not None and source.archive else source.run.id
            argv = command or equivalent_command(
                "rerun",
                subject,
                overrides,
                cluster=cluster,
                local=local,
                launch=launch,
                force=force,
                no_check=not check,
            )
            created, prepared = rerunning.create(repetition, argv)
    submission = start.submit_first(created, prepared)
    return [
        Rerun(
            created.id,
            created.identity.name,
            str(created.dir),
            submission.job_id,
            prepared.notes,
            original=source.run.id,
            differences=repetition.differences,
        )
    ]


@contextlib.contextmanager
def opened(reference: Reference | None, cluster: str | None) -> Iterator[Source]:
    if reference is not None and os.path.isfile(reference):
        with export_archive.opened(Path(reference)) as source:
            yield source
    elif os.fspath(reference or "").endswith(".zip"):
        raise refuse(f"{reference} does not exist", "check the path")
    else:
        yield Source(locate(reference, cluster))


def _plan(repetition: rerunning.Repetition, original: str) -> RerunPlan:
    prepared = rerunning.settled(repetition.prepared, repetition.staging, "NEW-RUN")
    plan = plan_of(prepared, False, inherits=False)
    return RerunPlan(**vars(plan), original=original, differences=repetition.differences)
