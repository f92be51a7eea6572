"""Successive halving: at each rung a run compares itself with the siblings that have been there, and never waits."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path

from jobctl.core.store import files, requests
from jobctl.core.store.attempts import Diagnosis
from jobctl.core.store.evaluations import Ranking
from jobctl.core.store.run import Run
from jobctl.core.store.spec import Halving


def up_to(step: int, halving: Halving) -> Iterator[int]:
    rung = halving["min_steps"]
    while rung <= step:
        yield rung
        rung *= halving["factor"]


def survives(score: float | None, others: list[float], factor: int, higher_is_better: bool) -> bool:
    """Whether the score is among the best 1/factor of those so far. The best of them always is."""
    if score is None or math.isnan(score):
        return False
    best_first = sorted([score, *others], reverse=higher_is_better)
    survivors = max(1, len(best_first) // factor)
    worst_to_survive = best_first[survivors - 1]
    if higher_is_better:
        return score >= worst_to_survive
    return score <= worst_to_survive


def judge(run: Run, launch: int, halving: Halving, step: int, ranking: Ranking, score: float | None) -> None:
    """Enters the score at each rung that the run has newly reached, and asks it to stop at one that it fails."""
    if score is not None and not math.isfinite(score):
        score = None
    factor = halving["factor"]
    for rung in up_to(step, halving):
        entry_path = run.home / "groups" / halving["group"] / "rungs" / str(rung) / halving["member"]
        earlier_entry = files.read_json(entry_path) or {}
        if earlier_entry.get("run") == run.id:
            continue
        files.write_json(entry_path, {"run": run.id, "score": score})
        others = _scores_beside(entry_path)
        if survives(score, others, factor, ranking.higher_is_better):
            continue
        shown = "nan" if score is None else f"{score:.4g}"
        summary = f"{ranking.best} {shown} at step {rung} was not in the best 1/{factor} of {len(others) + 1} runs"
        advice = "`jobctl resume` trains it to the end all the same"
        requests.post_halt(run, launch, Diagnosis("halving", summary, advice))
        return


def _scores_beside(entry_path: Path) -> list[float]:
    """The scores of the other members at the same rung."""
    scores = []
    for name in files.names_in(entry_path.parent):
        if name == entry_path.name:
            continue
        entry = files.read_json(entry_path.with_name(name))
        if entry and entry["score"] is not None:
            scores.append(entry["score"])
    return scores
