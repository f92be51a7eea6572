"""A new run from another's record and snapshots, with nothing taken from the checkout."""

import contextlib
import dataclasses
import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jobctl.core.errors import InputError, refuse
from jobctl.core.store import files, homes, in_place
from jobctl.core.store.files import Json
from jobctl.core.store.run import Run
from jobctl.core.store.spec import DataFile, all_sources
from jobctl.login.config.load import LoadedExperiment
from jobctl.login.config.profile_schema import Profile
from jobctl.login.reproduce import rerun_data, rerun_differences, rerun_site, rerun_weights
from jobctl.login.reproduce.rerun_checkout import Checkout
from jobctl.login.reproduce.rerun_original import INPUTS, Difference, Draft, Original
from jobctl.login.snapshot import code
from jobctl.login.submit import inherit, pins, record, reload, resume_rules
from jobctl.login.submit.inherit import Parent
from jobctl.login.submit.prepare import PreparedRun, prepare

STAGING = "rerun"  # hidden beside the runs, until the new one has an id


@dataclass(frozen=True)
class Repetition:
    prepared: PreparedRun
    parent: Parent | None
    origin: Json
    differences: list[Difference]
    staging: Path


@contextlib.contextmanager
def prepared_rerun(
    original: Original, overrides: Sequence[str], *, cluster: str | None, check: bool, force: bool
) -> Iterator[Repetition]:
    """What it has unpacked is removed when the block ends, unless `create` has given it to a run."""
    if original.spec.mode:
        raise refuse(
            f"{original.run.id} is a {original.spec.mode} run", f"repeat it with `jobctl {original.spec.mode}`"
        )
    keys = reload.keys_of(overrides)
    if "cluster" in keys:
        raise refuse("cluster cannot be overridden on a rerun", "use --cluster")
    if fixed := sorted({key.partition(".")[0] for key in keys} & {"script", "module", "code"}):
        raise refuse(f"{fixed[0]} cannot change, since a rerun keeps the run's code", "submit the experiment anew")
    cluster, profile = rerun_site.choose(original, cluster)
    staging = files.aside(Path(profile.scratch or homes.home_for(profile.home) / "runs") / STAGING)
    try:
        if original.is_private:
            staging.mkdir(mode=0o700, parents=True)
        yield _work_out(Draft(original, keys, staging, force), overrides, cluster, profile, check)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def create(repetition: Repetition, argv: Sequence[str]) -> tuple[Run, PreparedRun]:
    prepared, parent, staging = repetition.prepared, repetition.parent, repetition.staging
    run = record.new_run(prepared, repetition.origin | (parent.origin if parent else {}))
    try:
        if parent:
            prepared = dataclasses.replace(prepared, spec=inherit.adopt(parent, run, prepared.spec))
            if parent.folder.is_relative_to(staging):
                shutil.rmtree(parent.folder)
        if staging.exists():
            staging.rename(run.storage / INPUTS)
        prepared = settled(prepared, staging, run.id)
        record.write_launch(run, 1, prepared, argv)
        record.publish(run, prepared)
    except BaseException:
        record.remove(run)
        raise
    return run, prepared


def settled(prepared: PreparedRun, staging: Path, run_id: str) -> PreparedRun:
    """With every path into the staging folder leading into the run's storage."""

    def moved(value: Any) -> Any:
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return dataclasses.replace(value, **moved(vars(value)))
        if isinstance(value, dict):
            return {key: moved(each) for key, each in value.items()}
        if isinstance(value, list):
            return [moved(each) for each in value]
        is_staged = isinstance(value, str) and staging.name in value
        return value.replace(staging.name, f"{run_id}/{INPUTS}") if is_staged else value

    loaded = prepared.loaded
    loaded.profile, loaded.file = moved(loaded.profile), Path(moved(str(loaded.file)))
    parts = ("spec", "experiment", "train_script", "eval_script")
    return dataclasses.replace(prepared, **{name: moved(getattr(prepared, name)) for name in parts})


def _work_out(draft: Draft, overrides: Sequence[str], cluster: str | None, profile: Profile, check: bool) -> Repetition:
    original, earlier = draft.original, draft.original.spec
    rerun_site.adapt(draft, cluster, profile)
    checkout = Checkout(draft)
    workdir = checkout.restore()
    parent, copies = rerun_weights.restore(draft), rerun_data.restore(draft)
    if draft.problems:
        raise InputError(*draft.problems)
    if draft.replaces("model.name") and earlier.model.get("revision"):
        draft.set("model.revision", None)
    elif not draft.replaces("model.name") and (commit := rerun_differences.recorded_commit(original)):
        draft.set("model.revision", commit)
    if earlier.publishing:  # or it would replace the original's model on the hub
        draft.set("training.push_to_hub", "false")
    if original.is_archive and "notify" in original.experiment:  # or it would write to the original's owner
        draft.set("notify", None)
    if earlier.generating:  # or its answers
        draft.set("output", None)

    loaded = _load(draft, overrides, cluster)
    loaded.profile.home, loaded.profile.scratch = profile.home, profile.scratch
    loaded.profile.template = loaded.profile.template and checkout.recorded(loaded.profile.template)
    if earlier.runs_own_code or earlier.services:  # whose commands run in the experiment's folder
        loaded.file = Path(checkout.recorded(str(loaded.file)))
    _check_python(loaded, is_recorded=cluster is None)
    for each in reload.new_own_code(loaded, original.facts):
        loaded.findings.add(each.path, f"{each.name} is not in the run's own snapshot", "submit the experiment anew")
    if not loaded.findings.problems:
        rerun_data.compare_replaced(draft, loaded.inputs)
        pins.pin_sources(loaded, lambda source: rerun_data.as_it_was_read(original, source))
    prepared = prepare(
        loaded,
        check=check,
        force=draft.force,
        snapshot=_code(draft, checkout),
        workdir=workdir,
        commits=reload.commits_of(original.facts),
    )
    _stamp_large_data(prepared)
    prepared.archives.extend([*copies, *filter(None, [checkout.snapshot])])

    differences = [*draft.differences, *rerun_differences.of(draft, prepared)]
    origin = {"run": original.run.id, "launch": original.facts.launch, "user": original.run.identity.user}
    if original.source.archive:
        origin["archive"] = os.path.abspath(str(original.source.archive.filename))
    origin["differences"] = [vars(each) for each in differences if not each.held]
    return Repetition(prepared, parent or inherit.find(prepared), {"rerun": origin}, differences, draft.staging)


def _load(draft: Draft, overrides: Sequence[str], cluster: str | None) -> LoadedExperiment:
    original = draft.original
    implied = resume_rules.implied_overrides(
        draft.keys, has_trainer=not (original.spec.program or original.spec.generating)
    )
    profile = cluster
    if original.is_archive and not cluster:  # SLURM's defaults, as for `submit`
        profile = str(original.run.dir / "no-profile.yaml")
        files.write_text(Path(profile), "{}")
    loaded, _ = reload.load_again(original.facts, [*implied, *draft.overrides, *overrides], profile)
    if profile != cluster:
        loaded.experiment.cluster = None
    return loaded


def _check_python(loaded: LoadedExperiment, *, is_recorded: bool) -> None:
    """It often lay in the checkout, and the job would fail only after its wait in the queue."""
    python = loaded.profile.python
    if is_recorded and python and os.path.isabs(python) and not (loaded.profile.container or os.path.exists(python)):
        remedy = "make it again, or add --cluster with a profile that names another"
        loaded.profile_findings.add(("python",), f"the run's Python, {python}, is gone", remedy)


def _code(draft: Draft, checkout: Checkout) -> code.Snapshot:
    """Without its archive, so that the checks do not take today's files for the job's."""
    original = draft.original
    same = reload.same_code(original.facts)
    for file in same.code.read_in_place:
        if change := in_place.first_change(original.run, original.facts.launch, [file]):
            draft.differs("code", file.path, f"is read where it lies, and {change.removeprefix(file.path + ' ')}")
    stamps = [code.stamp_of(file.path) for file in same.code.read_in_place if os.access(file.path, os.R_OK)]
    kept = dataclasses.replace(
        same.code, snapshot=same.code.snapshot if checkout.snapshot else None, read_in_place=stamps
    )
    return dataclasses.replace(same, code=kept)


def _stamp_large_data(prepared: PreparedRun) -> None:
    """Large data has been compared with the record by now, and may have a new date."""
    for source in all_sources(prepared.spec.train_data, prepared.spec.eval_data):
        source.files[:] = [file if file.snapshot else DataFile.at(file.path) for file in source.files]
