"""What has changed around a run that is resumed: the inputs that it reads in place, and the project."""

import os
from dataclasses import replace

from jobctl.core.errors import refuse
from jobctl.core.state.run_state import RunState
from jobctl.core.store import in_place
from jobctl.core.store.spec import DataFile, DataSource, JobSpec, all_sources
from jobctl.login.config.findings import Findings
from jobctl.login.snapshot import code_changes
from jobctl.login.submit.prepare import PreparedRun
from jobctl.login.submit.shared import take_code


def held_or_accepted(run_state: RunState, prepared: PreparedRun, *, has_checkpoint: bool, force: bool) -> PreparedRun:
    """Refuses inputs that have changed, unless `force` takes them as they are."""
    run = run_state.facts.run
    spec = prepared.spec
    needed = in_place.for_training(spec, has_checkpoint=has_checkpoint or bool(spec.start_from))
    change = in_place.first_change(run, run_state.facts.launch, needed)
    if change and not force:
        raise refuse(change, "put it back, or add --force to go on with what is there now")
    if change:
        prepared.notes.append(f"{change}, and is taken as it is now")
    return replace(prepared, spec=_stamped_anew(spec, {file.path for file in needed}))


def note_edits(prepared: PreparedRun) -> None:
    loaded = prepared.loaded
    code = prepared.spec.code
    if not (prepared.spec.reads_project and os.path.isdir(code.root)):
        return
    aside = replace(loaded, findings=Findings(loaded.findings.root, [], []))  # today's files are not submitted
    now = take_code(aside, prepared.home).archive
    changed = now and code_changes.since(code, prepared.home, now, {str(loaded.file)})
    if changed:
        differs = f"the project differs from the run's snapshot in {code_changes.described(changed)}"
        prepared.notes.append(f"{differs}; the snapshot is used, unless you add --new-code")


def _stamped_anew(spec: JobSpec, paths: set[str]) -> JobSpec:
    gone = {path for path in paths if not os.path.exists(path)}

    def stamps(files: list[DataFile]) -> list[DataFile]:
        present = [file for file in files if file.path not in gone]
        return [_stamp(file) if file.path in paths else file for file in present]

    def sources(listed: list[DataSource]) -> list[DataSource]:
        return [replace(source, files=stamps(source.files)) for source in listed]

    for source in all_sources(spec.train_data, spec.eval_data):
        if source.files and all(file.path in gone for file in source.files):
            raise refuse(f"{source.name} is gone", "put it back")
    return replace(
        spec,
        train_data=sources(spec.train_data),
        eval_data={name: sources(listed) for name, listed in spec.eval_data.items()},
        model_files=stamps(spec.model_files),
        code=replace(spec.code, read_in_place=stamps(spec.code.read_in_place)),
    )


def _stamp(file: DataFile) -> DataFile:
    return replace(DataFile.at(file.path), sha256=file.sha256 and in_place.sha256_of(file.path))
