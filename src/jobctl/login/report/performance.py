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


def of(run: Run, elapsed_s: list[tuple[int, float]]) -> Performance | None:
    """`elapsed_s` is by the attempt's number."""
    used = [each for number, _ in elapsed_s if (each := files.read_as(Usage, run.attempt_dir(number) / attempts.USAGE))]
    if not used:
        return None
    fullest = max(used, key=lambda each: each.peak_reserved_gib or 0)
    start, peak, total = fullest.start_reserved_gib, fullest.peak_reserved_gib, fullest.gpu_memory_gib
    training = None if start is None or peak is None else peak - start
    training_s = sum(each.training_s for each in used)

    def share(gib: float | None) -> float | None:
        return gib / total if gib is not None and total else None

    def mean_over_time(name: str) -> float | None:
        known = [
            (value, each.training_s) for each in used if (value := getattr(each, name)) is not None and each.training_s
        ]
        return sum(value * span for value, span in known) / sum(span for _, span in known) if known else None

    return Performance(
        run_time_s=sum(span for _, span in elapsed_s),
        tokens_per_s=sum(each.tokens for each in used) / training_s if training_s else None,
        peak_host_memory_gib=max(each.peak_host_memory_gib for each in used),
        gpu_name=fullest.gpu_name,
        gpu_memory_gib=total,
        start_reserved_gib=start,
        start_reserved_share=share(start),
        peak_reserved_gib=peak,
        peak_reserved_share=share(peak),
        training_reserved_gib=training,
        training_reserved_share=share(training),
        gpu_utilisation=mean_over_time("gpu_utilisation"),
        model_flops_utilisation=mean_over_time("model_flops_utilisation"),
    )
