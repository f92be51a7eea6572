"""evals/<step>/: a checkpoint's result, and one folder of logs for each job that tried for it."""

import math
from dataclasses import dataclass
from pathlib import Path

from jobctl.runs import files, jobs
from jobctl.runs.run import Run


@dataclass(frozen=True)
class Result:
    metrics: dict[str, float | None]  # None stands for NaN or infinity, which JSON lacks
    job_id: str | None
    at: float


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


def job_dir(run: Run, step: int, job_key: str) -> Path:
    return run.evaluation_dir(step) / job_key


def write_result(run: Run, step: int, metrics: dict[str, float], job_id: str | None, at: float) -> None:
    finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
    files.write_json(run.evaluation_dir(step) / "result.json", Result(finite, job_id, at))


def write_setback(run: Run, step: int, setback: Setback) -> None:
    files.write_json(run.evaluation_dir(step) / "setback.json", setback)


def read(run: Run, step: int) -> Evaluation:
    folder = run.evaluation_dir(step)
    names = files.names_in(folder)
    tries = [name for name in names if name.startswith("eval-")]
    return Evaluation(
        step,
        max(tries, key=jobs.number_of, default=None),
        files.read_as(Result, folder / "result.json") if "result.json" in names else None,
        files.read_as(Setback, folder / "setback.json") if "setback.json" in names else None,
    )


def read_all(run: Run) -> list[Evaluation]:
    return [read(run, step) for step in files.numbers_in(run.dir / "evals")]
