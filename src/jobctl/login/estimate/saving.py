"""How many checkpoints a run writes, and the disk space of those that it keeps."""

import math

from jobctl.core.store.spec import Interval, JobSpec
from jobctl.login.estimate import states
from jobctl.login.estimate.training import HALF_BYTES, Training
from jobctl.login.estimate.workload import Steps


def times_due(interval: Interval, steps: int, epoch_steps: float | None) -> int:
    """How often a run saves or evaluates at this interval."""
    times = 1  # always, after the last step
    if interval.steps:
        every = int(interval.steps)
        if interval.steps < 1:  # a share of the run
            every = math.ceil(interval.steps * steps)
        times += (steps - 1) // every
    if interval.epoch and epoch_steps:
        times += int((steps - 1) // epoch_steps)
    return min(steps, times)


def disk_bytes(spec: JobSpec, training: Training, steps: Steps, *, saves_for_recovery: bool) -> float | None:
    """The run's disk space at its fullest, while one more checkpoint is written. model/ is only links."""
    rule = spec.saving
    if steps.total is None and (rule.limit is None or rule.milestone_steps):
        return None
    resumable_bytes = states.checkpoint_bytes(training, resumable=True)
    weights_bytes = states.checkpoint_bytes(training, resumable=False)

    total_bytes = _most_checkpoints(spec, steps) * states.checkpoint_bytes(training, resumable=not rule.weights_only)
    if saves_for_recovery:
        total_bytes += resumable_bytes
        if rule.weights_only:  # no scheduled checkpoint can be resumed, so the last one stays while the next is written
            total_bytes += resumable_bytes
    if steps.total and rule.milestone_steps:
        total_bytes += weights_bytes * (steps.total // rule.milestone_steps)
    if spec.evaluating and (spec.evaluating.every or spec.evaluating.baseline):
        total_bytes += 2 * weights_bytes  # the best, and one that waits for its evaluation
    if spec.model.get("merge_lora"):
        total_bytes += HALF_BYTES * training.model.parameters
    return total_bytes


def _most_checkpoints(spec: JobSpec, steps: Steps) -> float:
    """The most scheduled checkpoints that exist at once."""
    saves = math.inf
    if steps.total is not None:
        saves = times_due(spec.saving.every, steps.total, steps.per_epoch)
    if spec.saving.limit is None:
        return saves
    kept = spec.saving.limit + 1  # with the one that is being written
    if spec.evaluating:
        kept += 1  # the best stays too
    return min(saves, kept)
