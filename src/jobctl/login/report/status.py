"""One run in a line."""

from dataclasses import dataclass

from jobctl.core.state.evaluating import Evaluation
from jobctl.core.state.job_state import JobState
from jobctl.core.state.run_state import RunState
from jobctl.core.store import attempts, jobs, requests, tags
from jobctl.core.store.attempts import Diagnosis
from jobctl.core.store.evaluations import Ranking
from jobctl.core.units import counted, iso_time
from jobctl.login.report.attaching import why_not_attached

_SLOWDOWN = 2  # steps that take this many times as long as earlier get a warning
_FALLEN_LOSS_SHARE = 0.9  # of the first loss
_EVALUATIONS_TO_JUDGE = 3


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
    not_attached: str | None  # why a program of the user's reports no steps
    tags: list[str]
    note: str | None
    starting: str | None  # what a running attempt does before its first step ends


def summarise(run_state: RunState) -> RunStatus:
    run = run_state.facts.run
    progress = run_state.facts.progress
    training = run_state.training
    diagnosis = diagnosis_of(run_state)
    tag_edits = tags.read(run)
    cause = None
    if diagnosis and training.state != "pending":
        cause = diagnosis.cause
    return RunStatus(
        id=run.id,
        name=run.identity.name,
        dir=str(run.dir),
        user=run.identity.user,
        created_at=iso_time(run.identity.created_at),
        state=training.state,
        reason=_reason(run_state, diagnosis),
        cause=cause,
        settled=run_state.settled,
        stale=run_state.staleness is not None,
        job_id=training.job.job_id if training.job else None,
        expected_start=_expected_start(run_state),
        step=progress.step if progress else None,
        max_steps=progress.max_steps if progress else None,
        loss=progress.loss if progress else None,
        time_left_s=_time_left_s(run_state),
        evaluations_left=len(run_state.evaluations.outstanding),
        gpu_hours=_gpu_hours(run_state),
        gpu_hours_source=_gpu_hours_source(run_state),
        warnings=_learning_warnings(run_state) + _job_warnings(run_state) + _unfinished_work(run_state),
        group=run.group_id,
        not_attached=why_not_attached(run_state.facts),
        starting=_starting(run_state),
        tags=tag_edits.applied_to(run_state.facts.launch_record),
        note=tag_edits.note,
    )


def diagnosis_of(run_state: RunState) -> Diagnosis | None:
    """The run's diagnosis. Where no supervisor had the last word, the job's own log may know more than SLURM."""
    training = run_state.training
    diagnosis = training.diagnosis
    if run_state.facts.outcome or training.state != "failed" or diagnosis is None or training.job is None:
        return diagnosis
    from jobctl.core.diagnosis import first_cause  # its patterns are slow to compile, and seldom needed

    log = jobs.log_path(run_state.facts.run, training.job.job.key)
    evidence = [*diagnosis.evidence, *first_cause.last_lines(log)]
    if not training.job.job.clocks:  # no supervisor ever started
        clue = first_cause.in_tail(log)
        if clue:
            return Diagnosis(clue.cause, clue.stated or diagnosis.summary, diagnosis.advice, evidence)
    return Diagnosis(diagnosis.cause, diagnosis.summary, diagnosis.advice, evidence)


def is_training(job: JobState) -> bool:
    """Whether the job trains, and is not an evaluation job."""
    return job.job.submission.step is None


def metric_names(evaluations: list[Evaluation]) -> list[str]:
    """The evaluations' metrics, in the order in which they first appear."""
    metrics: dict[str, float | None] = {}
    for evaluation in evaluations:
        metrics.update(evaluation.metrics)
    return list(metrics)


def includes_metric(names: list[str], metric: str) -> bool:
    """Whether one of the names is the metric itself, or the metric on one of several sets."""
    return any(name == metric or name.startswith(f"{metric}/") for name in names)


def score_at(step: int | None, evaluations: list[Evaluation], ranking: Ranking | None) -> float | None:
    if ranking is None:
        return None
    for evaluation in evaluations:
        if evaluation.step == step:
            return ranking.score_in(evaluation.metrics)
    return None


def _reason(run_state: RunState, diagnosis: Diagnosis | None) -> str | None:
    is_from_job_log = diagnosis is not run_state.training.diagnosis
    if diagnosis and is_from_job_log:
        return diagnosis.summary
    return run_state.training.reason or _early_stop(run_state)


def _starting(run_state: RunState) -> str | None:
    facts = run_state.facts
    if run_state.training.state != "running" or not facts.attempts or facts.attempts[-1].ended_at:
        return None
    return attempts.read_activity(facts.run, facts.attempts[-1].number)


def _early_stop(run_state: RunState) -> str | None:
    facts = run_state.facts
    if run_state.training.state != "completed" or not facts.ranking:
        return None
    progress = facts.progress
    is_short = progress and progress.max_steps and progress.step < progress.max_steps
    if is_short and requests.enough(facts.launch) in facts.requests:
        return f"stopped early, since {facts.ranking.best} no longer improved"
    return None


def _expected_start(run_state: RunState) -> str | None:
    job = run_state.training.job
    if run_state.training.state == "pending" and job and job.row and job.row.state == "PENDING":
        return iso_time(job.row.allocation.started_at)
    return None


def _time_left_s(run_state: RunState) -> float | None:
    progress = run_state.facts.progress
    if run_state.training.state == "running" and progress and progress.max_steps and progress.step_s:
        return max(0, progress.max_steps - progress.step) * progress.step_s
    return None


def _gpu_hours(run_state: RunState) -> GpuHours:
    train = sum(job.gpu_hours for job in run_state.job_states.values() if is_training(job))
    evaluation = sum(job.gpu_hours for job in run_state.job_states.values() if not is_training(job))
    return GpuHours(train + evaluation, train, evaluation)


def _gpu_hours_source(run_state: RunState) -> str:
    sources: set[str] = set()
    for job in run_state.job_states.values():
        sources.update(allocation.source for allocation in job.allocations)
    if "clock" not in sources:
        return "slurm"
    if sources == {"clock"}:
        return "clock"
    return "mixed"


def _learning_warnings(run_state: RunState) -> list[str]:
    progress = run_state.facts.progress
    ranking = run_state.facts.ranking
    warnings = list(progress.warnings) if progress else []
    completed = [evaluation for evaluation in run_state.evaluations.all if evaluation.state == "completed"]
    if ranking is None or not completed:
        return warnings
    if not includes_metric(metric_names(completed), ranking.best):
        warnings.append(f"no evaluation gave {ranking.best}; choose the best by `jobctl eval RUN evaluation.best=…`")
        return warnings

    scores_or_none = [ranking.score_in(evaluation.metrics) for evaluation in completed]
    scores = [score for score in scores_or_none if score is not None]
    never_improved = (
        len(scores) >= _EVALUATIONS_TO_JUDGE and ranking.scores_since_improvement(scores) == len(scores) - 1
    )
    if never_improved and _loss_has_fallen(run_state):
        warnings.append(
            f"the training loss falls, but {ranking.best} has not improved in {len(scores)} evaluations: "
            "the model overfits, or training and evaluation differ in their data, template or end token"
        )
    return warnings


def _loss_has_fallen(run_state: RunState) -> bool:
    progress = run_state.facts.progress
    if progress is None or progress.first_loss is None or progress.loss is None:
        return False
    return progress.loss < _FALLEN_LOSS_SHARE * progress.first_loss


def _job_warnings(run_state: RunState) -> list[str]:
    facts = run_state.facts
    is_running = run_state.training.state == "running"
    warnings = []
    lost = [job.key for job in facts.jobs if job.submission.is_rebuilt]
    if lost:
        warnings.append(f"damaged: jobs/{lost[0]}.json is lost, so that job's hours come from its other traces")
    if is_running and facts.attempts and facts.attempts[-1].warning:
        warnings.append(facts.attempts[-1].warning)
    if run_state.staleness:
        warnings.append(f"last known state; SLURM does not answer: {run_state.staleness}")
    progress = facts.progress
    if is_running and progress and progress.step_s and progress.usual_step_s:
        if progress.step_s > _SLOWDOWN * progress.usual_step_s:
            warnings.append(
                f"slow: a step takes {progress.step_s:.3g} s, against {progress.usual_step_s:.3g} s earlier"
            )
    return warnings


def _unfinished_work(run_state: RunState) -> list[str]:
    """Warnings about what will not get done without the user."""
    facts = run_state.facts
    warnings = []
    if run_state.evaluations.unsubmitted and not run_state.live_jobs:
        warnings.append("evaluations wait to be submitted; `jobctl eval` or `jobctl wait` does it")
    is_due_on_hub = facts.spec.publishing and run_state.settled and run_state.model_dir
    if is_due_on_hub and not facts.run.publication(facts.launch).exists():
        warnings.append("the model is not on the hub yet; `jobctl publish` pushes it")
    failed = [evaluation for evaluation in run_state.evaluations.all if evaluation.state == "failed"]
    if failed:
        warnings.append(f"{counted(len(failed), 'evaluation')} failed; `jobctl eval` tries again")
    return warnings
