"""A run's memory and speed, over all its attempts."""

from dataclasses import dataclass
from typing import NamedTuple

from jobctl.core.store import attempts, batching, files
from jobctl.core.store.attempts import Usage
from jobctl.core.store.run import Run

_LARGE_SHARE = 0.15
_AGAINST_DATA_WAIT = (
    "raise training.dataloader_num_workers and resources.cpus_per_gpu, or for a stream simplify data.preprocess"
)
_AGAINST_STRAGGLER = "exclude a slow node if a warning names one; else raise global_batch_size, or use fewer GPUs"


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
    real_token_share: float | None = None  # of the positions that were computed; the rest is padding
    data_wait_share: float | None = None  # of the time spent training
    straggler_share: float | None = None  # of the same, waiting for the slowest rank
    batching: str | None = None  # how each step's rows were batched, and why
    is_regrouped: bool = False


class Part(NamedTuple):
    """A part of the time spent training."""

    name: str
    share: float
    advice: str | None = None  # where it is large


def parts_of_training(performance: Performance) -> list[Part]:
    """They add up to 1. Empty for a run that has not measured them."""
    real_share = performance.real_token_share
    data_share = performance.data_wait_share
    straggler_share = performance.straggler_share
    if real_share is None or data_share is None or straggler_share is None:
        return []
    computing_share = max(0, 1 - data_share - straggler_share)
    if performance.is_regrouped:
        against_padding = "a larger global_batch_size gives more rows of similar length"
    else:
        against_padding = performance.batching or "sort or pack the rows, or lower per_device_train_batch_size"
    return [
        Part("real tokens", computing_share * real_share),
        _part("padding", computing_share * (1 - real_share), against_padding),
        _part("waiting for data", data_share, _AGAINST_DATA_WAIT),
        _part("waiting for the slowest rank", straggler_share, _AGAINST_STRAGGLER),
    ]


def _part(name: str, share: float, advice: str) -> Part:
    if share < _LARGE_SHARE:
        return Part(name, share)
    return Part(name, share, advice)


def measure(run: Run, elapsed_s: list[tuple[int, float]]) -> Performance | None:
    """The run's performance, if any attempt has measured it. `elapsed_s` has each attempt's number and time."""
    usages = []
    chosen = None
    for number, _ in elapsed_s:
        usage = files.read_as(Usage, run.attempt_dir(number) / attempts.USAGE)
        if usage:
            usages.append(usage)
            chosen = batching.read(run, number)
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
        real_token_share=_share(usages, "tokens", "positions"),
        data_wait_share=_share(usages, "data_wait_s", "training_s"),
        straggler_share=_share(usages, "straggler_wait_s", "training_s"),
        batching=chosen.description if chosen else None,
        is_regrouped=chosen is not None and chosen.is_regrouped,
    )


def _share(usages: list[Usage], part: str, whole: str) -> float | None:
    measured = [usage for usage in usages if usage.positions]
    return _ratio(sum(getattr(usage, part) for usage in measured), sum(getattr(usage, whole) for usage in measured))


def _ratio(part: float | None, whole: float | None) -> float | None:
    if part is None or not whole:
        return None
    return part / whole


def _mean_over_time(usages: list[Usage], field: str) -> float | None:
    measured = [usage for usage in usages if getattr(usage, field) is not None]
    weighted_sum = sum(getattr(usage, field) * usage.training_s for usage in measured)
    return _ratio(weighted_sum, sum(usage.training_s for usage in measured))
