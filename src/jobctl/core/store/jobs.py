"""jobs/: what was submitted, the supervisor's own clock, and SLURM's final rows."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from jobctl.core.debug_log import passing_over
from jobctl.core.store import files
from jobctl.core.store.run import Run, current_user

# In place of a step: a job that is queued ahead, where jobs may not submit, and takes whichever evaluations wait.
ANY_STEP = -1
KEY = re.compile(r"(train|collect|eval-\d+)-\d+")


@dataclass(frozen=True)
class Submission:
    """Written before the scheduler is called, and again with its answer."""

    key: str  # train-1, eval-100-1
    name: str  # unique, so that a reused job id is never taken for this job
    launch: int
    backend: str
    user: str
    gpus: int
    submitted_at: float
    step: int | None = None  # of an evaluation
    job_id: str | None = None
    restart: int = 0  # under `jobctl run`: the allocation's restart count
    host: str | None = None  # of a local job
    pid: int | None = None
    amendment: int = 0
    array: str | None = None  # the name that SLURM knows it by, if it is a task of an array
    cluster: str | None = None
    is_rebuilt: bool = False  # its file is lost


@dataclass
class Stay:
    """One allocation, as its supervisor saw it."""

    restart: int
    job_id: str | None
    nodes: list[str]
    started_at: float
    seen_at: float
    account: str = ""
    partition: str = ""
    ended: bool = False
    interrupted_by: str | None = None  # a cause, if the run should go on in another allocation


@dataclass(frozen=True)
class Allocation:
    job_id: str | None
    state: str
    started_at: float | None
    ended_at: float | None
    elapsed_s: float
    gpus: int
    source: str  # sacct | squeue | clock
    submitted_at: float | None = None
    user: str = ""
    account: str = ""
    partition: str = ""
    qos: str = ""
    nodes: str = ""
    tres: str = ""

    @property
    def gpu_hours(self) -> float:
        return self.gpus * self.elapsed_s / 3600


@dataclass(frozen=True)
class Accounting:
    """SLURM's rows for the allocations that have ended: all of them if `final`, else the first `restarts`."""

    rows: list[Allocation]
    restarts: int
    final: bool
    state: str | None = None


@dataclass(frozen=True)
class Job:
    submission: Submission
    stays: list[Stay] = field(default_factory=list)
    accounting: Accounting | None = None

    @property
    def key(self) -> str:
        return self.submission.key

    @property
    def job_id(self) -> str | None:
        return self.submission.job_id or (self.stays[-1].job_id if self.stays else None)

    @property
    def collects(self) -> bool:
        return self.submission.step == ANY_STEP

    @property
    def is_final(self) -> bool:
        return self.accounting is not None and self.accounting.final


def new_submission(run: Run, key: str, launch: int, backend: str, gpus: int, step: int | None = None) -> Submission:
    return Submission(
        key, job_name(run.identity.name, run.id, key), launch, backend, current_user(), gpus, time.time(), step
    )


def job_name(name: str, owner_id: str, key: str) -> str:
    label = re.sub(r"[^A-Za-z0-9_-]+", "-", name).strip("-")[:40] or "run"
    return f"{label}.{owner_id}.{key}"


def number_of(key: str) -> int:
    return int(key.rpartition("-")[2])


def step_of(key: str) -> int | None:
    kind, number, *_ = key.split("-")
    if kind == "eval":
        return int(number)
    return ANY_STEP if kind == "collect" else None


def next_key(known: list[Job], step: int | None, at_least: int = 1) -> str:
    numbers = [number_of(job.key) for job in known if job.submission.step == step]
    kind = "train" if step is None else "collect" if step == ANY_STEP else f"eval-{step}"
    return f"{kind}-{max([*numbers, at_least - 1]) + 1}"


def log_path(run: Run, key: str) -> Path:
    return run.jobs_dir / f"{key}.log"


def write_submission(run: Run, submission: Submission) -> None:
    files.write_json(run.jobs_dir / f"{submission.key}.json", submission)


def withdraw(run: Run, key: str) -> None:
    """Forgets a job that the scheduler never took."""
    (run.jobs_dir / f"{key}.json").unlink(missing_ok=True)


def write_stay(run: Run, key: str, stay: Stay) -> None:
    files.write_json(run.jobs_dir / f"{key}.stay-{stay.restart}.json", stay)


def write_accounting(run: Run, key: str, accounting: Accounting) -> None:
    # Two files, so that a slow reader's partial rows cannot replace the final ones.
    files.write_json(run.jobs_dir / f"{key}.{'final' if accounting.final else 'partial'}.json", accounting)


def any_open(run: Run) -> bool:
    """From the file names alone."""
    names = set(files.names_in(run.jobs_dir))
    return any(f"{name.partition('.')[0]}.final.json" not in names for name in names)


def read_all(run: Run, rebuilt: Sequence[Submission] = ()) -> list[Job]:
    """In the order of submission. `rebuilt` stand in for those whose own file is lost."""
    parts: dict[str, list[str]] = {}
    for name in files.names_in(run.jobs_dir):
        if name.endswith(".json"):
            parts.setdefault(name.partition(".")[0], []).append(name)
    submissions = {each.key: each for each in rebuilt}
    for key in parts:
        with passing_over(*files.MISREAD):
            submissions[key] = files.build(Submission, files.read_json(run.jobs_dir / f"{key}.json"))
    found = [_with_history(run, each, parts.get(key, [])) for key, each in submissions.items()]
    return sorted(found, key=lambda job: job.submission.submitted_at)


def with_history(run: Run, submission: Submission) -> Job:
    names = [name for name in files.names_in(run.jobs_dir) if name.startswith(f"{submission.key}.")]
    return _with_history(run, submission, names)


def _with_history(run: Run, submission: Submission, names: list[str]) -> Job:
    """A file that is damaged is passed over, since sacct and the supervisor's clock stand in for each other."""
    stays = []
    for name in filter(lambda name: ".stay-" in name, names):
        with passing_over(*files.MISREAD):
            stays.append(files.build(Stay, files.read_json(run.jobs_dir / name)))
    stays.sort(key=lambda stay: stay.restart)
    for name in (f"{submission.key}.final.json", f"{submission.key}.partial.json"):
        if name in names:
            with passing_over(*files.MISREAD):
                stored = files.read_json(run.jobs_dir / name)
                rows = [files.build(Allocation, row) for row in stored["rows"]]
                return Job(submission, stays, files.build(Accounting, {**stored, "rows": rows}))
    return Job(submission, stays)
