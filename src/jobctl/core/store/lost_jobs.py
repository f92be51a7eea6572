"""Jobs whose own record is lost, made out again from the traces that they left. Their hours must still count."""

from dataclasses import replace

from jobctl.core.store import files, groups, jobs
from jobctl.core.store.facts import Facts
from jobctl.core.store.jobs import Submission


def find(facts: Facts) -> list[Submission]:
    known = {job.key for job in facts.jobs}
    job_ids = _traces(facts)
    return [_rebuilt(facts, key, job_ids[key]) for key in sorted(job_ids.keys() - known)]


def _traces(facts: Facts) -> dict[str, str | None]:
    """The key of each job that the run is known to have had, with its id if that is known too."""
    names = files.names_in(facts.run.jobs_dir)
    found: dict[str, str | None] = {name.partition(".")[0]: None for name in names if name.endswith(".json")}
    found |= {attempt.job_key: attempt.job_id for attempt in facts.attempts}
    for evaluation in facts.evaluations:
        if evaluation.result and evaluation.job_key:
            found.setdefault(evaluation.taken_by or evaluation.job_key, evaluation.result.job_id)
    return {key: job_id for key, job_id in found.items() if jobs.KEY.fullmatch(key)}


def _rebuilt(facts: Facts, key: str, job_id: str | None) -> Submission:
    run, step = facts.run, jobs.step_of(key)
    attempt = next((each for each in facts.attempts if each.job_key == key), None)
    gpus = attempt.gpus if attempt else facts.spec.shape(evaluating=step is not None).gpus
    submission = jobs.new_submission(
        run, key, attempt.launch if attempt else facts.launch, facts.spec.backend, gpus, step
    )
    job = jobs.with_history(run, replace(submission, job_id=job_id))
    return replace(
        submission,
        user=run.identity.user,
        submitted_at=job.stays[0].started_at if job.stays else run.identity.created_at,
        job_id=job.job_id,
        array=_name_of_array(facts, job.job_id or ""),
        cluster=facts.spec.cluster,
        is_rebuilt=True,
    )


def _name_of_array(facts: Facts, job_id: str) -> str | None:
    group = groups.of(facts.run) if "_" in job_id else None
    arrays = group.arrays() if group else []
    return next((array.name for array in arrays if job_id.startswith(f"{array.job_id}_")), None)
