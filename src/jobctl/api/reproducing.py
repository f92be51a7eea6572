"""Repeating a run, comparing two, and taking one to another cluster."""

import contextlib
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, overload

from jobctl.api.locating import Reference, locate
from jobctl.api.submitting import Plan, Submitted, equivalent_command, plan_of
from jobctl.errors import refuse
from jobctl.launch import export as exporting
from jobctl.launch import grants, start
from jobctl.launch import rerun as rerunning
from jobctl.launch.export import LeftOut
from jobctl.launch.rerun_original import Difference, Original
from jobctl.reconcile.observe import observe_one
from jobctl.report import differences
from jobctl.report.differences import Diff
from jobctl.runs import export_archive, facts, files
from jobctl.runs.export_archive import Source
from jobctl.state import view
from jobctl.state.view import View

__all__ = ["Diff", "Difference", "Exported", "LeftOut", "Rerun", "RerunPlan", "diff", "export", "rerun"]


@dataclass(frozen=True)
class Rerun(Submitted):
    original: str = field(kw_only=True)  # the id of the run that it repeats
    differences: list[Difference] = field(kw_only=True)


@dataclass(frozen=True)
class RerunPlan(Plan):
    original: str = field(kw_only=True)
    differences: list[Difference] = field(kw_only=True)


@dataclass(frozen=True)
class Exported:
    id: str
    archive: str
    model_card: str
    size_bytes: int
    left_out: list[LeftOut]
    notes: list[str]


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
    with _opened(run, cluster) as source:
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


def diff(a: Reference, b: Reference, *, patch: bool = False, cluster: str | None = None) -> Diff:
    """What differs between two runs or exported archives. `patch` adds the code's changes line by line."""
    with _opened(a, cluster) as first, _opened(b, cluster) as second:
        return differences.between(_view(first), _view(second), with_patch=patch)


def export(
    run: Reference | None = None,
    output: Reference | None = None,
    *,
    with_inputs: bool = False,
    with_model: bool = False,
    force: bool = False,
    cluster: str | None = None,
) -> Exported:
    """Writes an archive that `rerun` takes, and the model card beside it. `output` is a file or a folder."""
    found = locate(run, cluster)
    path = Path(os.path.abspath(output or "."))
    is_folder = path.is_dir() or os.fspath(output or "").endswith("/")
    path = path / f"{found.id}.zip" if is_folder else path
    card = path.with_name(f"{path.name.removesuffix('.zip')}.md")
    if not force and (taken := next(filter(os.path.lexists, (path, card)), None)):
        raise refuse(f"{taken} exists", "choose another name with --output, or add --force to replace it")
    contents = exporting.gather(observe_one(found).require_whole(), with_inputs=with_inputs, with_model=with_model)
    path.parent.mkdir(parents=True, exist_ok=True)
    exporting.write(contents, path)
    files.write_text(card, contents.card)
    return Exported(found.id, str(path), str(card), path.stat().st_size, contents.left_out, contents.notes)


@contextlib.contextmanager
def _opened(reference: Reference | None, cluster: str | None) -> Iterator[Source]:
    if reference is not None and os.path.isfile(reference):
        with export_archive.opened(Path(reference)) as source:
            yield source
    elif os.fspath(reference or "").endswith(".zip"):
        raise refuse(f"{reference} does not exist", "check the path")
    else:
        yield Source(locate(reference, cluster))


def _view(source: Source) -> View:
    """This cluster's SLURM knows nothing of an archive's jobs."""
    if source.archive:
        return view.derive(facts.read(source.run), {}, time.time(), None, None)
    return observe_one(source.run).require_whole()


def _plan(repetition: rerunning.Repetition, original: str) -> RerunPlan:
    prepared = rerunning.settled(repetition.prepared, repetition.staging, "NEW-RUN")
    plan = plan_of(prepared, False, inherits=False)
    return RerunPlan(**vars(plan), original=original, differences=repetition.differences)
