"""What is saved and evaluated after a step."""

import math

from jobctl.core.store import rungs
from jobctl.core.store.checkpoints import Checkpoint
from jobctl.core.store.spec import Interval, JobSpec
from jobctl.ranks.session.context import Verdict


def checkpoint_after(
    step: int, max_steps: int, ends_epoch: bool, verdict: Verdict, spec: JobSpec, launch: int
) -> Checkpoint | None:
    def due(interval: Interval) -> bool:
        steps = interval.steps or 0
        every = math.ceil(steps * max_steps) if steps < 1 else int(steps)
        return (interval.epoch and ends_epoch) or (every > 0 and step % every == 0)

    saving, evaluating = spec.saving, spec.evaluating
    last = step >= max_steps or verdict.enough
    milestone = due(Interval(saving.milestone_steps))
    wanted = last or verdict.by_user or due(saving.every)
    evaluate = evaluating is not None and (last or (due(evaluating.every) if evaluating.every else wanted or milestone))
    rung = spec.halving is not None and not (last or spec.program) and step in rungs.up_to(step, spec.halving)
    if not (wanted or milestone or evaluate or rung or verdict.save):
        return None
    resumable = verdict.save or ((wanted or rung) and not saving.weights_only)
    # A rung is evaluated inside the job, since the run would train on while a job of its own waited.
    evaluate &= not (rung and evaluating and evaluating.in_own_job)
    return Checkpoint(step, launch, spec.train.ranks, resumable, wanted, evaluate, milestone, last, rung=rung)
