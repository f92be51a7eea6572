"""A run's energy, from what its attempts have recorded."""

from jobctl.core.backends.queries import gpu_type_in
from jobctl.core.state import energy
from jobctl.core.state.energy import Energy, Use
from jobctl.core.state.job_state import JobState
from jobctl.core.state.run_state import RunState
from jobctl.core.store import attempts, files
from jobctl.core.store.jobs import Allocation

_ROUNDING_S = 1  # SLURM's times are whole seconds


def of_run(run_state: RunState) -> Energy | None:
    tally = energy.Tally()
    for job in run_state.job_states.values():
        for allocation in job.allocations:
            tally.add(of_allocation(run_state, job, allocation))
    return tally.total()


def of_allocation(run_state: RunState, job: JobState, allocation: Allocation) -> Use:
    facts = run_state.facts
    asked_type = facts.spec.shape(evaluating=not job.job.is_training).gpu_type
    gpu_name = gpu_type_in(allocation.tres) or asked_type or ""
    measured_j = 0.0
    measured_gpu_s = 0.0
    for attempt in facts.attempts:
        if attempt.job_key != job.job.key or not _began_within(attempt, allocation):
            continue
        device = files.read_mapping(facts.run.device_file(attempt.number)).get("name")
        if device and device != "cpu":
            gpu_name = device
        usage = attempts.read_usage(facts.run, attempt.number)
        if usage:
            measured_j += usage.gpu_energy_j
            measured_gpu_s += usage.gpu_energy_s
    gpu_s = allocation.gpus * allocation.elapsed_s
    return energy.use_of(gpu_s, gpu_name, measured_j, measured_gpu_s, facts.spec.site.co2e_g_per_kwh)


def _began_within(attempt: attempts.Attempt, allocation: Allocation) -> bool:
    if allocation.started_at is None:
        return False
    return 0 <= attempt.started_at - allocation.started_at <= allocation.elapsed_s + _ROUNDING_S
