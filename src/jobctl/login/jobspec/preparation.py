"""Whether a run's data is prepared in a job without GPUs first, and what that job asks for."""

from dataclasses import replace

from jobctl.core.backends.backend import backend_of
from jobctl.core.data import compression
from jobctl.core.data.formats import format_of
from jobctl.core.store.spec import DataFile, JobSpec
from jobctl.login.config.load import LoadedExperiment
from jobctl.login.jobspec import resources

_BYTES_A_TOKEN = 4
_COMPRESSION = 3  # about what text grows by when it is unpacked


def added(spec: JobSpec, loaded: LoadedExperiment, counted_tokens: float | None, *, is_new: bool) -> JobSpec:
    """The spec with that job, if it is worth a wait in the queue."""
    profile = loaded.profile
    backend = backend_of(spec)
    is_queued = backend.uses_slurm and backend.is_own_job and not spec.mode
    is_streamed = spec.data.get("streaming") or spec.task == "pretrain"
    if profile.prepare_resources is None or not is_queued or not spec.trains or is_streamed:
        return spec
    size_bytes = _text_bytes(spec, counted_tokens)
    if size_bytes is not None and size_bytes < profile.prepare_above_mb * 1e6:
        return spec
    shape = resources.shape_of(resources.for_preparation(loaded), loaded, resources.PREPARATION)
    # It must load the libraries that training does, and the user's functions must see the same variables.
    shape = replace(shape, env=spec.train.env, gpu_type=spec.train.gpu_type)
    if is_new:  # a run that goes on mostly has its data
        loaded.findings.notes.append(f"a job without GPUs prepares the data first: {_described(shape.sbatch)}")
    return replace(spec, prepare=shape)


def _text_bytes(spec: JobSpec, counted_tokens: float | None) -> float | None:
    """Of the training data. None if that is not known yet, as of what an earlier stage will write."""
    if any(source.options.get("late") for source in spec.train_data):
        return None
    if all(source.files for source in spec.train_data):
        return sum(_unpacked_bytes(file) for source in spec.train_data for file in source.files)
    if counted_tokens is None:
        return None
    return counted_tokens * _BYTES_A_TOKEN


def _unpacked_bytes(file: DataFile) -> int:
    if compression.suffix_of(file.path) or format_of(file.path) == "parquet":
        return file.size_bytes * _COMPRESSION
    return file.size_bytes


def _described(sbatch: dict[str, str | bool]) -> str:
    shown = ("nodes", "cpus-per-task", "mem", "time", "partition")
    return " ".join(f"--{name}={sbatch[name]}" for name in shown if name in sbatch)
