"""The inputs that a job reads where they lie, such as large data and a local model, and whether they have changed."""

import os
from collections.abc import Iterable
from pathlib import Path

from jobctl.core.store import attempts, files
from jobctl.core.store.attempts import Attempt
from jobctl.core.store.run import Run
from jobctl.core.store.spec import DataFile, JobSpec, all_sources

HASHES = "data-hashes.json"
_CLOCK_SKEW_S = 2
_TASKS_WITH_A_REFERENCE = ("dpo", "grpo")


class EarlierStages:
    """What the stages before a run have written is its input by design, and no change."""

    def __init__(self, run: Run) -> None:
        self._attempts: list[Attempt] = []
        for folder in map(run.dir.with_name, run.identity.origin.get("after", [])):
            if (folder / "run.json").exists():
                earlier = Run.open(folder)
                self._attempts += [*attempts.read_all(earlier), *EarlierStages(earlier)._attempts]

    def were_running_at(self, date: float) -> bool:
        return any(each.started_at <= date <= (each.ended_at or 0) + _CLOCK_SKEW_S for each in self._attempts)

    def have_written(self, path: str) -> bool:
        return os.path.exists(path) and self.were_running_at(os.path.getmtime(path))


def for_training(spec: JobSpec, *, has_checkpoint: bool) -> list[DataFile]:
    data = [] if spec.merged_step else spec.data_files()
    return _without_copies([*data, *_model_files(spec, has_checkpoint), *spec.code.read_in_place])


def for_evaluation(spec: JobSpec) -> list[DataFile]:
    held_out_of = spec.train_data if spec.data.get("holdout") else []
    data = [file for source in all_sources(held_out_of, spec.eval_data) for file in source.files]
    return _without_copies([*data, *_model_files(spec, has_checkpoint=True)])


def first_change(run: Run, launch: int, inputs: list[DataFile]) -> str | None:
    """A file with a new date but its old hash has not changed."""
    hashed = files.read_json(run.launch_dir(launch) / HASHES) or {}
    for file in inputs:
        try:
            now = DataFile.at(file.path)
        except FileNotFoundError:
            return f"{file.path} is gone"
        if (now.size_bytes, now.modified_at) == (file.size_bytes, file.modified_at):
            continue
        if EarlierStages(run).have_written(file.path):
            continue
        in_job = hashed.get(file.path, {})
        known_hash = in_job.get("sha256") if in_job.get("modified_at") == file.modified_at else file.sha256
        if now.size_bytes != file.size_bytes or known_hash is None or sha256_of(file.path) != known_hash:
            return f"{file.path} has changed since it was submitted"
    return None


def files_of_model(path: str) -> list[DataFile]:
    """What from_pretrained may read: the folder's own files, less what only describes it."""
    if os.path.isfile(path):
        return [DataFile.at(path)]
    names = [name for name in files.names_in(Path(path)) if not name.lower().endswith((".md", ".lock", ".log"))]
    return [DataFile.at(f"{path}/{name}") for name in names if os.path.isfile(f"{path}/{name}")]


def sha256_of(path: str) -> str:
    import hashlib

    digest = hashlib.sha256()
    with open(path, "rb") as data:
        while block := data.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def _model_files(spec: JobSpec, has_checkpoint: bool) -> list[DataFile]:
    needs_original = spec.model.get("lora") is not None or spec.task in _TASKS_WITH_A_REFERENCE
    return spec.model_files if needs_original or not has_checkpoint else []


def _without_copies(inputs: Iterable[DataFile]) -> list[DataFile]:
    return [file for file in inputs if not file.snapshot]
