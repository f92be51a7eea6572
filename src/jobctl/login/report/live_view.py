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

CURVE_POINTS = 400
_LOG_LINES = 50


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


def watched(run_state: RunState, losses: Losses | None) -> Watched:
    """The run as `watch` shows it. Without `losses`, the curve and the log are not read."""
    facts = run_state.facts
    loss_curve = []
    log_tail = []
    if losses:
        loss_curve = losses.curve(facts)
        log = _log_to_show(run_state)
        if log:
            log_tail = logs.last_lines(log, _LOG_LINES)
    return Watched(
        **vars(status.summarise(run_state)),
        group_name=facts.run.identity.origin.get("group_name"),
        attempt=facts.attempts[-1].number if facts.attempts else None,
        evaluations=run_state.evaluations.all,
        metric=facts.ranking.best if facts.ranking else None,
        best_step=run_state.best_step,
        best_score=status.score_at(run_state.best_step, run_state.evaluations.all, facts.ranking),
        budget_gpu_hours=facts.spec.budget_gpu_hours,
        reserved_gpu_hours=budget.reserved_gpu_hours(run_state),
        loss_curve=loss_curve,
        log_tail=log_tail,
    )


def _log_to_show(run_state: RunState) -> Path | None:
    """Rank 0's log, unless another rank or the batch script holds the cause of a failure."""
    facts = run_state.facts
    training = run_state.training
    if facts.attempts:
        rank = 0
        if training.diagnosis and training.diagnosis.rank:
            rank = training.diagnosis.rank
        return attempts.rank_log(facts.run.attempt_dir(facts.attempts[-1].number), rank)
    if training.job:
        return jobs.log_path(facts.run, training.job.job.key)
    return None
