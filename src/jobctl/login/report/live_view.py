"""What `watch` shows of one run."""

from dataclasses import dataclass
from pathlib import Path

from jobctl.core.state import budget
from jobctl.core.state.evaluating import Evaluation
from jobctl.core.state.view import View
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


def of(view: View, losses: Losses | None) -> Watched:
    """Without `losses`, the curve and the log are not read."""
    facts, ranking = view.facts, view.facts.ranking
    best = next((each for each in view.evaluations.all if each.step == view.best_step), None)
    log = _log_of(view) if losses else None
    return Watched(
        **vars(status.of(view)),
        group_name=facts.run.identity.origin.get("group_name"),
        attempt=facts.attempts[-1].number if facts.attempts else None,
        evaluations=view.evaluations.all,
        metric=ranking.best if ranking else None,
        best_step=view.best_step,
        best_score=ranking.score_in(best.metrics) if ranking and best else None,
        budget_gpu_hours=facts.spec.budget_gpu_hours,
        reserved_gpu_hours=budget.reserved_gpu_hours(view),
        loss_curve=losses.of(facts) if losses else [],
        log_tail=logs.last_lines(log, _LOG_LINES) if log else [],
    )


def _log_of(view: View) -> Path | None:
    """Rank 0's, unless another rank or the batch script holds the cause of a failure."""
    run, training = view.facts.run, view.training
    if view.facts.attempts:
        culprit = training.diagnosis.rank if training.diagnosis else None
        return attempts.rank_log(run.attempt_dir(view.facts.attempts[-1].number), culprit or 0)
    return jobs.log_path(run, training.job.job.key) if training.job else None
