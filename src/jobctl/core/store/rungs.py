"""Successive halving: at each rung a run compares itself with the siblings that have been there, and never waits."""

import math
from collections.abc import Iterator

from jobctl.core.store import files, requests
from jobctl.core.store.attempts import Diagnosis
from jobctl.core.store.evaluations import Ranking
from jobctl.core.store.files import Json
from jobctl.core.store.run import Run


def up_to(step: int, halving: Json) -> Iterator[int]:
    rung = halving["min_steps"]
    while rung <= step:
        yield rung
        rung *= halving["factor"]


def survives(own: float | None, others: list[float], factor: int, higher_is_better: bool) -> bool:
    """Among the best 1/factor of those so far, and the best of them always."""
    if own is None or math.isnan(own):
        return False
    ordered = sorted([own, *others], reverse=higher_is_better)
    bar = ordered[max(len(ordered) // factor - 1, 0)]
    return own >= bar if higher_is_better else own <= bar


def judge(run: Run, launch: int, halving: Json, step: int, ranking: Ranking, score: float | None) -> None:
    """Enters the score at each rung that the run has newly reached, and asks it to stop at one that it fails."""
    for rung in up_to(step, halving):
        folder = run.home / "groups" / halving["group"] / "rungs" / str(rung)
        if (files.read_json(folder / halving["member"]) or {}).get("run") == run.id:
            continue
        score = score if score is not None and math.isfinite(score) else None
        files.write_json(folder / halving["member"], {"run": run.id, "score": score})
        entries = (files.read_json(folder / name) for name in files.names_in(folder) if name != halving["member"])
        others = [each["score"] for each in entries if each and each["score"] is not None]
        if not survives(score, others, halving["factor"], ranking.higher_is_better):
            shown = f"{ranking.best} {math.nan if score is None else score:.4g}"
            summary = f"{shown} at step {rung} was not in the best 1/{halving['factor']} of {len(others) + 1} runs"
            why = Diagnosis("halving", summary, "`jobctl resume` trains it to the end all the same")
            requests.post_halt(run, launch, why)
            return
