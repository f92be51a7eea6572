"""Ending training when the run's budget is used up."""

import time
from typing import TYPE_CHECKING

from jobctl.core.store import requests
from jobctl.core.store.attempts import Diagnosis
from jobctl.supervisor.post import Post

if TYPE_CHECKING:
    from jobctl.core.state.view import View


def reckon(post: Post, view: "View") -> None:
    """Works out when this job will have used what is left."""
    from jobctl.core.state import budget

    own = view.standings.get(post.submission.key)
    allocated = max((each.gpus for each in own.allocations), default=0) if own else 0
    gpus = allocated or post.shape.charged_gpus
    if post.spec.budget_gpu_hours and gpus:
        left = post.spec.budget_gpu_hours - budget.spent_gpu_hours(view) - budget.reserved_gpu_hours(view)
        post.budget_ends_at = time.time() + 3600 * left / gpus


def halt_if_spent(post: Post) -> bool:
    """With a fresh look, since an evaluation may have ended well before its limit."""
    if not post.spec.budget_gpu_hours:
        return False
    from jobctl.core.reconcile.observe import observe_one
    from jobctl.core.state import budget

    view = observe_one(post.run)
    reckon(post, view)
    if post.budget_ends_at > time.time():
        return False
    held = budget.reserved_gpu_hours(view)
    summary = f"the budget of {post.spec.budget_gpu_hours:g} GPU-hours is used up"
    summary += f", with {held:.3g} held for evaluations" if held else ""
    advice = f"`jobctl resume {post.run.id} budget.gpu_hours=…` goes on with a larger one"
    requests.post_halt(post.run, post.launch, Diagnosis("budget", summary, advice))
    post.say(summary)
    return True
