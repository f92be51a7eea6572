"""A run's memory and speed, over all its attempts."""

from dataclasses import dataclass

from jobctl.core.store import attempts, files
from jobctl.core.store.attempts import Usage
from jobctl.core.store.run import Run


@dataclass(frozen=True)
class Performance:
    """Memory is that of the rank which needed most. Shares are from 0 to 1. Without a GPU, its fields are None."""

    run_time_s: float
    tokens_per_s: float | None
    peak_host_memory_gib: float
    gpu_name: str | None
    gpu_memory_gib: float | None
    start_reserved_gib: float | None
    start_reserved_share: float | None
    peak_reserved_gib: float | None
    peak_reserved_share: float | None
    training_reserved_gib: float | None
    training_reserved_share: float | None
    gpu_utilisation: float | None
    model_flops_utilisation: float | None


def measure(run: Run, elapsed_s: list[tuple[int, float]]) -> Performance | None:
    """The run's performance, if any attempt has measured it. `elapsed_s` has each attempt's number and time."""
    usages = []
    for number, _ in elapsed_s:
        usage = files.read_as(Usage, run.attempt_dir(number) / attempts.USAGE)
        if usage:
            usages.append(usage)
    if not usages:
        return None

    fullest = max(usages, key=lambda usage: usage.peak_reserved_gib or 0)
    training_gib = None
    if fullest.start_reserved_gib is not None and fullest.peak_reserved_gib is not None:
        training_gib = fullest.peak_reserved_gib - fullest.start_reserved_gib
    tokens = sum(usage.tokens for usage in usages)
    training_s = sum(usage.training_s for usage in usages)
    return Performance(
        run_time_s=sum(attempt_s for _, attempt_s in elapsed_s),
        tokens_per_s=_ratio(tokens, training_s),
        peak_host_memory_gib=max(usage.peak_host_memory_gib for usage in usages),
        gpu_name=fullest.gpu_name,
        gpu_memory_gib=fullest.gpu_memory_gib,
        start_reserved_gib=fullest.start_reserved_gib,
        start_reserved_share=_ratio(fullest.start_reserved_gib, fullest.gpu_memory_gib),
        peak_reserved_gib=fullest.peak_reserved_gib,
        peak_reserved_share=_ratio(fullest.peak_reserved_gib, fullest.gpu_memory_gib),
        training_reserved_gib=training_gib,
        training_reserved_share=_ratio(training_gib, fullest.gpu_memory_gib),
        gpu_utilisation=_mean_over_time(usages, "gpu_utilisation"),
        model_flops_utilisation=_mean_over_time(usages, "model_flops_utilisation"),
    )


def _ratio(part: float | None, whole: float | None) -> float | None:
    if part is None or not whole:
        return None
    return part / whole


def _mean_over_time(usages: list[Usage], field: str) -> float | None:
    measured = [usage for usage in usages if getattr(usage, field) is not None]
    weighted_sum = sum(getattr(usage, field) * usage.training_s for usage in measured)
    return _ratio(weighted_sum, sum(usage.training_s for usage in measured))
