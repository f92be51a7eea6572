"""The weights and tokenizer that a run began with. No snapshot holds them, but the run may."""

import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from jobctl.core.store import checkpoints, files
from jobctl.core.store.run import Run
from jobctl.login.config.inputs import RUN_PREFIX
from jobctl.login.reproduce.differences import WEIGHT_SUFFIXES
from jobctl.login.reproduce.rerun_original import Draft, Original
from jobctl.login.submit.inherit import Parent

MODEL, TOKENIZER, START = "model.name", "model.tokenizer_path", "start_from"
_KEEP_A_REFERENCE = ("dpo", "grpo")


@dataclass(frozen=True)
class Need:
    """A folder that the run read."""

    key: str
    path: Path
    with_weights: bool
    flaw: str | None  # why `path` cannot be trusted now
    exact: Path | None  # `path`, or what stands in for it

    def files(self) -> dict[str, Path]:
        """Of `exact`, by their names in a copy."""
        assert self.exact is not None
        if self.exact.is_file():
            return {"config.json": self.exact}
        skipped = (checkpoints.FEED, checkpoints.MERGED) if self.key == START else checkpoints.NOT_THE_MODEL
        found = {str(path.relative_to(self.exact)): path for path in _files_in(self.exact, deep=self.with_weights)}
        return {
            name: path
            for name, path in found.items()
            if not name.startswith(skipped) and (self.with_weights or path.suffix not in WEIGHT_SUFFIXES)
        }


def needs(original: Original) -> Iterator[Need]:
    spec, model = original.spec, original.spec.model
    # A checkpoint to start from has the tokenizer, and the weights too unless they are adapted or referred to.
    reads_model = not spec.start_from or model.get("lora") is not None or spec.task in _KEEP_A_REFERENCE
    if spec.start_from:
        yield _need(original, START, spec.start_from, True, _parent_checkpoint(original, "start_from"))
    if os.path.isabs(model.get("tokenizer_path") or ""):
        yield _need(original, TOKENIZER, model["tokenizer_path"], False, _any_save(original))
    if not (reads_model and os.path.isabs(model.get("name") or "")):
        return
    if model.get("from_scratch"):
        yield _need(original, MODEL, model["name"], False, _any_save(original))
    else:
        parent = _parent_checkpoint(original, "model")
        yield _need(original, MODEL, model["name"], True, parent and checkpoints.openable(parent))


def restore(draft: Draft) -> Parent | None:
    """Returns the other run's checkpoint that the run began from, unless the user names another beginning."""
    original, parent = draft.original, None
    written, origin = original.experiment.get("model", {}), original.origin
    model = dict(original.spec.model)
    found = {need.key: _at_hand(draft, need) for need in needs(original) if not draft.replaces(need.key)}
    if folder := found.get(TOKENIZER):
        draft.set(TOKENIZER, folder)
    if (folder := found.get(MODEL)) and _inherits_model(original) and not draft.replaces(START):
        parent = Parent(folder, {key: origin[key] for key in origin.keys() & {"model"}}, None)
    elif folder and os.path.isabs(written.get("name") or ""):
        draft.set(MODEL, folder)
    if folder := found.get(START):
        if found.get(MODEL):
            model["name"] = str(found[MODEL])
        elif os.path.isabs(name := written.get("name") or "") and not os.path.exists(name):
            draft.set(MODEL, None)  # the checkpoint has all that is needed of it
        parent = Parent(folder, {key: origin[key] for key in origin.keys() & {"start_from"}}, model)
    for key, name in (("model", MODEL), ("start_from", START)):
        if parent and (began := parent.origin.get(key)):  # @best may be another step by now
            draft.set(name, f"{RUN_PREFIX * (key == 'model')}{began['run']}@{began['step']}")
    if model.get("chat_template") and "{" not in written.get("chat_template", "{"):
        files.write_text(draft.staging / "chat_template.jinja", model["chat_template"])
        draft.set("model.chat_template", draft.staging / "chat_template.jinja")
    return parent


def _inherits_model(original: Original) -> bool:
    return str(original.experiment.get("model", {}).get("name")).startswith(RUN_PREFIX)


def _at_hand(draft: Draft, need: Need) -> Path | None:
    """Where the rerun is to read it."""
    original, source = draft.original, draft.original.source
    if need.key in source.packed:
        return source.unpack(need.key, draft.staging)
    if need.exact is None:
        if draft.force and need.path.exists():
            draft.differs("model", str(need.path), f"{need.flaw}, and is used as it is")
            return need.path
        example = "RUN@STEP" if need.key == START else "PATH"
        remedy = f"add {need.key}={example} for a copy of it"
        if original.is_archive:
            remedy += ", or export the run again with --with-inputs"
        elif need.path.exists():
            remedy += ", or --force to use it as it is"
        draft.lacks(f"{need.key}: {need.path} {need.flaw}, and the run has no exact copy", remedy)
        return None
    if need.flaw:
        draft.differs("model", str(need.path), f"{need.flaw}; {need.exact} stands in", held=True)
    is_inherited = need.key == START or _inherits_model(original)
    if (is_inherited and need.key != TOKENIZER) or not (need.flaw or need.exact.is_relative_to(original.run.storage)):
        return need.exact
    target = draft.staging / need.key.removeprefix("model.")  # our own links, which outlive the other run
    for name, path in need.files().items():
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(path, target / name)
        except OSError:  # another file system, or a colleague's file
            shutil.copyfile(path, target / name)
    return target


def _need(original: Original, key: str, name: str, with_weights: bool, stand_in: Path | None) -> Need:
    path, run = Path(name), original.run
    flaw = _flaw(original, path, with_weights)
    # An adapter is merged into its own base first, and that is what was trained.
    merged = run.storage / "base-merged"
    if key == MODEL and (merged / "config.json").exists():
        return Need(key, path, with_weights, flaw, merged)
    return Need(key, path, with_weights, flaw, stand_in if flaw else path)


def _flaw(original: Original, path: Path, with_weights: bool) -> str | None:
    """No hash of weights is recorded, so a change is told by the files' dates."""
    found = [path] if os.path.isfile(path) else list(_files_in(path, deep=False))
    is_purged = with_weights and not any(each.suffix in WEIGHT_SUFFIXES for each in found)
    if not found or is_purged:
        return "is not here" if original.is_archive else "is gone, or cannot be read"
    read = (each for each in found if each.suffix != ".md" and (with_weights or each.suffix not in WEIGHT_SUFFIXES))
    is_newer = any(each.stat().st_mtime > original.began_at for each in read)
    return "has been written to since the run" if is_newer else None


def _files_in(folder: Path, *, deep: bool) -> Iterator[Path]:
    for above, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if deep and not name.startswith((".", "checkpoint-"))]
        paths = (Path(above, name) for name in sorted(names) if not name.startswith("."))
        yield from (path for path in paths if os.access(path, os.R_OK))


def _parent_checkpoint(original: Original, key: str) -> Path | None:
    run, began = original.run, original.origin.get(key)
    if not began or not os.path.isfile(run.dir.parent / began["run"] / "run.json"):
        return None
    parent = Run.open(run.dir.parent / began["run"])
    folder = checkpoints.path(parent, began["step"])
    saved = checkpoints.read(folder)
    if saved is None or checkpoints.damage(folder, saved) or not (saved.resumable or key == "model"):
        return None
    # A resume from an earlier step may have saved another under that number.
    taken_at = run.identity.created_at if key in run.identity.origin else original.began_at
    return folder if saved.saved_at <= taken_at else None


def _any_save(original: Original) -> Path | None:
    """Training changes neither the tokenizer nor the config, so every save has them."""
    run = original.run
    saves = [run.model_dir, *(checkpoints.path(run, each.step) for each in original.facts.checkpoints)]
    return next((folder for folder in saves if os.path.isfile(folder / "tokenizer_config.json")), None)
