"""What is left of a run's budget."""

from jobctl.core.state.run_state import RunState
from jobctl.core.store.spec import Shape
from jobctl.core.units import parse_duration_s


def spent_gpu_hours(run_state: RunState) -> float:
    return sum(job.gpu_hours for job in run_state.job_states.values())


def at_its_limit_gpu_hours(shape: Shape | None) -> float:
    return shape.charged_gpus * parse_duration_s(str(shape.sbatch.get("time", 0))) / 3600 if shape else 0.0


def held_by_jobs_gpu_hours(run_state: RunState) -> float:
    """An evaluation that has not ended may still take all of its time limit."""
    whole = at_its_limit_gpu_hours(run_state.facts.spec.eval)
    jobs = [each for each in run_state.live_jobs if each.job.submission.step is not None and not each.job.collects]
    return sum(max(0, whole - each.gpu_hours) for each in jobs if not (each.job.stays and each.job.stays[-1].ended))


def reserved_gpu_hours(run_state: RunState) -> float:
    unsubmitted = len(run_state.evaluations.unsubmitted) * at_its_limit_gpu_hours(run_state.facts.spec.eval)
    return held_by_jobs_gpu_hours(run_state) + unsubmitted
