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
    packed: dict[str, str] = field(default_factory=dict)
    left_out: list[LeftOut] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    sources: list[Path] = field(default_factory=list)  # of what is written


def gather(run_state: RunState, *, with_inputs: bool, with_model: bool) -> Contents:
    original, contents = Original.of(Source(run_state.facts.run)), Contents()
    run, mask = original.run, Mask([run_state], kept=_paths_of_inputs(original))
    record = {path: _masked(path, mask) for path in _record_files(run.dir)}
    renamed = _add_snapshots(contents, original, mask)
    for path, text in record.items():
        for old, new in renamed.items():
            text = text.replace(old, new)
        contents.written[f"runs/{run.id}/{path.relative_to(run.dir)}"] = os.fsencode(text)
    contents.sources += record
    _add_inputs(contents, original, with_inputs)
    _add_model(contents, run_state, with_model)
    contents.card = model_card.of(run_state).encode(errors="replace").decode()
    manifest = {"format": export_archive.FORMAT_VERSION, "packed": contents.packed, "left_out": contents.left_out}
    contents.written[export_archive.MANIFEST] = json.dumps(manifest, indent=1, default=vars).encode()
    contents.written[export_archive.CARD] = contents.card.encode()
    if needed := sorted({*original.spec.secrets, *mask.variables}):
        contents.notes.append(
            f"the archive has references in place of these, which a rerun may need exported: {', '.join(needed)}"
        )
    if not run_state.settled:
        contents.notes.append(f"{run.id} has not ended, so its results and GPU-hours are those so far")
    return contents


def write(contents: Contents, path: Path) -> None:
    draft = files.aside(path)
    sources = [*contents.sources, *contents.copied.values()]
    try:
        draft.touch(Readers(path.parent).by_own_mode(map(str, sources)))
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
    for path in (each for pattern in _RECORD for each in sorted(folder.glob(pattern))):
        if path.is_file() and not any(part.startswith(".") for part in path.relative_to(folder).parts):
            yield path


def _paths_of_inputs(original: Original) -> list[str]:
    """A rerun finds its inputs by these."""
    spec = original.spec
    models = [spec.model.get("name"), spec.model.get("tokenizer_path"), spec.start_from]
    data = [*(each.source.name for each in rerun_data.sources_of(original)), *(file.path for file in spec.data_files())]
    return list(filter(None, [spec.code.root, spec.workdir, str(original.run.storage), *models, *data]))


def _masked(path: Path, mask: Mask) -> str:
    if path.name == "experiment.yaml":
        return dump.to_yaml(mask.launch(files.read_json(path.with_name("launch.json")))["experiment"])
    if path.name == "profile.yaml":
        return dump.to_yaml(mask.value(yaml.safe_load(path.read_bytes())))
    if path.suffix != ".json":
        text = os.fsdecode(path.read_bytes())
        return mask.secrets.redact(text) if path.suffix == ".jsonl" else mask.text(text)
    stored = files.read_json(path)
    if path.name in ("attempt.json", "outcome.json") and stored and stored["diagnosis"]:
        stored["diagnosis"]["evidence"] = []  # which quotes the logs
    if path.name == "launch.json":
        return json.dumps(mask.launch(stored), indent=1)
    return json.dumps(mask.spec(stored) if path.name == "spec.json" else mask.value(stored), indent=1)


def _add_snapshots(contents: Contents, original: Original, mask: Mask) -> dict[str, str]:
    """Those of every launch. Returns the name of each in the archive."""
    run, renamed = original.run, {}
    launches = [Original.of(original.source, number) for number in range(1, original.facts.launch + 1)]
    for name in {each.spec.code.snapshot for each in launches}:
        if name and (found := original.snapshot(name)):
            kept = [each for each in found.members if not mask.finds_in(each.content, is_program=is_program(each.name))]
            clean = archives.of("code", kept)
            with tempfile.TemporaryDirectory() as folder:
                clean.store(Path(folder))
                contents.written[f"snapshots/{clean.name}"] = Path(folder, "snapshots", clean.name).read_bytes()
            contents.sources.append(run.snapshot(name))
            renamed[name] = clean.name
            if dropped := sorted(each.name for each in set(found.members) - set(kept)):
                contents.notes.append(f"left out of the archive, for holding a secret: {', '.join(dropped)}")
        elif name == original.spec.code.snapshot and (original.spec.program or original.spec.runs_own_code):
            raise refuse(f"the snapshot of the code, {run.snapshot(str(name))}, is gone", "restore it from a backup")
    sources = {
        each.source.files[0].snapshot: each
        for one in launches
        for each in rerun_data.sources_of(one)
        if each.source.files
    }
    for name, each in sources.items():
        if name and (found := original.snapshot(name)):
            if any(mask.secrets.is_in(member.content, beyond_doubt=False) for member in found.members):
                contents.left_out.append(LeftOut(each.key, each.source.name, each.source.size_bytes, "holds a secret"))
            else:
                contents.copied[f"snapshots/{name}"] = run.snapshot(name)
    return renamed


def _add_inputs(contents: Contents, original: Original, with_inputs: bool) -> None:
    def add(key: str, path: str, found: dict[str, Path]) -> None:
        size_bytes = sum(file.stat().st_size for file in found.values())
        if with_inputs or size_bytes < SMALL_DATA_BYTES:
            contents.packed[key] = folder = f"inputs/{len(contents.packed) + 1}"
            contents.copied |= {f"{folder}/{name}": file for name, file in found.items()}
        else:
            contents.left_out.append(LeftOut(key, path, size_bytes, "is large", "--with-inputs"))

    for need in rerun_weights.needs(original):
        if need.exact is None:
            contents.left_out.append(LeftOut(need.key, str(need.path), None, str(need.flaw)))
        else:
            add(need.key, str(need.path), need.files())
    for each in rerun_data.sources_of(original):
        source = each.source
        if not source.files or original.run.snapshot(source.files[0].snapshot or "-").is_file():
            continue
        if flaw := rerun_data.flaw_of(original, source):
            contents.left_out.append(LeftOut(each.key, source.name, None, flaw.removeprefix(f"{source.name} ")))
        else:
            add(each.key, source.name, {name: Path(file.path) for name, file in each.files().items()})


def _add_model(contents: Contents, run_state: RunState, with_model: bool) -> None:
    if run_state.model_dir is None:
        if with_model:
            cause = f"{run_state.facts.run.id} has no final model; it is {run_state.training.state}"
            raise refuse(cause, "leave out --with-model")
        return
    folder = checkpoints.openable(run_state.model_dir)
    found = {str(path.relative_to(folder)): path for path in sorted(folder.rglob("*")) if path.is_file()}
    found.pop(model_folder.SOURCE, None)
    if folder != run_state.facts.run.model_dir:  # the best checkpoint
        found = {name: path for name, path in found.items() if not name.startswith(checkpoints.NOT_THE_MODEL)}
    if with_model:
        contents.copied |= {f"model/{name}": path for name, path in found.items()}
    else:
        size_bytes = sum(path.stat().st_size for path in found.values())
        reason = "is not needed for a rerun"
        contents.left_out.append(LeftOut("trained model", str(folder), size_bytes, reason, "--with-model"))
