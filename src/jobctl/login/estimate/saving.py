"""How many checkpoints a run writes, and the room that those take which it keeps."""

import math

from jobctl.core.store.spec import Interval, JobSpec
from jobctl.login.estimate import states
from jobctl.login.estimate.training import Training


def times_due(interval: Interval, steps: int, epoch_steps: float | None) -> int:
    """With the last step, after which a run always saves and evaluates."""
    every = interval.steps or 0
    by_steps = (steps - 1) // (math.ceil(every * steps) if every < 1 else int(every)) if every else 0
    by_epochs = int((steps - 1) // epoch_steps) if interval.epoch and epoch_steps else 0
    return min(steps, by_steps + by_epochs + 1)


def disk_bytes(
    spec: JobSpec, training: Training, steps: int | None, epoch_steps: float | None, long: bool
) -> float | None:
    """At its fullest, while one more is written. A `long` run also saves for recovery. model/ is only links."""
    rule, evaluating = spec.saving, spec.evaluating
    whole, weights = (states.checkpoint_bytes(training, resumable=each) for each in (True, False))
    if steps is None and (rule.limit is None or rule.milestone_steps):
        return None
    wanted = math.inf if steps is None else times_due(rule.every, steps, epoch_steps)
    most = wanted if rule.limit is None else min(wanted, rule.limit + 1 + bool(evaluating))  # the best stays too
    total = most * (weights if rule.weights_only else whole)
    total += whole * long * (2 if rule.weights_only else 1)
    total += weights * (steps // rule.milestone_steps if steps and rule.milestone_steps else 0)
    if evaluating and (evaluating.every or evaluating.baseline):  # the best, and one that waits for its evaluation
        total += 2 * weights
    return total + 2 * training.model.parameters * bool(spec.model.get("merge_lora"))
