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
from jobctl.login.config import compose
from jobctl.login.config.compose import Override
from jobctl.login.config.load import LoadedExperiment
from jobctl.login.config.profile_schema import Profile
from jobctl.login.reproduce import rerun_data, rerun_differences, rerun_site, rerun_weights
from jobctl.login.reproduce.rerun_checkout import Checkout
from jobctl.login.reproduce.rerun_original import INPUTS, Difference, Draft, Original
from jobctl.login.snapshot import code
from jobctl.login.submit import inherit, pins, record, reload, resume_rules
from jobctl.login.submit.inherit import Parent
from jobctl.login.submit.prepare import Earlier, PreparedRun, prepare

STAGING = "rerun"  # hidden beside the runs, until the new one has an id


@dataclass(frozen=True)
class PreparedRerun:
    prepared: PreparedRun
    parent: Parent | None
    origin: Json
    differences: list[Difference]
    staging: Path


@contextlib.contextmanager
def prepared_rerun(
    original: Original, overrides: Sequence[Override], *, cluster: str | None, check: bool, force: bool
) -> Iterator[PreparedRerun]:
    """A rerun that is ready to create. What was unpacked for it goes when the block ends, unless a run has it."""
    if original.spec.mode:
        raise refuse(
            f"{original.run.id} is a {original.spec.mode} run", f"repeat it with `jobctl {original.spec.mode}`"
        )
    keys = compose.keys_of(overrides)
    if "cluster" in keys:
        raise refuse("cluster cannot be overridden on a rerun", "use --cluster")
    sections = {key.partition(".")[0] for key in keys}
    for section in ("code", "module", "script"):
        if section in sections:
            raise refuse(f"{section} cannot change, since a rerun keeps the run's code", "submit the experiment anew")
    cluster, profile = rerun_site.choose(original, cluster)
    staging = files.aside(Path(profile.scratch or homes.home_for(profile.home) / "runs") / STAGING)
    try:
        if original.is_private:
            staging.mkdir(mode=0o700, parents=True)
        yield _prepare(Draft(original, keys, staging, force), overrides, cluster, profile, check)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def create(repetition: PreparedRerun, argv: Sequence[str]) -> tuple[Run, PreparedRun]:
    prepared = repetition.prepared
    parent = repetition.parent
    staging = repetition.staging
    origin = repetition.origin
    if parent:
        origin = origin | parent.origin
    run = record.new_run(prepared, origin)
    try:
        if parent:
            prepared = dataclasses.replace(prepared, spec=inherit.adopt(parent, run, prepared.spec))
            if parent.folder.is_relative_to(staging):
                shutil.rmtree(parent.folder)
        if staging.exists():
            staging.rename(run.storage / INPUTS)
        prepared = with_final_paths(prepared, staging, run.id)
        record.write_launch(run, 1, prepared, argv)
        record.publish(run, prepared)
    except BaseException:
        record.remove(run)
        raise
    return run, prepared


def with_final_paths(prepared: PreparedRun, staging: Path, run_id: str) -> PreparedRun:
    """The prepared run with every path into the staging folder leading into the run's storage."""

    def moved(value: Any) -> Any:
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return dataclasses.replace(value, **moved(vars(value)))
        if isinstance(value, dict):
            return {key: moved(item) for key, item in value.items()}
        if isinstance(value, list):
            return [moved(item) for item in value]
        if isinstance(value, str):
            return value.replace(staging.name, f"{run_id}/{INPUTS}")
        return value

    loaded = prepared.loaded
    loaded = loaded.with_profile(template=moved(loaded.profile.template))
    return dataclasses.replace(
        prepared,
        loaded=dataclasses.replace(loaded, file=Path(moved(str(loaded.file)))),
        spec=moved(prepared.spec),
        experiment=moved(prepared.experiment),
        train_script=moved(prepared.train_script),
        eval_script=moved(prepared.eval_script),
        prepare_script=moved(prepared.prepare_script),
    )


def _prepare(
    draft: Draft, overrides: Sequence[Override], cluster: str | None, profile: Profile, check: bool
) -> PreparedRerun:
    original = draft.original
    rerun_site.forget_old_site(draft, cluster, profile)
    checkout = Checkout(draft)
    workdir = checkout.restore()
    parent = rerun_weights.restore(draft)
    data_snapshots = rerun_data.restore(draft)
    if draft.problems:
        raise InputError(*draft.problems)
    _pin_model(draft)
    _spare_originals_outputs(draft)

    loaded = _load(draft, overrides, cluster).with_profile(home=profile.home, scratch=profile.scratch)
    if loaded.profile.template:
        loaded = loaded.with_profile(template=checkout.path_as_recorded(loaded.profile.template))
    if original.spec.runs_own_code or original.spec.services:  # whose commands run in the experiment's folder
        loaded = dataclasses.replace(loaded, file=Path(checkout.path_as_recorded(str(loaded.file))))
    if cluster is None:
        _check_recorded_python(loaded)
    for named in reload.new_own_code(loaded, original.facts):
        loaded.findings.add(named.path, f"{named.name} is not in the run's own snapshot", "submit the experiment anew")
    if not loaded.findings.problems:
        rerun_data.compare_replaced(draft, loaded.inputs)
        loaded = pins.with_pinned_sources(loaded, lambda source: rerun_data.as_it_was_read(original, source))
    earlier = Earlier(snapshot=_code(draft, checkout), workdir=workdir, commits=reload.commits_of(original.facts))
    prepared = prepare(loaded, check=check, force=draft.force, earlier=earlier)
    _stamp_large_data(prepared)
    prepared.archives.extend(data_snapshots)
    if checkout.snapshot:
        prepared.archives.append(checkout.snapshot)

    differences = [*draft.differences, *rerun_differences.find(draft, prepared)]
    origin = {"rerun": _origin(original, differences)}
    return PreparedRerun(prepared, parent or inherit.find(prepared), origin, differences, draft.staging)


def _pin_model(draft: Draft) -> None:
    """Keeps the commit that the original trained, unless the user names another model."""
    if draft.replaces("model.name"):
        if draft.original.spec.model.get("revision"):
            draft.set("model.revision", None)
    elif draft.original.model_commit:
        draft.set("model.revision", draft.original.model_commit)


def _spare_originals_outputs(draft: Draft) -> None:
    original = draft.original
    if original.spec.publishing:  # or it would replace the original's model on the hub
        draft.set("training.push_to_hub", False)
    if original.is_archive and "notify" in original.experiment:  # or it would write to the original's owner
        draft.set("notify", None)
    if original.spec.generating:  # or it would replace the original's answers
        draft.set("output", None)


def _load(draft: Draft, overrides: Sequence[Override], cluster: str | None) -> LoadedExperiment:
    original = draft.original
    all_overrides = [*resume_rules.implied_overrides(draft.keys, original.spec), *draft.settings, *overrides]
    if cluster or not original.is_archive:
        return reload.load_again(original.facts, all_overrides, cluster)
    empty_profile = original.run.dir / "no-profile.yaml"  # SLURM's defaults, as for `submit`
    files.write_text(empty_profile, "{}")
    return reload.load_again(original.facts, all_overrides, str(empty_profile)).with_experiment(cluster=None)


def _check_recorded_python(loaded: LoadedExperiment) -> None:
    """Refuses a Python that is gone. It often lay in the checkout, and the job would fail only after its wait."""
    python = loaded.profile.python
    if not python or not os.path.isabs(python) or loaded.profile.container:
        return
    if not os.path.exists(python):
        remedy = "make it again, or add --cluster with a profile that names another"
        loaded.profile_findings.add(("python",), f"the run's Python, {python}, is gone", remedy)


def _code(draft: Draft, checkout: Checkout) -> code.Snapshot:
    """The original's code without its archive, so that the checks do not take today's files for the job's."""
    original = draft.original
    recorded = reload.same_code(original.facts)
    for file in recorded.code.read_in_place:
        if in_place.first_change(original.run, original.facts.launch, [file]):
            change = "has changed since it was submitted" if os.path.exists(file.path) else "is gone"
            draft.note_difference("code", file.path, f"is read where it lies, and {change}")
    stamps = [code.stamp_of(file.path) for file in recorded.code.read_in_place if os.access(file.path, os.R_OK)]
    kept = dataclasses.replace(recorded.code, read_in_place=stamps)
    if checkout.snapshot is None:
        kept = dataclasses.replace(kept, snapshot=None)
    return dataclasses.replace(recorded, code=kept)


def _stamp_large_data(prepared: PreparedRun) -> None:
    """Takes the dates of large data anew. It has been compared with the record by now, and may have a new date."""
    for source in all_sources(prepared.spec.train_data, prepared.spec.eval_data):
        for index, file in enumerate(source.files):
            if not file.snapshot:
                source.files[index] = DataFile.at(file.path)


def _origin(original: Original, differences: list[Difference]) -> Json:
    origin = {"run": original.run.id, "launch": original.facts.launch, "user": original.run.identity.user}
    if original.source.archive:
        origin["archive"] = os.path.abspath(str(original.source.archive.filename))
    origin["differences"] = [vars(difference) for difference in differences if not difference.held]
    return origin
