"""How long before the time limit to ask for a save."""

from jobctl.core.store.attempts import Progress

# To end the ranks and requeue, while the job is still ours.
LAST_CALL_S = 4.0


def lead_s(limit_s: float, asked_s: float | None, progress: Progress | None) -> float:
    """Twice what finishing a step and saving has been seen to take, and no less than the user asked."""
    step_s = 0.0
    if progress and progress.step_s:
        step_s = progress.step_s
    needed_s = _time_to_save_s(limit_s, asked_s, progress) + 2 * step_s
    least_s = min(asked_s or 0, limit_s / 2)
    return min(max(needed_s, least_s), 0.8 * limit_s)


def _time_to_save_s(limit_s: float, asked_s: float | None, progress: Progress | None) -> float:
    if progress is None or progress.save_s is None:  # no save has been timed
        if asked_s:
            return 0.0
        return min(600, limit_s / 4)
    measured_s = 2 * progress.save_s + (progress.evaluate_s or 0) + LAST_CALL_S
    # A shared file system can be far slower than it was last time, and long jobs can afford a margin.
    margin_s = min(120, limit_s / 20)
    return max(measured_s, margin_s)
