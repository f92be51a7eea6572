"""What `watch` shows of one run."""

from dataclasses import dataclass
from pathlib import Path

from jobctl.core.state import budget
from jobctl.core.state.evaluating import Evaluation
from jobctl.core.state.run_state import RunState
from jobctl.core.store import attempts, jobs
from jobctl.login.report import logs, status
from jobctl.login.report.curves import Losses, Point
from jobctl.login.report.status import RunStatus

CURVE_POINTS, _LOG_LINES = 400, 50


@dataclass(frozen=True)
class Watched(RunStatus):
    group_name: str | None
    attempt: int | None
    evaluations: list[Evaluation]
    metric: str | None  # that chooses the best
    best_step: int | None
    best_score: float | None
    budget_gpu_hours: float | None
    reserved_gpu_hours: float  # what its outstanding evaluations may still take
    loss_curve: list[Point]
    log_tail: list[str]


def of(run_state: RunState, losses: Losses | None) -> Watched:
    """Without `losses`, the curve and the log are not read."""
    facts, ranking = run_state.facts, run_state.facts.ranking
    best = next((each for each in run_state.evaluations.all if each.step == run_state.best_step), None)
    log = _log_of(run_state) if losses else None
    return Watched(
        **vars(status.of(run_state)),
        group_name=facts.run.identity.origin.get("group_name"),
        attempt=facts.attempts[-1].number if facts.attempts else None,
        evaluations=run_state.evaluations.all,
        metric=ranking.best if ranking else None,
        best_step=run_state.best_step,
        best_score=ranking.score_in(best.metrics) if ranking and best else None,
        budget_gpu_hours=facts.spec.budget_gpu_hours,
        reserved_gpu_hours=budget.reserved_gpu_hours(run_state),
        loss_curve=losses.of(facts) if losses else [],
        log_tail=logs.last_lines(log, _LOG_LINES) if log else [],
    )


def _log_of(run_state: RunState) -> Path | None:
    """Rank 0's, unless another rank or the batch script holds the cause of a failure."""
    run, training = run_state.facts.run, run_state.training
    if run_state.facts.attempts:
        culprit = training.diagnosis.rank if training.diagnosis else None
        return attempts.rank_log(run.attempt_dir(run_state.facts.attempts[-1].number), culprit or 0)
    return jobs.log_path(run, training.job.job.key) if training.job else None
