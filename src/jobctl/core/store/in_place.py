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
        for earlier in run.earlier_stages():
            self._attempts += attempts.read_all(earlier)
            self._attempts += EarlierStages(earlier)._attempts

    def were_running_at(self, date: float) -> bool:
        for attempt in self._attempts:
            if attempt.started_at <= date <= (attempt.ended_at or 0) + _CLOCK_SKEW_S:
                return True
        return False

    def have_written(self, path: str) -> bool:
        return os.path.exists(path) and self.were_running_at(os.path.getmtime(path))


def for_training(spec: JobSpec, *, has_checkpoint: bool) -> list[DataFile]:
    inputs = []
    if not spec.merged_step:
        inputs += spec.data_files()
    inputs += _model_files(spec, has_checkpoint)
    inputs += spec.code.read_in_place
    return _without_copies(inputs)


def for_evaluation(spec: JobSpec) -> list[DataFile]:
    sources = all_sources([], spec.eval_data)
    if spec.data.get("holdout"):
        sources = [*spec.train_data, *sources]
    inputs = []
    for source in sources:
        inputs += source.files
    inputs += _model_files(spec, has_checkpoint=True)
    return _without_copies(inputs)


def first_change(run: Run, launch: int, inputs: list[DataFile]) -> str | None:
    """Words for the first input that has changed. A file with a new date but its old hash has not."""
    hashes_by_job = files.read_json(run.launch_dir(launch) / HASHES) or {}
    for submitted in inputs:
        path = submitted.path
        try:
            current = DataFile.at(path)
        except FileNotFoundError:
            return f"{path} is gone"
        has_same_size = current.size_bytes == submitted.size_bytes
        if has_same_size and current.modified_at == submitted.modified_at:
            continue
        if EarlierStages(run).have_written(path):
            continue
        old_hash = _hash_as_submitted(submitted, hashes_by_job.get(path, {}))
        if not has_same_size or old_hash is None or sha256_of(path) != old_hash:
            return f"{path} has changed since it was submitted"
    return None


def _hash_as_submitted(submitted: DataFile, hashed_by_job: files.Json) -> str | None:
    if hashed_by_job.get("modified_at") == submitted.modified_at:
        return hashed_by_job.get("sha256")
    return submitted.sha256


def files_of_model(path: str) -> list[DataFile]:
    """What from_pretrained may read: the folder's own files, less what only describes it."""
    if os.path.isfile(path):
        return [DataFile.at(path)]
    names = [name for name in files.names_in(Path(path)) if not name.lower().endswith((".md", ".lock", ".log"))]
    return [DataFile.at(f"{path}/{name}") for name in names if os.path.isfile(f"{path}/{name}")]


def sha256_of(path: str) -> str:
    import hashlib  # which loads OpenSSL

    digest = hashlib.sha256()
    with open(path, "rb") as data:
        for block in iter(lambda: data.read(1 << 20), b""):
            digest.update(block)
    return digest.hexdigest()


def _model_files(spec: JobSpec, has_checkpoint: bool) -> list[DataFile]:
    needs_original = spec.model.get("lora") is not None or spec.task in _TASKS_WITH_A_REFERENCE
    if has_checkpoint and not needs_original:
        return []
    return spec.model_files


def _without_copies(inputs: Iterable[DataFile]) -> list[DataFile]:
    return [file for file in inputs if not file.snapshot]
