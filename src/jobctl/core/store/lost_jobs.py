"""Jobs whose own record is lost, made out again from the traces that they left. Their hours must still count."""

from dataclasses import replace

from jobctl.core.store import groups, jobs
from jobctl.core.store.facts import Facts
from jobctl.core.store.jobs import Submission
from jobctl.core.store.run import Run


def rebuild_submissions(facts: Facts) -> list[Submission]:
    job_ids = _traced_job_ids(facts)
    lost_keys = job_ids.keys() - {job.key for job in facts.jobs}
    return [_rebuild(facts, key, job_ids[key]) for key in sorted(lost_keys)]


def _traced_job_ids(facts: Facts) -> dict[str, str | None]:
    """The key of each job that the run is known to have had, with its id if that is known too."""
    job_ids: dict[str, str | None] = dict.fromkeys(jobs.file_names_by_key(facts.run))
    for attempt in facts.attempts:
        job_ids[attempt.job_key] = attempt.job_id
    for evaluation in facts.evaluations:
        if evaluation.result and evaluation.job_key:
            job_ids.setdefault(evaluation.taken_by or evaluation.job_key, evaluation.result.job_id)
    return {key: job_id for key, job_id in job_ids.items() if jobs.KEY.fullmatch(key)}


def _rebuild(facts: Facts, key: str, job_id: str | None) -> Submission:
    run = facts.run
    step = jobs.step_of(key)
    attempt = next((attempt for attempt in facts.attempts if attempt.job_key == key), None)
    if attempt:
        launch = attempt.launch
        gpus = attempt.gpus
    elif jobs.is_preparing(key):
        launch = jobs.number_of(key)
        gpus = 0
    else:
        launch = facts.launch
        gpus = facts.spec.shape(evaluating=step is not None).gpus
    submission = jobs.new_submission(run, key, launch, facts.spec.backend, gpus, step)
    job = jobs.with_history(run, replace(submission, job_id=job_id))
    submitted_at = run.identity.created_at
    if job.clocks:
        submitted_at = job.clocks[0].started_at
    return replace(
        submission,
        user=run.identity.user,
        submitted_at=submitted_at,
        job_id=job.job_id,
        array=_name_of_array(run, job.job_id),
        cluster=facts.spec.cluster,
        is_rebuilt=True,
    )


def _name_of_array(run: Run, job_id: str | None) -> str | None:
    if not job_id or "_" not in job_id:
        return None
    group = groups.group_of(run)
    if group is None:
        return None
    for array in group.arrays():
        if job_id.startswith(f"{array.job_id}_"):
            return array.name
    return None
