"""Checkpoints. One is written under _partial/, gets its marker, and only then moves to its real name."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
import time
from dataclasses import dataclass, field
from pathlib import Path

from jobctl.core.store import files
from jobctl.core.store.run import Run

MARKER = "jobctl-checkpoint.json"
_PREFIX = "checkpoint-"
MERGED = "merged"  # a folder beside an adapter, with the whole model
FEED = "feed-"  # each rank's place in a stream
TRAINING_STATE = (
    "global_step", "optimizer.", "scheduler.", "scaler.", "rng_state", "latest", "zero_to_", "pytorch_model_fsdp", FEED,
)  # fmt: skip
NOT_THE_MODEL = (*TRAINING_STATE, MARKER, "trainer_state", "training_args")


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's marker, which is written last."""

    step: int
    launch: int
    ranks: int
    resumable: bool = True
    wanted: bool = True  # by the user, not only for recovery or an evaluation
    evaluate: bool = False
    milestone: bool = False
    last: bool = False  # training ended with it
    saved_at: float = 0.0
    sizes: dict[str, int] = field(default_factory=dict)
    limit: int | None = None  # a script's own save_total_limit
    rung: bool = False  # the run is compared with its siblings here
    call: int = 0  # the call of `train()` that saved it, under the import hook
    in_output_dir: list[int] = field(default_factory=list)  # the steps that the script's own folder had then
    has_model: bool = True  # that from_pretrained opens. Without one, the weights are only in the trainer's shards

    @property
    def is_only_for_recovery(self) -> bool:
        return not (self.wanted or self.evaluate or self.milestone or self.last or self.rung)


def path(run: Run, step: int) -> Path:
    return run.checkpoints_dir / f"{_PREFIX}{step}"


def partial_root(run: Run) -> Path:
    return run.checkpoints_dir / "_partial"


def partial_path(run: Run, step: int) -> Path:
    return partial_root(run) / f"{_PREFIX}{step}"


def read(folder: Path) -> Checkpoint | None:
    return files.read_as(Checkpoint, folder / MARKER)


def read_all(run: Run) -> list[Checkpoint]:
    """The run's checkpoints, by step."""
    names = [name for name in files.names_in(run.checkpoints_dir) if name.startswith(_PREFIX)]
    saved = files.read_each_as(Checkpoint, [run.checkpoints_dir / name / MARKER for name in names])
    return sorted(saved, key=lambda checkpoint: checkpoint.step)


def damage(folder: Path, checkpoint: Checkpoint) -> str | None:
    """What has gone missing or been cut short since the save, as when scratch is purged."""
    for name, size_bytes in checkpoint.sizes.items():
        if not (folder / name).is_file():
            return f"{name} is missing"
        actual_bytes = (folder / name).stat().st_size
        if actual_bytes != size_bytes:
            return f"{name} has {actual_bytes} of its {size_bytes} bytes"
    return None


def is_intact(run: Run, checkpoint: Checkpoint) -> bool:
    return damage(path(run, checkpoint.step), checkpoint) is None


def is_a_trainers(folder: Path) -> bool:
    """False for a program's own checkpoint, in which nothing tells the optimizer from the weights."""
    return (folder / "trainer_state.json").exists()


def latest_resumable(run: Run) -> Checkpoint | None:
    for checkpoint in reversed(read_all(run)):
        if checkpoint.resumable and is_intact(run, checkpoint):
            return checkpoint
    return None


def with_model(saved: list[Checkpoint]) -> list[Checkpoint]:
    return [checkpoint for checkpoint in saved if checkpoint.has_model]


def latest_with_model(run: Run) -> Checkpoint | None:
    for checkpoint in reversed(with_model(read_all(run))):
        if is_intact(run, checkpoint):
            return checkpoint
    return None


def copy_part(local: Path, partial: Path) -> None:
    """Adds the files that one node has saved to a partial checkpoint, and forces them to disk."""
    for file in _files_in(local):
        copy = partial / file.relative_to(local)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
        _flush_file(copy)


def flush(folder: Path) -> None:
    """Forces this node's share of a checkpoint to disk, where a full disk may only now be reported.

    It then leaves the page cache, where it would count against the job's memory and look like a leak.
    """
    for file in _files_in(folder):
        with contextlib.suppress(FileNotFoundError):
            _flush_file(file)


def _flush_file(file: Path) -> None:
    descriptor = os.open(file, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    finally:
        os.close(descriptor)


def commit(run: Run, checkpoint: Checkpoint, umask: int) -> None:
    partial = partial_path(run, checkpoint.step)
    sizes = {}
    for file in _files_in(partial):
        status = file.stat()
        sizes[str(file.relative_to(partial))] = status.st_size
        # safetensors writes 0600 whatever the umask.
        mode = 0o777 if status.st_mode & stat.S_IXUSR else 0o666
        file.chmod(mode & ~umask)
    files.write_json(partial / MARKER, {**vars(checkpoint), "saved_at": time.time(), "sizes": sizes}, durable=True)
    replace_folder(partial, path(run, checkpoint.step))


def discard(folder: Path) -> None:
    """Renames first, so that nobody sees a half-deleted folder under its real name."""
    doomed = files.aside(folder)
    try:
        folder.rename(doomed)
    except FileNotFoundError:
        return
    shutil.rmtree(doomed, ignore_errors=True)


def sweep_leftovers(run: Run) -> None:
    """Removes what a killed save or a killed deletion left. Only while no ranks run."""
    for leftover in [*run.checkpoints_dir.glob(f".{_PREFIX}*"), partial_root(run)]:
        shutil.rmtree(leftover, ignore_errors=True)


def keep_weights_only(run: Run, checkpoint: Checkpoint) -> None:
    folder = path(run, checkpoint.step)
    sizes = {name: size for name, size in checkpoint.sizes.items() if not name.startswith(TRAINING_STATE)}
    files.write_json(folder / MARKER, {**vars(checkpoint), "resumable": False, "sizes": sizes})
    for part in training_state_in(folder):
        if part.is_dir():
            shutil.rmtree(part, ignore_errors=True)
        else:
            part.unlink(missing_ok=True)


def training_state_in(folder: Path) -> list[Path]:
    """The files and folders of a checkpoint that only resuming needs."""
    return [folder / name for name in files.names_in(folder) if name.startswith(TRAINING_STATE)]


def is_merged(folder: Path) -> bool:
    return (folder / MERGED / "config.json").exists()


def openable(folder: Path) -> Path:
    """The folder to load: the whole model if the checkpoint's adapter has been merged, else the checkpoint."""
    if is_merged(folder):
        return folder / MERGED
    return folder


def step_awaiting_merge(run: Run, launch: int, model: files.Json) -> int | None:
    """The launch's last step, if it is saved but still lacks the merged model that the spec's `model` asks for."""
    if not model.get("merge_lora"):
        return None
    for checkpoint in read_all(run):
        if checkpoint.last and checkpoint.launch == launch and not is_merged(path(run, checkpoint.step)):
            return checkpoint.step
    return None


def link_weights(folder: Path, target: Path) -> None:
    link_tree(openable(folder), target, NOT_THE_MODEL)


def point_to_best(run: Run, step: int | None) -> None:
    _point(run, run.best_link, step)


def point_to_latest(run: Run, step: int | None) -> None:
    _point(run, run.latest_link, step)


def _point(run: Run, link: Path, step: int | None) -> None:
    """Keeps a link on a checkpoint, or removes it for None."""
    if step is None:
        link.unlink(missing_ok=True)
        return
    target = path(run, step)
    if link.resolve() == target.resolve():
        return
    if target.is_relative_to(run.dir):
        target = target.relative_to(run.dir)
    draft = files.aside(link)
    draft.symlink_to(target)
    draft.replace(link)


def link_tree(source: Path, target: Path, skipped: tuple[str, ...] = ()) -> None:
    """A copy that takes no room where the file system has hard links."""

    def link(existing: str, new: str) -> None:
        try:
            os.link(existing, new)
        except OSError:
            shutil.copy(existing, new)

    draft = files.aside(target)
    patterns = [f"{start}*" for start in skipped]
    shutil.copytree(source, draft, copy_function=link, ignore=shutil.ignore_patterns(*patterns))
    replace_folder(draft, target)


def replace_folder(source: Path, target: Path) -> None:
    old = files.aside(target)
    if target.exists():
        target.rename(old)
    source.rename(target)
    shutil.rmtree(old, ignore_errors=True)


def _files_in(folder: Path) -> list[Path]:
    return [file for file in folder.rglob("*") if file.is_file() and not file.is_symlink()]
