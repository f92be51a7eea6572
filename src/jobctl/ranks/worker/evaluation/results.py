"""Recording an evaluation, and what follows from it: a merged best checkpoint, and early stopping."""

import math
import time
from collections.abc import Callable
from pathlib import Path

from jobctl.core.store import checkpoints, evaluations, requests, rungs
from jobctl.core.store import spec as specs
from jobctl.core.store.evaluations import Ranking
from jobctl.core.store.run import Run
from jobctl.ranks.session.context import RankContext
from jobctl.ranks.worker import trackers


def record(
    context: RankContext, step: int, metrics: dict[str, float], merge: Callable[[Path], None] | None = None
) -> None:
    """Call on rank 0."""
    run, own = context.run, context.spec.evaluating
    if not context.log_dir.is_dir():
        print(f"step {step} is being trained again, so this score is dropped")
        return
    metrics = {(own.prefix if own else "") + name: value for name, value in metrics.items()}
    print(f"evaluation of step {step}: " + ", ".join(f"{name} {value:.4f}" for name, value in metrics.items()))
    rule = specs.read(run, context.launch).evaluating  # an amendment's has no say in training
    ranking = evaluations.read_ranking(run, context.launch, rule)
    folder = checkpoints.path(run, step)
    # Whichever turns out best was the best so far when its result came.
    if (
        merge
        and rule
        and ranking
        and rule.best_is_model
        and checkpoints.openable(folder) == folder
        and _leads(run, ranking, step, metrics)
    ):
        merge(folder)
    evaluations.write_result(run, step, metrics, context.job_id, time.time(), context.amendment)
    if (
        rule
        and ranking
        and rule.patience
        and ranking.waited(_scores_in_order(run, ranking), rule.min_delta) >= rule.patience
    ):
        print(f"{ranking.best} has not improved in {rule.patience} evaluations, so training stops")
        requests.post(run, requests.enough(context.launch))
    if (halving := context.spec.halving) and ranking and not context.amendment:
        rungs.judge(run, context.launch, halving, step, ranking, ranking.score_in(dict(metrics)))
    trackers.log_evaluation(context, step, metrics)


def _leads(run: Run, ranking: Ranking, step: int, metrics: dict[str, float]) -> bool:
    own, sign = ranking.score_in(dict(metrics)), 1 if ranking.higher_is_better else -1
    others = (ranking.score_in(each.result.metrics) for each in evaluations.read_all(run) if each.result and each.step)
    return bool(step) and own is not None and all(other is None or sign * own >= sign * other for other in others)


def _scores_in_order(run: Run, ranking: Ranking) -> list[float]:
    """Up to the first that is still to come, which may yet be the best."""
    known = {each.step: each for each in evaluations.read_all(run)}
    due = {each.step for each in checkpoints.read_all(run) if each.evaluate}
    scores = []
    for step in sorted((known.keys() | due) - {0}):
        if (found := known.get(step)) and found.result:
            score = ranking.score_in(found.result.metrics)
            scores.append(math.nan if score is None else score)
        elif step in due and not (found and found.setback and not found.setback.temporary):
            break
    return scores if not all(map(math.isnan, scores)) else []
