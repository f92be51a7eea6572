"""How long before the time limit to ask for a save."""

from jobctl.core.store.attempts import Progress

# To end the ranks and requeue, while the job is still ours.
LAST_CALL_S = 4.0


def lead_s(limit_s: float, asked_s: float | None, progress: Progress | None) -> float:
    """Twice what finishing a step and saving has been seen to take, and no less than the user asked."""
    step_s = (progress and progress.step_s) or 0.0
    if progress is None or progress.save_s is None:
        needed_s = 0.0 if asked_s else min(600, limit_s / 4)
    else:
        # A shared file system can be far slower than it was last time, and long jobs can afford a margin.
        needed_s = max(2 * progress.save_s + (progress.evaluate_s or 0) + LAST_CALL_S, min(120, limit_s / 20))
    return min(max(needed_s + 2 * step_s, min(asked_s or 0, limit_s / 2)), 0.8 * limit_s)
