"""One run in a line."""

from dataclasses import dataclass

from jobctl.core.state.run_state import RunState
from jobctl.core.store import jobs, requests
from jobctl.core.store.attempts import Diagnosis
from jobctl.core.units import counted, iso_time

_SLOWDOWN = 2
_FALLEN, _TELLING_EVALUATIONS = 0.9, 3


@dataclass(frozen=True)
class GpuHours:
    total: float
    train: float
    eval: float


@dataclass(frozen=True)
class RunStatus:
    id: str
    name: str
    dir: str
    user: str
    created_at: str | None
    state: str
    reason: str | None
    cause: str | None
    settled: bool
    stale: bool  # SLURM did not answer, so this is the last known state
    job_id: str | None
    expected_start: str | None
    step: int | None
    max_steps: int | None
    loss: float | None
    time_left_s: float | None  # of training, at its present pace
    evaluations_left: int
    gpu_hours: GpuHours
    gpu_hours_source: str  # slurm | clock | mixed
    warnings: list[str]
    group: str | None  # the id of its sweep or pipeline


def of(run_state: RunState) -> RunStatus:
    facts, training = run_state.facts, run_state.training
    progress, job, diagnosis = facts.progress, training.job, diagnosis_of(run_state)
    row = job.row if job else None
    time_left_s = None
    if training.state == "running" and progress and progress.max_steps and progress.step_s:
        time_left_s = max(0, progress.max_steps - progress.step) * progress.step_s
    return RunStatus(
        id=facts.run.id,
        name=facts.run.identity.name,
        dir=str(facts.run.dir),
        user=facts.run.identity.user,
        created_at=iso_time(facts.run.identity.created_at),
        state=training.state,
        reason=diagnosis.summary
        if diagnosis and diagnosis is not training.diagnosis
        else training.reason or _early_end(run_state),
        cause=diagnosis.cause if diagnosis and training.state != "pending" else None,
        settled=run_state.settled,
        stale=run_state.staleness is not None,
        job_id=job.job_id if job else None,
        expected_start=iso_time(row.allocation.started_at)
        if row and row.state == training.state.upper() == "PENDING"
        else None,
        step=progress.step if progress else None,
        max_steps=progress.max_steps if progress else None,
        loss=progress.loss if progress else None,
        time_left_s=time_left_s,
        evaluations_left=len(run_state.evaluations.outstanding),
        gpu_hours=gpu_hours_of(run_state),
        gpu_hours_source=source_of([each for job in run_state.job_states.values() for each in job.allocations]),
        warnings=_warnings(run_state),
        group=facts.run.group_id,
    )


def gpu_hours_of(run_state: RunState) -> GpuHours:
    train = sum(job.gpu_hours for job in run_state.job_states.values() if job.job.submission.step is None)
    evaluation = sum(job.gpu_hours for job in run_state.job_states.values() if job.job.submission.step is not None)
    return GpuHours(train + evaluation, train, evaluation)


def source_of(allocations: list[jobs.Allocation]) -> str:
    by_clock = [each.source == "clock" for each in allocations]
    return "slurm" if not any(by_clock) else "clock" if all(by_clock) else "mixed"


def diagnosis_of(run_state: RunState) -> Diagnosis | None:
    """Where no supervisor had the last word, the job's own log may know more than SLURM."""
    training = run_state.training
    diagnosis = training.diagnosis
    if run_state.facts.outcome or training.state != "failed" or diagnosis is None or training.job is None:
        return diagnosis
    from jobctl.core.diagnosis import first_cause  # its patterns are slow to compile, and seldom needed

    log = jobs.log_path(run_state.facts.run, training.job.job.key)
    evidence = [*diagnosis.evidence, *first_cause.last_lines(log)]
    if not training.job.job.stays and (clue := first_cause.in_tail(log)):
        summary, advice = clue.stated or diagnosis.summary, diagnosis.advice
        return Diagnosis(clue.cause, summary, advice, evidence)
    return Diagnosis(diagnosis.cause, diagnosis.summary, diagnosis.advice, evidence)


def _early_end(run_state: RunState) -> str | None:
    facts, progress = run_state.facts, run_state.facts.progress
    short = progress and progress.max_steps and progress.step < progress.max_steps
    if (
        run_state.training.state == "completed"
        and short
        and facts.ranking
        and requests.enough(facts.launch) in facts.requests
    ):
        return f"stopped early, since {facts.ranking.best} no longer improved"
    return None


def _learning_warnings(run_state: RunState) -> list[str]:
    progress, ranking = run_state.facts.progress, run_state.facts.ranking
    found = list(progress.warnings) if progress else []
    done = [each.metrics for each in run_state.evaluations.all if each.state == "completed"]
    if ranking is None or not done:
        return found
    if not any(name == ranking.best or name.startswith(f"{ranking.best}/") for metrics in done for name in metrics):
        return [*found, f"no evaluation gave {ranking.best}; choose the best by `jobctl eval RUN evaluation.best=…`"]
    scores = [score for metrics in done if (score := ranking.score_in(metrics)) is not None]
    first, now = (progress.first_loss, progress.loss) if progress else (None, None)
    falls = first is not None and now is not None and now < _FALLEN * first
    if falls and len(scores) >= _TELLING_EVALUATIONS and ranking.waited(scores) == len(scores) - 1:
        found.append(
            f"the loss falls, but {ranking.best} has not improved in {len(scores)} evaluations: the model overfits, "
            "or training and evaluation differ in their data, template or end token"
        )
    return found


def _warnings(run_state: RunState) -> list[str]:
    found = _learning_warnings(run_state)
    lost = [job.key for job in run_state.facts.jobs if job.submission.is_rebuilt]
    if lost:
        found.append(f"damaged: jobs/{lost[0]}.json is lost, so that job's hours come from its other traces")
    if run_state.training.state == "running":
        found += [attempt.warning for attempt in run_state.facts.attempts[-1:] if attempt.warning]
    if run_state.staleness:
        found.append(f"last known state; SLURM does not answer: {run_state.staleness}")
    progress = run_state.facts.progress
    pace = progress and progress.step_s and progress.usual_step_s and (progress.step_s, progress.usual_step_s)
    if run_state.training.state == "running" and pace and pace[0] > _SLOWDOWN * pace[1]:
        found.append(f"slow: a step takes {pace[0]:.3g} s, against {pace[1]:.3g} s earlier")
    if run_state.evaluations.unsubmitted and not run_state.live_jobs:
        found.append("evaluations wait to be submitted; `jobctl eval` or `jobctl wait` does it")
    if (
        run_state.facts.spec.publishing
        and run_state.settled
        and run_state.model_dir
        and not run_state.facts.run.publication(run_state.facts.launch).exists()
    ):
        found.append("the model is not on the hub yet; `jobctl publish` pushes it")
    if failed := sum(each.state == "failed" for each in run_state.evaluations.all):
        found.append(f"{counted(failed, 'evaluation')} failed; `jobctl eval` tries again")
    return found
