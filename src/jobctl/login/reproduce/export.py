"""Writing a run into one archive."""

import json
import os
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from jobctl.core.errors import refuse
from jobctl.core.state.run_state import RunState
from jobctl.core.store import checkpoints, export_archive, files, model_folder
from jobctl.core.store.export_archive import Source
from jobctl.core.store.spec import SMALL_DATA_BYTES
from jobctl.login.config import dump
from jobctl.login.report.masking import Mask
from jobctl.login.reproduce import model_card, rerun_data, rerun_weights
from jobctl.login.reproduce.rerun_original import Original
from jobctl.login.snapshot import archives
from jobctl.login.snapshot.code_members import is_program
from jobctl.login.snapshot.readers import Readers

# Logs and samples stay behind: they hold whatever the program printed.
_RECORD = (
    "*.json", "launches/**/*", "amendments/*/*", "attempts/*/*.json", "attempts/*/*.jsonl", "jobs/*.json",
    "evals/*/result.json", "evals/*/wanted.json", "evals/*/setback.json", "requests/*",
    "generations.jsonl",
)  # fmt: skip


@dataclass(frozen=True)
class LeftOut:
    key: str  # in the experiment, or "trained model"
    path: str
    size_bytes: int | None
    reason: str
    option: str | None = None  # that would pack it


@dataclass
class Contents:
    card: str = ""
    written: dict[str, bytes] = field(default_factory=dict)  # by their names in the archive
    copied: dict[str, Path] = field(default_factory=dict)
    packed: dict[str, str] = field(default_factory=dict)  # the folder in the archive, by key in the experiment
    left_out: list[LeftOut] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    sources: list[Path] = field(default_factory=list)  # the files that `written` was made from


def gather(run_state: RunState, *, with_inputs: bool, with_model: bool) -> Contents:
    run = run_state.facts.run
    original = Original.read(Source(run))
    contents = Contents()
    mask = Mask([run_state], kept=_paths_of_inputs(original))
    # The record is masked first, since a file of the code is left out if it holds what was masked there.
    record = {path: _masked_text(path, mask) for path in _record_files(run.dir)}
    launches = [Original.read(original.source, number) for number in range(1, original.facts.launch + 1)]
    new_names = _add_code(contents, original, launches, mask)
    _add_small_data(contents, original, launches, mask)
    for path, text in record.items():
        for old_name, new_name in new_names.items():
            text = text.replace(old_name, new_name)
        contents.written[f"runs/{run.id}/{path.relative_to(run.dir)}"] = os.fsencode(text)
    contents.sources += record
    _add_inputs(contents, original, with_inputs)
    _add_model(contents, run_state, with_model)

    contents.card = model_card.render(run_state).encode(errors="replace").decode()
    manifest = {"format": export_archive.FORMAT_VERSION, "packed": contents.packed, "left_out": contents.left_out}
    contents.written[export_archive.MANIFEST] = json.dumps(manifest, indent=1, default=vars).encode()
    contents.written[export_archive.CARD] = contents.card.encode()
    variables = sorted({*original.spec.secrets, *mask.variables})
    if variables:
        contents.notes.append(
            f"the archive has references in place of these, which a rerun may need exported: {', '.join(variables)}"
        )
    if not run_state.settled:
        contents.notes.append(f"{run.id} has not ended, so its results and GPU-hours are those so far")
    return contents


def write(contents: Contents, path: Path) -> None:
    draft = files.aside(path)
    sources = [*contents.sources, *contents.copied.values()]
    try:
        draft.touch(Readers(path.parent).by_own_mode(str(source) for source in sources))
        with zipfile.ZipFile(draft, "w", strict_timestamps=False) as archive:
            for name, content in contents.written.items():
                archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
                archive.getinfo(name).external_attr = 0o644 << 16
            for name, file in contents.copied.items():  # uncompressed, since weights do not shrink
                archive.write(file, name)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _record_files(folder: Path) -> Iterator[Path]:
    for pattern in _RECORD:
        for path in sorted(folder.glob(pattern)):
            is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
            if path.is_file() and not is_hidden:
                yield path


def _paths_of_inputs(original: Original) -> list[str]:
    """The paths by which a rerun finds its inputs."""
    spec = original.spec
    paths = [spec.code.root, spec.workdir, str(original.run.storage)]
    paths += [spec.model.get("name", ""), spec.model.get("tokenizer_path", ""), spec.start_from or ""]
    paths += [entry.source.name for entry in rerun_data.data_entries(original)]
    paths += [file.path for file in spec.data_files()]
    return [path for path in paths if path]


def _masked_text(path: Path, mask: Mask) -> str:
    if path.name == "experiment.yaml":
        launch = mask.launch(files.read_json(path.with_name("launch.json")))
        return dump.to_yaml(launch["experiment"])
    if path.name == "profile.yaml":
        return dump.to_yaml(mask.value(yaml.safe_load(path.read_bytes())))
    if path.suffix == ".jsonl":
        return mask.secrets.redact(os.fsdecode(path.read_bytes()))
    if path.suffix != ".json":
        return mask.text(os.fsdecode(path.read_bytes()))

    stored = files.read_json(path)
    if path.name in ("attempt.json", "outcome.json") and stored and stored["diagnosis"]:
        stored["diagnosis"]["evidence"] = []  # which quotes the logs
    if path.name == "launch.json":
        masked = mask.launch(stored)
    elif path.name == "spec.json":
        masked = mask.spec(stored)
    else:
        masked = mask.value(stored)
    return json.dumps(masked, indent=1)


def _add_code(contents: Contents, original: Original, launches: list[Original], mask: Mask) -> dict[str, str]:
    """Adds the code of every launch, less files that hold a secret. Returns each snapshot's name in the archive."""
    run = original.run
    needs_code = original.spec.program or original.spec.runs_own_code
    new_names = {}
    for name in {launch.spec.code.snapshot for launch in launches}:
        snapshot = original.snapshot(name)
        if snapshot is None:
            if needs_code and name == original.spec.code.snapshot:
                raise refuse(
                    f"the snapshot of the code, {run.snapshot(str(name))}, is gone", "restore it from a backup"
                )
            continue
        kept = [file for file in snapshot.members if not mask.finds_in(file.content, is_program=is_program(file.name))]
        clean = archives.named_by_content("code", kept)
        with tempfile.TemporaryDirectory() as folder:
            clean.store(Path(folder))
            contents.written[f"snapshots/{clean.name}"] = Path(folder, "snapshots", clean.name).read_bytes()
        contents.sources.append(run.snapshot(snapshot.name))
        new_names[snapshot.name] = clean.name
        dropped = sorted(file.name for file in set(snapshot.members) - set(kept))
        if dropped:
            contents.notes.append(f"left out of the archive, for holding a secret: {', '.join(dropped)}")
    return new_names


def _add_small_data(contents: Contents, original: Original, launches: list[Original], mask: Mask) -> None:
    """Adds the snapshots of the data of every launch."""
    entries_by_snapshot = {}
    for launch in launches:
        for entry in rerun_data.data_entries(launch):
            if entry.source.files:
                entries_by_snapshot[entry.snapshot_name] = entry
    for name, entry in entries_by_snapshot.items():
        snapshot = original.snapshot(name)
        if snapshot is None:
            continue
        if any(mask.secrets.is_in(file.content, beyond_doubt=False) for file in snapshot.members):
            contents.left_out.append(LeftOut(entry.key, entry.source.name, entry.source.size_bytes, "holds a secret"))
        else:
            contents.copied[f"snapshots/{snapshot.name}"] = original.run.snapshot(snapshot.name)


def _add_inputs(contents: Contents, original: Original, with_inputs: bool) -> None:
    """Adds the local models, and the data that has no snapshot."""

    def add(key: str, path: str, files_by_name: dict[str, Path]) -> None:
        size_bytes = sum(file.stat().st_size for file in files_by_name.values())
        if size_bytes >= SMALL_DATA_BYTES and not with_inputs:
            contents.left_out.append(LeftOut(key, path, size_bytes, "is large", "--with-inputs"))
            return
        folder = f"inputs/{len(contents.packed) + 1}"
        contents.packed[key] = folder
        contents.copied |= {f"{folder}/{name}": file for name, file in files_by_name.items()}

    for model in rerun_weights.model_inputs(original):
        if model.exact is None:
            contents.left_out.append(LeftOut(model.key, str(model.path), None, str(model.flaw)))
        else:
            add(model.key, str(model.path), model.files())
    for entry in rerun_data.data_entries(original):
        source = entry.source
        if not source.files or original.has_snapshot(entry.snapshot_name):
            continue
        flaw = rerun_data.first_flaw(original, source)
        if flaw is None:
            add(entry.key, source.name, {name: Path(file.path) for name, file in entry.files().items()})
        elif flaw.path == source.name:
            contents.left_out.append(LeftOut(entry.key, source.name, None, flaw.problem))
        else:
            contents.left_out.append(LeftOut(entry.key, source.name, None, str(flaw)))


def _add_model(contents: Contents, run_state: RunState, with_model: bool) -> None:
    if run_state.model_dir is None:
        if with_model:
            cause = f"{run_state.facts.run.id} has no final model; it is {run_state.training.state}"
            raise refuse(cause, "leave out --with-model")
        return
    folder = checkpoints.openable(run_state.model_dir)
    paths = {str(path.relative_to(folder)): path for path in sorted(folder.rglob("*")) if path.is_file()}
    paths.pop(model_folder.SOURCE, None)
    if folder != run_state.facts.run.model_dir:  # the best checkpoint
        paths = {name: path for name, path in paths.items() if not name.startswith(checkpoints.NOT_THE_MODEL)}
    if with_model:
        contents.copied |= {f"model/{name}": path for name, path in paths.items()}
    else:
        size_bytes = sum(path.stat().st_size for path in paths.values())
        reason = "is not needed for a rerun"
        contents.left_out.append(LeftOut("trained model", str(folder), size_bytes, reason, "--with-model"))
