"""Ending training when the run's budget is used up."""

import time
from typing import TYPE_CHECKING

from jobctl.core.store import requests
from jobctl.core.store.attempts import Diagnosis
from jobctl.supervisor.context import JobContext

if TYPE_CHECKING:
    from jobctl.core.state.run_state import RunState


def update_deadline(context: JobContext, run_state: "RunState") -> None:
    """Works out when this job will have used what is left."""
    from jobctl.core.state import budget

    own = run_state.job_states.get(context.submission.key)
    allocated = max((each.gpus for each in own.allocations), default=0) if own else 0
    gpus = allocated or context.shape.charged_gpus
    if context.spec.budget_gpu_hours and gpus:
        left = context.spec.budget_gpu_hours - budget.spent_gpu_hours(run_state) - budget.reserved_gpu_hours(run_state)
        context.budget_ends_at = time.time() + 3600 * left / gpus


def halt_if_spent(context: JobContext) -> bool:
    """With a fresh look, since an evaluation may have ended well before its limit."""
    if not context.spec.budget_gpu_hours:
        return False
    from jobctl.core.reconcile.observe import observe_one
    from jobctl.core.state import budget

    run_state = observe_one(context.run)
    update_deadline(context, run_state)
    if context.budget_ends_at > time.time():
        return False
    held = budget.reserved_gpu_hours(run_state)
    summary = f"the budget of {context.spec.budget_gpu_hours:g} GPU-hours is used up"
    summary += f", with {held:.3g} held for evaluations" if held else ""
    advice = f"`jobctl resume {context.run.id} budget.gpu_hours=…` goes on with a larger one"
    requests.post_halt(context.run, context.launch, Diagnosis("budget", summary, advice))
    context.say(summary)
    return True
