"""Ending training when the run's budget is used up."""

import time
from typing import TYPE_CHECKING

from jobctl.core.store import requests
from jobctl.core.store.attempts import Diagnosis
from jobctl.supervisor.context import JobContext

if TYPE_CHECKING:
    from jobctl.core.state.run_state import RunState


def update_deadline(context: JobContext, run_state: "RunState") -> None:
    """Works out when this job will have used what is left of the budget."""
    from jobctl.core.state import budget  # slow to import

    budget_gpu_hours = context.spec.budget_gpu_hours
    gpus = _allocated_gpus(context, run_state) or context.shape.charged_gpus
    if not budget_gpu_hours or not gpus:
        return
    left_gpu_hours = budget_gpu_hours - budget.spent_gpu_hours(run_state) - budget.reserved_gpu_hours(run_state)
    context.budget_ends_at = time.time() + 3600 * left_gpu_hours / gpus


def _allocated_gpus(context: JobContext, run_state: "RunState") -> float:
    job_state = run_state.job_states.get(context.submission.key)
    if job_state is None:
        return 0
    return max((allocation.gpus for allocation in job_state.allocations), default=0)


def halt_if_spent(context: JobContext) -> bool:
    """Whether the budget is used up. It looks anew, since an evaluation may have ended well before its limit."""
    if not context.spec.budget_gpu_hours:
        return False
    from jobctl.core.reconcile.observe import observe_one  # slow to import
    from jobctl.core.state import budget

    run_state = observe_one(context.run)
    update_deadline(context, run_state)
    if context.budget_ends_at > time.time():
        return False
    reserved_gpu_hours = budget.reserved_gpu_hours(run_state)
    summary = f"the budget of {context.spec.budget_gpu_hours:g} GPU-hours is used up"
    if reserved_gpu_hours:
        summary += f", with {reserved_gpu_hours:.3g} held for evaluations"
    advice = f"`jobctl resume {context.run.id} budget.gpu_hours=…` goes on with a larger one"
    requests.post_halt(context.run, context.launch, Diagnosis("budget", summary, advice))
    context.say(summary)
    return True
