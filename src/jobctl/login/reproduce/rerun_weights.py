"""The weights and tokenizer that a run began with. No snapshot holds them, but the run may."""

import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from jobctl.core.locations import RunCheckpoint, is_local, location_of
from jobctl.core.store import checkpoints, files
from jobctl.core.store.files import Json
from jobctl.core.store.run import Run
from jobctl.login.reproduce.differences import WEIGHT_SUFFIXES
from jobctl.login.reproduce.rerun_original import Draft, Original
from jobctl.login.submit.inherit import Parent

_MODEL = "model.name"
_TOKENIZER = "model.tokenizer_path"
_START = "start_from"
_KEEP_A_REFERENCE = ("dpo", "grpo")


@dataclass(frozen=True)
class ModelInput:
    """A local model, tokenizer or checkpoint that the run read."""

    key: str
    path: Path
    with_weights: bool
    flaw: str | None  # why `path` cannot be trusted now
    exact: Path | None  # `path`, or what stands in for it

    def files(self) -> dict[str, Path]:
        """The files of `exact`, by their names in a copy."""
        assert self.exact is not None
        if self.exact.is_file():
            return {"config.json": self.exact}
        skipped: tuple[str, ...] = checkpoints.NOT_THE_MODEL
        if self.key == _START:
            skipped = (checkpoints.FEED, checkpoints.MERGED)
        paths = {}
        for path in _files_in(self.exact, deep=self.with_weights):
            name = str(path.relative_to(self.exact))
            if not name.startswith(skipped) and (self.with_weights or not _is_weights(path)):
                paths[name] = path
        return paths


def model_inputs(original: Original) -> Iterator[ModelInput]:
    spec = original.spec
    model = spec.model
    if spec.start_from:
        stand_in = _parent_checkpoint(original, "start_from")
        yield _examine(original, _START, spec.start_from, stand_in, with_weights=True)
    if is_local(model.get("tokenizer_path")):
        yield _examine(original, _TOKENIZER, model["tokenizer_path"], _any_save(original), with_weights=False)
    # A checkpoint to start from has the tokenizer, and the weights too unless they are adapted or referred to.
    reads_model = not spec.start_from or model.get("lora") is not None or spec.task in _KEEP_A_REFERENCE
    if not reads_model or not is_local(model.get("name")):
        return
    if model.get("from_scratch"):
        yield _examine(original, _MODEL, model["name"], _any_save(original), with_weights=False)
        return
    stand_in = _parent_checkpoint(original, "model")
    if stand_in:
        stand_in = checkpoints.openable(stand_in)
    yield _examine(original, _MODEL, model["name"], stand_in, with_weights=True)


def restore(draft: Draft) -> Parent | None:
    """Points the draft at the recorded model. Returns the other run's checkpoint that the rerun begins from, if any."""
    original = draft.original
    folders = {
        model_input.key: _folder_to_read(draft, model_input)
        for model_input in model_inputs(original)
        if not draft.replaces(model_input.key)
    }
    tokenizer_folder = folders.get(_TOKENIZER)
    model_folder = folders.get(_MODEL)
    start_folder = folders.get(_START)

    parent = None
    if tokenizer_folder:
        draft.set(_TOKENIZER, tokenizer_folder)
    if model_folder and _inherits_model(original) and not draft.replaces(_START):
        parent = Parent(model_folder, _part_of_origin(original, "model"), None)
    elif model_folder and is_local(_written_model(original).get("name")):
        draft.set(_MODEL, model_folder)
    if start_folder:
        parent = _start_from(draft, start_folder, model_folder)
    if parent:
        _pin_step(draft, parent)
    _restore_chat_template(draft)
    return parent


def _start_from(draft: Draft, start_folder: Path, model_folder: Path | None) -> Parent:
    original = draft.original
    model = dict(original.spec.model)
    written_name = _written_model(original).get("name") or ""
    if model_folder:
        model["name"] = str(model_folder)
    elif is_local(written_name) and not os.path.exists(written_name):
        draft.set(_MODEL, None)  # the checkpoint has all that is needed of it
    return Parent(start_folder, _part_of_origin(original, "start_from"), model)


def _pin_step(draft: Draft, parent: Parent) -> None:
    """Names the step that the original took, since @best may be another by now."""
    taken = parent.origin.get("model")
    if taken:
        draft.set(_MODEL, RunCheckpoint(taken["run"], str(taken["step"])).as_model_name)
    taken = parent.origin.get("start_from")
    if taken:
        draft.set(_START, RunCheckpoint(taken["run"], str(taken["step"])).as_start_from)


def _restore_chat_template(draft: Draft) -> None:
    """Writes a template that came from a file into a file of the rerun's own."""
    template = draft.original.spec.model.get("chat_template")
    written = _written_model(draft.original).get("chat_template")
    came_from_file = written is not None and "{" not in written
    if template and came_from_file:
        path = draft.staging / "chat_template.jinja"
        files.write_text(path, template)
        draft.set("model.chat_template", path)


def _written_model(original: Original) -> Json:
    section: Json = original.experiment.get("model", {})
    return section


def _part_of_origin(original: Original, key: str) -> Json:
    return {name: value for name, value in original.origin.items() if name == key}


def _inherits_model(original: Original) -> bool:
    return isinstance(location_of(_written_model(original).get("name")), RunCheckpoint)


def _is_weights(path: Path) -> bool:
    return path.suffix in WEIGHT_SUFFIXES


def _folder_to_read(draft: Draft, model_input: ModelInput) -> Path | None:
    original = draft.original
    key = model_input.key
    if key in original.source.packed:
        return original.source.unpack(key, draft.staging)
    exact = model_input.exact
    if exact is None:
        return _accept_or_refuse_flaw(draft, model_input)
    if model_input.flaw:
        draft.note_difference("model", str(model_input.path), f"{model_input.flaw}; {exact} stands in", held=True)

    is_inherited = key == _START or (key == _MODEL and _inherits_model(original))
    belongs_to_a_run = model_input.flaw or exact.is_relative_to(original.run.storage)
    if is_inherited or not belongs_to_a_run:
        return exact
    target = draft.staging / key.removeprefix("model.")
    _link_or_copy(model_input.files(), target)  # so that the files outlive the other run
    return target


def _accept_or_refuse_flaw(draft: Draft, model_input: ModelInput) -> Path | None:
    """The flawed folder itself under --force. Otherwise None, with a problem added to the draft."""
    path = model_input.path
    if draft.force and path.exists():
        draft.note_difference("model", str(path), f"{model_input.flaw}, and is used as it is")
        return path
    example = "RUN@STEP" if model_input.key == _START else "PATH"
    remedy = f"add {model_input.key}={example} for a copy of it"
    if draft.original.is_archive:
        remedy += ", or export the run again with --with-inputs"
    elif path.exists():
        remedy += ", or --force to use it as it is"
    draft.add_problem(f"{model_input.key}: {path} {model_input.flaw}, and the run has no exact copy", remedy)
    return None


def _link_or_copy(paths: dict[str, Path], folder: Path) -> None:
    for name, path in paths.items():
        target = folder / name
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(path, target)
        except OSError:  # another file system, or a colleague's file
            shutil.copyfile(path, target)


def _examine(original: Original, key: str, name: str, stand_in: Path | None, *, with_weights: bool) -> ModelInput:
    path = Path(name)
    flaw = _flaw(original, path, with_weights)
    merged = original.run.merged_base_dir
    exact: Path | None = path
    if key == _MODEL and (merged / "config.json").exists():
        exact = merged  # an adapter is merged into its own base first, and that is what was trained
    elif flaw:
        exact = stand_in
    return ModelInput(key, path, with_weights, flaw, exact)


def _flaw(original: Original, path: Path, with_weights: bool) -> str | None:
    """Why the folder cannot be trusted. No hash of weights is recorded, so a change is told by the files' dates."""
    if os.path.isfile(path):
        paths = [path]
    else:
        paths = list(_files_in(path, deep=False))
    is_purged = with_weights and not any(_is_weights(file) for file in paths)
    if not paths or is_purged:
        return original.words_for_missing
    for file in paths:
        was_read = file.suffix != ".md" and (with_weights or not _is_weights(file))
        if was_read and file.stat().st_mtime > original.began_at:
            return "has been written to since the run"
    return None


def _files_in(folder: Path, *, deep: bool) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if deep and not name.startswith((".", "checkpoint-"))]
        for name in sorted(names):
            path = Path(parent, name)
            if not name.startswith(".") and os.access(path, os.R_OK):
                yield path


def _parent_checkpoint(original: Original, key: str) -> Path | None:
    """The other run's checkpoint that the original began from, if it is still the same."""
    run = original.run
    taken = original.origin.get(key)
    if not taken or not os.path.isfile(run.dir.parent / taken["run"] / "run.json"):
        return None
    parent = Run.open(run.dir.parent / taken["run"])
    folder = checkpoints.path(parent, taken["step"])
    saved = checkpoints.read(folder)
    if saved is None or checkpoints.damage(folder, saved):
        return None
    if key == "start_from" and not saved.resumable:
        return None
    taken_at = run.identity.created_at
    if key not in run.identity.origin:  # a pipeline's stage takes it only when it starts
        taken_at = original.began_at
    if saved.saved_at > taken_at:  # a resume from an earlier step has saved another under that number
        return None
    return folder


def _any_save(original: Original) -> Path | None:
    """A folder with the tokenizer and the config. Training changes neither, so every save has them."""
    run = original.run
    saves = [run.model_dir, *(checkpoints.path(run, saved.step) for saved in original.facts.checkpoints)]
    return next((folder for folder in saves if os.path.isfile(folder / "tokenizer_config.json")), None)
