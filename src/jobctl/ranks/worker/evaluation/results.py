"""Recording an evaluation, and what follows from it: a merged best checkpoint, and early stopping."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from pathlib import Path

from jobctl.core.store import checkpoints, evaluations, requests, rungs
from jobctl.core.store import spec as specs
from jobctl.core.store.evaluations import Evaluation, Ranking
from jobctl.core.store.run import Run
from jobctl.ranks.session.context import RankContext
from jobctl.ranks.worker import trackers


def record(
    context: RankContext, step: int, metrics: dict[str, float], merge: Callable[[Path], None] | None = None
) -> None:
    """Call on rank 0. `merge` writes the whole model beside a checkpoint's adapter."""
    run = context.run
    if not context.log_dir.is_dir():
        print(f"step {step} is being trained again, so this score is dropped")
        return
    if context.spec.evaluating:
        prefix = context.spec.evaluating.prefix
        metrics = {prefix + name: value for name, value in metrics.items()}
    print(f"evaluation of step {step}: " + ", ".join(f"{name} {value:.4f}" for name, value in metrics.items()))

    rule = specs.read(run, context.launch).evaluating  # the launch's own: an amendment's has no say in training
    ranking = evaluations.read_ranking(run, context.launch, rule)
    if merge and rule and ranking and rule.best_is_model:
        folder = checkpoints.path(run, step)
        is_unmerged = checkpoints.openable(folder) == folder
        # Whichever turns out best was the best so far when its result came.
        if is_unmerged and _is_best_so_far(run, ranking, step, metrics):
            merge(folder)
    evaluations.write_result(run, step, metrics, context.job_id, time.time(), context.amendment)

    if rule and ranking and rule.patience:
        since_improvement = ranking.scores_since_improvement(_scores_in_order(run, ranking), rule.min_delta)
        if since_improvement >= rule.patience:
            print(f"{ranking.best} has not improved in {rule.patience} evaluations, so training stops")
            requests.post(run, requests.enough(context.launch))
    if context.spec.halving and ranking and not context.amendment:
        rungs.judge(run, context.launch, context.spec.halving, step, ranking, ranking.score_in(dict(metrics)))
    trackers.log_evaluation(context, step, metrics)


def _is_best_so_far(run: Run, ranking: Ranking, step: int, metrics: dict[str, float]) -> bool:
    """The baseline, at step 0, takes no part."""
    score = ranking.score_in(dict(metrics))
    if step == 0 or score is None:
        return False
    for other in evaluations.read_all(run):
        if other.step == 0 or other.result is None:
            continue
        other_score = ranking.score_in(other.result.metrics)
        if other_score is not None and not _is_as_good(ranking, score, other_score):
            return False
    return True


def _is_as_good(ranking: Ranking, score: float, other_score: float) -> bool:
    if ranking.higher_is_better:
        return score >= other_score
    return score <= other_score


def _scores_in_order(run: Run, ranking: Ranking) -> list[float]:
    """The scores by step, up to the first that is still to come, which may yet be the best."""
    by_step = {evaluation.step: evaluation for evaluation in evaluations.read_all(run)}
    due_steps = {checkpoint.step for checkpoint in checkpoints.read_all(run) if checkpoint.evaluate}
    scores = []
    for step in sorted((by_step.keys() | due_steps) - {0}):
        evaluation = by_step.get(step)
        if evaluation and evaluation.result:
            score = ranking.score_in(evaluation.result.metrics)
            scores.append(math.nan if score is None else score)
        elif step in due_steps and not _has_failed_for_good(evaluation):
            break
    if all(math.isnan(score) for score in scores):
        return []
    return scores


def _has_failed_for_good(evaluation: Evaluation | None) -> bool:
    if evaluation is None or evaluation.setback is None:
        return False
    return not evaluation.setback.temporary
