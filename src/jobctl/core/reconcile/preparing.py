"""Queueing the job that prepares a run's data. Training waits for it to end, and then does whatever it has left."""

import time
from collections.abc import Mapping, Sequence

from jobctl.core.backends.submitting import Refused, Unanswered
from jobctl.core.debug_log import passing_over
from jobctl.core.errors import Damaged, SchedulerError
from jobctl.core.reconcile import dispatch
from jobctl.core.reconcile.observe import observe, observe_one
from jobctl.core.store import attempts, checkpoints, claims, files, groups, jobs, preparation
from jobctl.core.store import spec as specs
from jobctl.core.store.attempts import Diagnosis, Outcome
from jobctl.core.store.groups import GroupDir
from jobctl.core.store.run import Run
from jobctl.core.store.spec import JobSpec


def queue(
    run: Run, launch: int, spec: JobSpec, after: Sequence[str] = (), secrets: Mapping[str, str] | None = None
) -> list[str]:
    """The ids of the jobs that training must wait for: none, or one. A lasting refusal is raised."""
    if spec.prepare is None:
        return []
    key = jobs.preparing_key(launch)
    if jobs.has_submission(run, key):
        return _live_job_ids([run])
    has_its_data = checkpoints.latest_resumable(run) is not None and run.data_dir.is_dir()
    if has_its_data:
        return []
    try:
        submission = dispatch.submit(run, launch, spec, key, after=list(after), secrets=secrets)
    except Refused as refusal:
        if refusal.temporary:  # as under a submit limit, where training needs the place more
            return []
        raise
    except Unanswered:  # if it starts after all, it works beside training
        return []
    if submission is None or submission.job_id is None:
        return []
    return [submission.job_id]


def queue_for_sweep(group: GroupDir, runs: list[Run], secrets: Mapping[str, str]) -> list[str]:
    """As `queue`, for the runs of an array. The first run with each kind of data gets the job, for all of them."""
    first_by_data = _by_data(runs)
    if not first_by_data:
        return []
    with_a_job = [run for run in group.runs() if jobs.has_submission(run, jobs.preparing_key(1))]
    # The job of a run that has ended may have failed, and what it made may have been cleaned away.
    served = _by_data([run_state.facts.run for run_state in observe(with_a_job) if not run_state.has_ended])
    job_ids = _live_job_ids([run for data, (run, _) in served.items() if data in first_by_data])
    for data, (run, spec) in first_by_data.items():
        if data not in served:
            job_ids += queue(run, 1, spec, secrets=secrets)
    return job_ids


def _by_data(runs: list[Run]) -> dict[str, tuple[Run, JobSpec]]:
    """The first run with each kind of large data."""
    first_by_data: dict[str, tuple[Run, JobSpec]] = {}
    for run in runs:
        if not run.preparing_script(1).exists():  # which saves reading the specs of a large sweep
            continue
        with passing_over(Damaged, *files.MISREAD):  # it must not hold up the others
            spec = specs.read(run, 1)
            first_by_data.setdefault(preparation.data_of(spec), (run, spec))
    return first_by_data


def _live_job_ids(runs: list[Run]) -> list[str]:
    job_ids = []
    for run_state in observe(runs):
        job_ids += [live.job_id for live in run_state.live_jobs if live.job.submission.prepares and live.job_id]
    return job_ids


def withdraw(run: Run, launch: int) -> None:
    """Cancels and forgets the job of a launch whose training SLURM has refused."""
    key = jobs.preparing_key(launch)
    if not jobs.has_submission(run, key):
        return
    with passing_over(SchedulerError):
        dispatch.cancel([live for live in observe_one(run).live_jobs if live.job.key == key])
    jobs.withdraw(run, key)
    claims.release(run, key)


def fail_those_served(run: Run, why: Diagnosis) -> None:
    """Ends the runs of its sweep that wait for the same data, which would take GPUs only to meet the same fault."""
    group = groups.group_of(run)
    if group is None or group.identity.kind != groups.SWEEP:
        return
    data = preparation.data_of(specs.read(run, 1))
    served = []
    for run_state in observe([other for other in group.runs() if other.id != run.id]):
        facts = run_state.facts
        is_waiting = run_state.training.state == "pending" and facts.launch == 1 and not facts.attempts
        if is_waiting and facts.spec.prepare and preparation.data_of(facts.spec) == data:
            served.append(run_state)
    evidence = [f"run {run.id} prepared this run's data too, and `jobctl logs {run.id}` shows it", *why.evidence]
    theirs = Diagnosis(why.cause, why.summary, why.advice, evidence)
    live_jobs = []
    for run_state in served:
        attempts.write_outcome(run_state.facts.run, 1, Outcome("failed", time.time(), theirs))
        live_jobs += run_state.live_jobs
    with passing_over(SchedulerError):  # such a job exits at once if it does start
        dispatch.cancel(live_jobs)
