"""Submitting one more job of a run, at most once whoever else is trying."""

import dataclasses
import os
import re
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from jobctl.core.backends import clusters, commands, control, local, submitting
from jobctl.core.backends.submitting import Refused, Request, Sender
from jobctl.core.debug_log import passing_over
from jobctl.core.diagnosis.causes import diagnose
from jobctl.core.errors import SchedulerError
from jobctl.core.state.job_state import JobState
from jobctl.core.store import attempts, backlog, bad_nodes, claims, evaluations, jobs, requests, unsettled
from jobctl.core.store.jobs import Submission
from jobctl.core.store.run import Run
from jobctl.core.store.spec import JobSpec, Options, Shape

if TYPE_CHECKING:
    from jobctl.core.state.run_state import RunState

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
    """None if another process has claimed this job. After Refused, nothing of it is left."""
    if not claims.take(run, key):
        if not (run.jobs_dir / f"{key}.json").exists():  # else a second job would get the first one's key
            claims.release_if_abandoned(run, key)
        return None
    shape = spec.shape(evaluating=step is not None)
    backend = "local" if spec.backend == "local" else "sbatch" if send is submitting.sbatch else "submitit"
    submission = dataclasses.replace(
        jobs.new_submission(run, key, launch, backend, shape.gpus, step), amendment=amendment, cluster=spec.cluster
    )
    folder = None if step is None or step == jobs.ANY_STEP else evaluations.job_dir(run, step, key)
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
    jobs.write_submission(run, submission)
    unsettled.mark(run)
    request = request_for(run, submission, shape, after or [], secrets or {}, options or {})
    try:
        if backend == "local":
            pid = local.submit(request, jobs.log_path(run, key))
            submission = dataclasses.replace(submission, host=os.uname().nodename, pid=pid)
        else:
            submission = dataclasses.replace(submission, job_id=queue(run, request, submission, shape, send))
    except Refused:
        jobs.withdraw(run, key)
        if folder:
            folder.rmdir()
        claims.release(run, key)
        raise
    with passing_over(OSError):  # the job is queued, and is found by its name
        jobs.write_submission(run, submission)
    if requests.cancel(launch) in requests.pending(run):  # `cancel` came too early to see this job
        with clusters.on(spec.cluster):
            control.cancel([submission.job_id] if submission.job_id else [])
    return submission


def reaches(spec: JobSpec) -> bool:
    """Whether its jobs may be queued from here. Clusters that only share a home leave each other's runs alone."""
    return spec.is_sent_to_cluster or not clusters.is_other(spec.cluster)


def submit_training(run_state: "RunState") -> None:
    """The next job of a run that nobody attends. Raises SchedulerError only where SLURM is silent."""
    run, launch = run_state.facts.run, run_state.facts.launch
    try:
        submit(run, launch, run_state.facts.spec, jobs.next_key(run_state.facts.jobs, None))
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
    """Only ids that squeue has just shown under our own names, and never the user's own allocation."""
    own = [each for each in job_states if each.job.submission.backend != "allocation"]
    for each in own:
        local.cancel(each.job.submission)
    for cluster in {each.job.submission.cluster for each in own if each.row}:
        rows = [each.row for each in own if each.row and each.job.submission.cluster == cluster]
        with clusters.on(cluster):
            control.cancel([row.allocation.job_id for row in rows if row.allocation.job_id])


def release_failed_launches(run: Run, job_states: list[JobState]) -> bool:
    """Only a few times for each job, since a failed launch may drain its node."""
    released = False
    for each in job_states:
        if not (each.row and each.row.failed_to_launch and each.row.allocation.job_id):
            continue
        if any(claims.take(run, f"release-{each.job.key}-{turn}") for turn in range(_MOST_RELEASES)):
            with clusters.on(each.job.submission.cluster):
                control.release(each.row.allocation.job_id)
            released = True
    return released


def excluded_nodes(run: Run, shape: Shape) -> list[str]:
    """The user's own list and the bad nodes, unless the job could then never start. Empty if none are bad."""
    bad = {fact.node for fact in bad_nodes.to_avoid(run)}
    if not bad:
        return []
    try:
        partition = shape.sbatch.get("partition")
        usable = control.usable_nodes(partition if isinstance(partition, str) else None)
    except SchedulerError:
        return []
    if not bad & usable or len(usable - bad) < shape.nodes + shape.service_nodes:
        return []
    excluded = [*filter(None, [str(shape.sbatch.get("exclude", ""))]), *sorted(bad & usable)]
    return excluded if _could_start(shape.sbatch | {"exclude": ",".join(excluded)}) else []


def _could_start(options: Options) -> bool:
    """Too few of the other nodes may have its constraint or its GPUs, and it would then wait for ever."""
    from jobctl.core.backends import layout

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
    if submission.backend == "local":
        env = {name: value for name, value in os.environ.items() if name != "SLURM_JOB_ID"} | dict(secrets)
    else:
        env = commands.submission_environment([*shape.sbatch, *extra], secrets)
    folder = run.spec_dir(submission.launch, submission.amendment)
    script = folder / ("train.sbatch" if submission.step is None else "eval.sbatch")
    return Request(script, [str(run.dir), submission.key], shape.sbatch, extra, env)


def queue(run: Run, request: Request, submission: Submission, shape: Shape, send: Sender) -> str:
    with clusters.on(submission.cluster):
        if commands.target.get():  # which submitit cannot be told
            send = submitting.sbatch
        return _queue(run, request, submission, shape, send)


def _queue(run: Run, request: Request, submission: Submission, shape: Shape, send: Sender) -> str:
    if excluded := excluded_nodes(run, shape):
        careful = dataclasses.replace(request, extra=request.extra | {"exclude": ",".join(excluded)})
        try:
            return submitting.submit(careful, submission, send)
        except Refused as refusal:
            if "node" not in refusal.words.lower():
                raise
    return submitting.submit(request, submission, send)
