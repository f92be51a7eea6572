"""evals/<step>/: a checkpoint's result, and one folder of logs for each job that tried for it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jobctl.core.store import files, jobs
from jobctl.core.store.run import Run
from jobctl.core.store.spec import Evaluating


@dataclass(frozen=True)
class Result:
    """The scores of one checkpoint."""

    metrics: dict[str, float | None]  # None stands for NaN or infinity, which JSON lacks
    job_id: str | None
    at: float
    amendment: int = 0  # the latest whose metrics it holds


@dataclass(frozen=True)
class Setback:
    """Why a job gave no result, or was never queued. It says nothing of later jobs."""

    reason: str
    job_key: str
    refused: bool = False
    temporary: bool = False


@dataclass(frozen=True)
class Evaluation:
    """All that is stored of one checkpoint's evaluation."""

    step: int
    job_key: str | None = None  # of the latest try
    result: Result | None = None
    setback: Setback | None = None
    amendment: int = 0  # the latest that was asked for
    taken_by: str | None = None  # another step's job, if that makes the latest try

    @property
    def has_given_up(self) -> bool:
        """The latest try has ended without a result, though its job may still be there."""
        return self.setback is not None and self.setback.job_key == self.job_key and not self.setback.refused

    @property
    def is_done(self) -> bool:
        return self.result is not None and self.result.amendment >= self.amendment


@dataclass(frozen=True)
class Ranking:
    """What makes a checkpoint the best."""

    best: str
    higher_is_better: bool

    def score_in(self, metrics: dict[str, float | None]) -> float | None:
        """The score that ranks. A benchmark's name alone stands for its first score."""
        if self.best in metrics:
            return metrics[self.best]
        for name, score in metrics.items():
            if name.startswith(f"{self.best}/"):
                return score
        return None

    def scores_since_improvement(self, scores: list[float], min_delta: float = 0.0) -> int:
        """How many scores have come since the last that was better, by more than `min_delta`."""
        if not self.higher_is_better:
            scores = [-score for score in scores]
        best = -math.inf
        count = 0
        for score in scores:
            if score > best + min_delta:
                best = score
                count = 0
            else:
                count += 1
        return count


def job_dir(run: Run, step: int, job_key: str) -> Path:
    return run.evaluation_dir(step) / job_key


def write_result(
    run: Run, step: int, metrics: dict[str, float], job_id: str | None, at: float, amendment: int = 0
) -> None:
    """Adds the metrics to those that the step has."""
    all_metrics: dict[str, float | None] = {}
    earlier = read(run, step).result
    if earlier:
        all_metrics.update(earlier.metrics)
    for name, value in metrics.items():
        all_metrics[name] = value if math.isfinite(value) else None
    files.write_json(run.evaluation_dir(step) / "result.json", Result(all_metrics, job_id, at, amendment))


def ask_again(run: Run, step: int, amendment: int) -> None:
    files.write_json(run.evaluation_dir(step) / "wanted.json", {"amendment": amendment})
    (run.evaluation_dir(step) / "setback.json").unlink(missing_ok=True)


def hand_over(run: Run, step: int, key: str, job_key: str) -> None:
    """Records that the try `key` has no job of its own, and is made by the job `job_key`."""
    files.write_json(run.evaluation_dir(step) / "taken.json", {key: job_key})
    job_dir(run, step, key).mkdir(parents=True, exist_ok=True)


def write_setback(run: Run, step: int, setback: Setback) -> None:
    files.write_json(run.evaluation_dir(step) / "setback.json", setback)


def read(run: Run, step: int) -> Evaluation:
    folder = run.evaluation_dir(step)
    names = files.names_in(folder)

    def read_if_listed(name: str) -> Any:
        if name not in names:
            return None
        return files.read_json(folder / name)

    tries = [name for name in names if name.startswith("eval-")]
    latest_try = max(tries, key=jobs.number_of, default=None)
    wanted = read_if_listed("wanted.json") or {"amendment": 0}
    takers = read_if_listed("taken.json") or {}
    return Evaluation(
        step=step,
        job_key=latest_try,
        result=files.build_if_any(Result, read_if_listed("result.json")),
        setback=files.build_if_any(Setback, read_if_listed("setback.json")),
        amendment=wanted["amendment"],
        taken_by=takers.get(latest_try),
    )


def read_all(run: Run) -> list[Evaluation]:
    return [read(run, step) for step in run.evaluated_steps()]


def write_ranking(run: Run, launch: int, ranking: Ranking) -> None:
    """Stores a ranking that replaces the one in the launch's spec."""
    files.write_json(run.launch_dir(launch) / "ranking.json", ranking)


def read_ranking(run: Run, launch: int, evaluating: Evaluating | None) -> Ranking | None:
    """The ranking that `eval` has chosen, or else the spec's."""
    chosen = files.read_as(Ranking, run.launch_dir(launch) / "ranking.json")
    if chosen:
        return chosen
    if evaluating:
        return Ranking(evaluating.best, evaluating.higher_is_better)
    return None


def samples_file(run: Run, step: int, amendment: int = 0) -> Path:
    """Some of an evaluation's generations, as lines of {prompt, prediction, reference}."""
    name = f"samples-{amendment}.jsonl" if amendment else "samples.jsonl"
    return run.evaluation_dir(step) / name
