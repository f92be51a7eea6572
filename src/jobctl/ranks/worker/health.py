"""Signs that a run is not learning, each with its likely cause. None means that all is well."""

import math
import statistics
from dataclasses import dataclass

from jobctl.core.store.files import Json

_LEAST_LOGS = 5
_LEAST_STEPS = 20
_WORTH_A_WARNING = 0.1  # of the rows


@dataclass(frozen=True)
class RowCounts:
    """The fate of a set's rows in tokenizing."""

    rows: int
    long: int  # longer than max_length
    kept: int


def loss_warning(history: list[Json], warmup_steps: int) -> str | None:
    """`history` is the trainer's log."""
    logs = [log for log in history if "loss" in log]
    if not logs:
        return None
    if "reward" in logs[0]:  # GRPO's loss is near zero by design
        return _reward_warning(logs)
    losses = [log["loss"] for log in logs]
    if all(abs(loss) < 1e-8 for loss in losses):
        return "the loss has been zero from the start: the labels are probably all masked, or cut off by max_length"
    is_too_early = len(losses) < _LEAST_LOGS or logs[-1]["step"] < max(_LEAST_STEPS, 2 * warmup_steps)
    if is_too_early or not all(math.isfinite(loss) for loss in losses):
        return None
    return _trend_warning(losses)


def _reward_warning(logs: list[Json]) -> str | None:
    if len(logs) < _LEAST_LOGS or any(log.get("reward_std") for log in logs):
        return None
    return (
        "every generation of a prompt gets the same reward, so there is nothing to learn from: "
        "the rewards are too hard or too easy, or completions are cut off"
    )


def _trend_warning(losses: list[float]) -> str | None:
    """Compares the mean of the first losses with that of the last."""
    first_count = min(5, len(losses) // 3)
    last_count = max(first_count, len(losses) // 4)
    first = statistics.fmean(losses[:first_count])
    last = statistics.fmean(losses[-last_count:])
    second_half = losses[len(losses) // 2 :]
    noise = 2 * statistics.stdev(second_half) / math.sqrt(first_count)

    least_fall = max(0.01 * abs(first), min(noise, 0.1 * abs(first)))
    if first - last > least_fall:
        return None
    least_rise = max(0.1 * abs(first), noise)
    if last - first > least_rise:
        return f"the loss has risen from {first:.4g} to {last:.4g}: the learning rate is probably too high"
    return f"the loss is flat, at {first:.4g} and now {last:.4g}: the learning rate is too low, or weights are frozen"


def rows_warning(counts: RowCounts | None, drops_long_rows: bool) -> str | None:
    if counts is None:
        return None
    rows = counts.rows
    lost = rows - counts.kept
    if lost and not drops_long_rows:
        return f"{lost} of {rows} rows are left out, since their labels are all masked or cut off: raise max_length"
    if counts.long > _WORTH_A_WARNING * rows:
        fate = "dropped" if drops_long_rows else "cut short"
        return f"{counts.long} of {rows} rows are longer than max_length, and are {fate}: raise it"
    return None
