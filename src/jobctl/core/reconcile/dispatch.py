"""Submitting one more job of a run, at most once whoever else is trying."""

import dataclasses
import re
import time
from collections.abc import Mapping

from jobctl.core.backends import clusters, control, submitting
from jobctl.core.backends.backend import BACKENDS, LOCAL, SBATCH, SUBMITIT, Backend, LiveJob, backend_of
from jobctl.core.backends.submitting import Refused, Request, Sender
from jobctl.core.debug_log import passing_over
from jobctl.core.diagnosis.causes import diagnose
from jobctl.core.errors import SchedulerError
from jobctl.core.state.job_state import JobState
from jobctl.core.state.run_state import RunState
from jobctl.core.store import attempts, backlog, bad_nodes, claims, evaluations, jobs, requests, unsettled
from jobctl.core.store.jobs import Submission
from jobctl.core.store.run import Run
from jobctl.core.store.spec import JobSpec, Options, Shape

_MOST_RELEASES = 3


def submit(
    run: Run,
    launch: int,
    spec: JobSpec,
    key: str,
    *,
    step: int | None = None,
    amendment: int = 0,
    after: list[str] | None = None,
    secrets: Mapping[str, str] | None = None,
    options: Options | None = None,
    send: Sender = submitting.sbatch,
) -> Submission | None:
    """Sends one job. None if another process has claimed it. After Refused, nothing of it is left."""
    if not claims.take(run, key):
        if not jobs.has_submission(run, key):  # else a second job would get the first one's key
            claims.release_if_abandoned(run, key)
        return None
    shape = spec.shape(evaluating=step is not None)
    if spec.prepare and jobs.is_preparing(key):
        shape = spec.prepare
    backend = _backend_of_new_job(spec, send)
    submission = jobs.new_submission(run, key, launch, backend.name, shape.gpus, step)
    submission = dataclasses.replace(submission, amendment=amendment, cluster=spec.cluster)
    evaluation_dir = None
    if step is not None and step != jobs.ANY_STEP:
        evaluation_dir = evaluations.job_dir(run, step, key)
        evaluation_dir.mkdir(parents=True, exist_ok=True)
    jobs.write_submission(run, submission)
    unsettled.mark(run)
    request = request_for(run, submission, shape, after or [], secrets or {}, options or {})
    try:
        submission = backend.send(run, submission, request, send)
    except Refused:
        jobs.withdraw(run, key)
        if evaluation_dir:
            evaluation_dir.rmdir()
        claims.release(run, key)
        raise
    with passing_over(OSError):  # the job is queued, and is found by its name
        jobs.write_submission(run, submission)
    # `cancel` may have come too early to see this job. One that is not queued sees the request as it starts.
    if submission.job_id and requests.is_cancelled(run, launch):
        backend.cancel([LiveJob(submission, submission.job_id)])
    return submission


def _backend_of_new_job(spec: JobSpec, send: Sender) -> Backend:
    """Whatever sent a run's first job to SLURM, a later one goes through sbatch unless its caller has a sender."""
    if not backend_of(spec).uses_slurm:
        return LOCAL
    if send is submitting.sbatch:
        return SBATCH
    return SUBMITIT


def reaches(spec: JobSpec) -> bool:
    """Whether its jobs may be queued from here. Clusters that only share a home leave each other's runs alone."""
    return spec.is_sent_to_cluster or not clusters.is_other(spec.cluster)


def submit_training(run_state: RunState, after: list[str] | None = None) -> None:
    """The next job of a run that nobody attends. Raises SchedulerError only where SLURM is silent."""
    run = run_state.facts.run
    launch = run_state.facts.launch
    try:
        submit(run, launch, run_state.facts.spec, jobs.next_key(run_state.facts.jobs, None), after=after)
    except Refused as refusal:
        if not refusal.temporary:
            fail_as_refused(run, launch, refusal)
            return
        backlog.add(run)
        if not refusal.is_about_count:
            raise


def fail_as_refused(run: Run, launch: int, refusal: Refused) -> None:
    why = diagnose("config_mismatch", f"SLURM refused it: {refusal.words}")
    attempts.write_outcome(run, launch, attempts.Outcome("failed", time.time(), why))


def cancel(job_states: list[JobState]) -> None:
    """Cancels only by ids that squeue has just shown under our own names."""
    for backend in BACKENDS.values():  # the local one first, which SLURM's silence cannot stop
        backend.cancel([_as_live_job(job_state) for job_state in job_states if job_state.backend is backend])


def _as_live_job(job_state: JobState) -> LiveJob:
    if job_state.row is None:
        return LiveJob(job_state.job.submission, None)
    return LiveJob(job_state.job.submission, job_state.row.allocation.job_id)


def release_failed_launches(run: Run, job_states: list[JobState]) -> bool:
    """Releases the jobs that a node could not start. Returns whether there were any."""
    has_released = False
    for job_state in job_states:
        row = job_state.row
        if row is None or not row.failed_to_launch or not row.allocation.job_id:
            continue
        if _claim_release(run, job_state.job.key):
            with clusters.on(job_state.job.submission.cluster):
                control.release(row.allocation.job_id)
            has_released = True
    return has_released


def _claim_release(run: Run, job_key: str) -> bool:
    """Succeeds only a few times for each job, since a failed launch may drain its node."""
    for turn in range(_MOST_RELEASES):
        if claims.take(run, f"release-{job_key}-{turn}"):
            return True
    return False


def excluded_nodes(run: Run, shape: Shape) -> list[str]:
    """The user's own list and the bad nodes, unless the job could then never start. Empty if none are bad."""
    bad = {bad_node.node for bad_node in bad_nodes.to_avoid(run)}
    if not bad:
        return []
    partition = shape.sbatch.get("partition")
    if not isinstance(partition, str):
        partition = None
    try:
        usable = control.usable_nodes(partition)
    except SchedulerError:
        return []
    excluded = sorted(bad & usable)
    leaves_enough = len(usable - bad) >= shape.nodes + shape.service_nodes
    if not excluded or not leaves_enough:
        return []
    users_own = str(shape.sbatch.get("exclude", ""))
    if users_own:
        excluded.insert(0, users_own)
    if not _could_start(shape.sbatch | {"exclude": ",".join(excluded)}):
        return []
    return excluded


def _could_start(options: Options) -> bool:
    """Too few of the other nodes may have its constraint or its GPUs, and it would then wait for ever."""
    from jobctl.core.backends import layout  # slow to load, and needed only after a node has failed

    try:
        layout.forecast(options)
    except SchedulerError as error:
        return not re.search(r"node|constraint|feature", str(error), re.I)
    return True


def request_for(
    run: Run, submission: Submission, shape: Shape, after: list[str], secrets: Mapping[str, str], options: Options
) -> Request:
    extra: Options = {name: value for name, value in shape.sbatch.items() if not submitting.fits_in_script(value)}
    extra |= {
        "job-name": submission.name,
        "chdir": str(run.dir),
        "output": submitting.output_pattern(jobs.log_path(run, submission.key)),
        **options,
    }
    if after:
        extra["dependency"] = f"afterany:{':'.join(after)}"
    backend = backend_of(submission)
    avoided_nodes = []
    if backend.uses_slurm:
        with clusters.on(submission.cluster):
            avoided_nodes = excluded_nodes(run, shape)
    script = run.batch_script(submission.launch, submission.amendment, evaluating=submission.step is not None)
    if submission.prepares:
        script = run.preparing_script(submission.launch)
    return Request(
        script=script,
        args=[str(run.dir), submission.key],
        in_script=shape.sbatch,
        extra=extra,
        env=backend.environment([*shape.sbatch, *extra], secrets),
        avoided_nodes=avoided_nodes,
    )
