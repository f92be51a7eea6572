"""Signs that a run is not learning, each with its likely cause. None means that all is well."""

import math
import statistics

from jobctl.core.store.files import Json

_LEAST_LOGS, _LEAST_STEPS = 5, 20
_WORTH_A_WARNING = 0.1  # of the rows


def loss_warning(history: list[Json], warmup_steps: int) -> str | None:
    """`history` is the trainer's log."""
    logs = [each for each in history if "loss" in each]
    if logs and "reward" in logs[0]:  # GRPO's loss is near zero by design
        if len(logs) >= _LEAST_LOGS and not any(each.get("reward_std") for each in logs):
            return (
                "every generation of a prompt gets the same reward, so there is nothing to learn from: "
                "the rewards are too hard or too easy, or completions are cut off"
            )
        return None
    losses = [each["loss"] for each in logs]
    if losses and all(abs(loss) < 1e-8 for loss in losses):
        return "the loss has been zero from the start: the labels are probably all masked, or cut off by max_length"
    if (
        len(losses) < _LEAST_LOGS
        or logs[-1]["step"] < max(_LEAST_STEPS, 2 * warmup_steps)
        or not all(map(math.isfinite, losses))
    ):
        return None
    count = min(5, len(losses) // 3)
    first, last = statistics.fmean(losses[:count]), statistics.fmean(losses[-max(count, len(losses) // 4) :])
    noise = 2 * statistics.stdev(losses[len(losses) // 2 :]) / math.sqrt(count)
    if first - last > max(0.01 * abs(first), min(noise, 0.1 * abs(first))):
        return None
    if last - first > max(0.1 * abs(first), noise):
        return f"the loss has risen from {first:.4g} to {last:.4g}: the learning rate is probably too high"
    return f"the loss is flat, at {first:.4g} and now {last:.4g}: the learning rate is too low, or weights are frozen"


def rows_warning(counts: Json, drops_long_rows: bool) -> str | None:
    rows, long, lost = counts.get("rows", 0), counts.get("long", 0), counts.get("rows", 0) - counts.get("kept", 0)
    if lost and not drops_long_rows:
        return f"{lost} of {rows} rows are left out, since their labels are all masked or cut off: raise max_length"
    if long > _WORTH_A_WARNING * rows:
        fate = "dropped" if drops_long_rows else "cut short"
        return f"{long} of {rows} rows are longer than max_length, and are {fate}: raise it"
    return None
