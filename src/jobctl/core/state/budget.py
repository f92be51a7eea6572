"""What is left of a run's budget."""

import math

from jobctl.core.state.run_state import RunState
from jobctl.core.store.spec import Shape
from jobctl.core.units import gpu_hours, parse_duration_s


def spent_gpu_hours(run_state: RunState) -> float:
    return sum(job_state.gpu_hours for job_state in run_state.job_states.values())


def at_its_limit_gpu_hours(shape: Shape | None) -> float:
    """The cost of a job of this shape that takes all of its time limit."""
    if shape is None:
        return 0.0
    limit_s = parse_duration_s(str(shape.sbatch.get("time", 0)))
    return gpu_hours(shape.charged_gpus, limit_s)


def held_by_jobs_gpu_hours(run_state: RunState) -> float:
    """What the evaluation jobs that have not ended may still spend before their time limits."""
    most_gpu_hours = at_its_limit_gpu_hours(run_state.facts.spec.eval)
    held_gpu_hours = 0.0
    for job_state in run_state.live_jobs:
        job = job_state.job
        if job.is_training or job.collects or job.supervisor_has_ended:
            continue
        held_gpu_hours += max(0, most_gpu_hours - job_state.gpu_hours)
    return held_gpu_hours


def reserved_gpu_hours(run_state: RunState) -> float:
    """The most that the outstanding evaluations may still spend, with or without a job so far."""
    each_gpu_hours = at_its_limit_gpu_hours(run_state.facts.spec.eval)
    return held_by_jobs_gpu_hours(run_state) + len(run_state.evaluations.unsubmitted) * each_gpu_hours


def left_for_new_jobs_gpu_hours(run_state: RunState) -> float:
    """Infinite for a run without a budget."""
    budget_gpu_hours = run_state.facts.spec.budget_gpu_hours or math.inf
    return budget_gpu_hours - spent_gpu_hours(run_state) - held_by_jobs_gpu_hours(run_state)
