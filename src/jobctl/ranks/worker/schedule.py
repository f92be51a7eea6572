"""The checkpoint that is due after a step, and whether it is evaluated."""

import math

from jobctl.core.store import rungs
from jobctl.core.store.checkpoints import Checkpoint
from jobctl.core.store.spec import Interval, JobSpec
from jobctl.ranks.session.context import Verdict


def checkpoint_after(
    step: int, max_steps: int, ends_epoch: bool, verdict: Verdict, spec: JobSpec, launch: int
) -> Checkpoint | None:
    def is_due(interval: Interval) -> bool:
        if interval.epoch and ends_epoch:
            return True
        every = _whole_steps(interval.steps or 0, max_steps)
        return every > 0 and step % every == 0

    last = step >= max_steps or verdict.enough
    milestone = is_due(Interval(spec.saving.milestone_steps))
    wanted = last or verdict.by_user or is_due(spec.saving.every)
    rung = not last and _is_rung(step, spec)
    if spec.evaluating is None:
        evaluate = False
    elif spec.evaluating.every:
        evaluate = last or is_due(spec.evaluating.every)
    else:
        evaluate = wanted or milestone
    if not (wanted or milestone or evaluate or rung or verdict.save):
        return None

    resumable = verdict.save or ((wanted or rung) and not spec.saving.weights_only)
    if rung and spec.evaluating and spec.evaluating.in_own_job:
        evaluate = False  # a rung is evaluated inside the job, since the run would train on while another job waited
    return Checkpoint(
        step,
        launch,
        spec.train.ranks,
        resumable=resumable,
        wanted=wanted,
        evaluate=evaluate,
        milestone=milestone,
        last=last,
        rung=rung,
    )


def _whole_steps(steps: float, max_steps: int) -> int:
    if steps < 1:  # a share of the whole run
        return math.ceil(steps * max_steps)
    return int(steps)


def _is_rung(step: int, spec: JobSpec) -> bool:
    """Whether a sweep compares the run with its siblings at this step."""
    if spec.halving is None or spec.program:
        return False
    return step in rungs.up_to(step, spec.halving)
