"""evals/<step>/: a checkpoint's result, and one folder of logs for each job that tried for it."""

import math
from dataclasses import dataclass
from pathlib import Path

from jobctl.core.store import files, jobs
from jobctl.core.store.run import Run
from jobctl.core.store.spec import Evaluating


@dataclass(frozen=True)
class Result:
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
        """A benchmark's name alone stands for its first score."""
        first = next((score for name, score in metrics.items() if name.startswith(f"{self.best}/")), None)
        return metrics.get(self.best, first)

    def waited(self, scores: list[float], min_delta: float = 0.0) -> int:
        """How many scores have come since the last that was better, by more than `min_delta`."""
        best, count = -math.inf, 0
        for score in scores if self.higher_is_better else [-score for score in scores]:
            best, count = (score, 0) if score > best + min_delta else (best, count + 1)
        return count


def job_dir(run: Run, step: int, job_key: str) -> Path:
    return run.evaluation_dir(step) / job_key


def write_result(
    run: Run, step: int, metrics: dict[str, float], job_id: str | None, at: float, amendment: int = 0
) -> None:
    """Adds to what the step has."""
    finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
    earlier = read(run, step).result
    result = Result((earlier.metrics if earlier else {}) | finite, job_id, at, amendment)
    files.write_json(run.evaluation_dir(step) / "result.json", result)


def ask_again(run: Run, step: int, amendment: int) -> None:
    files.write_json(run.evaluation_dir(step) / "wanted.json", {"amendment": amendment})
    (run.evaluation_dir(step) / "setback.json").unlink(missing_ok=True)


def hand_over(run: Run, step: int, key: str, job_key: str) -> None:
    """The try `key` has no job of its own."""
    files.write_json(run.evaluation_dir(step) / "taken.json", {key: job_key})
    job_dir(run, step, key).mkdir(parents=True, exist_ok=True)


def write_setback(run: Run, step: int, setback: Setback) -> None:
    files.write_json(run.evaluation_dir(step) / "setback.json", setback)


def read(run: Run, step: int) -> Evaluation:
    folder = run.evaluation_dir(step)
    names = files.names_in(folder)
    tries = [name for name in names if name.startswith("eval-")]
    latest = max(tries, key=jobs.number_of, default=None)
    wanted, taken = (
        files.read_json(folder / name) if name in names else None for name in ("wanted.json", "taken.json")
    )
    return Evaluation(
        step,
        latest,
        files.read_as(Result, folder / "result.json") if "result.json" in names else None,
        files.read_as(Setback, folder / "setback.json") if "setback.json" in names else None,
        wanted["amendment"] if wanted else 0,
        taken.get(latest) if taken else None,
    )


def read_all(run: Run) -> list[Evaluation]:
    return [read(run, step) for step in files.numbers_in(run.dir / "evals")]


def write_ranking(run: Run, launch: int, ranking: Ranking) -> None:
    """In place of the launch's own."""
    files.write_json(run.launch_dir(launch) / "ranking.json", ranking)


def read_ranking(run: Run, launch: int, own: Evaluating | None) -> Ranking | None:
    chosen = files.read_as(Ranking, run.launch_dir(launch) / "ranking.json")
    return chosen or (Ranking(own.best, own.higher_is_better) if own else None)
