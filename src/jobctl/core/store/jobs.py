"""jobs/: what was submitted, the supervisor's own clock, and SLURM's final rows."""

from __future__ import annotations

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from jobctl.core.debug_log import passing_over
from jobctl.core.store import files
from jobctl.core.store.run import Run, current_user
from jobctl.core.units import gpu_hours

# In place of a step: a job that is queued ahead, where jobs may not submit, and takes whichever evaluations wait.
ANY_STEP = -1
KEY = re.compile(r"(train|prepare|collect|eval-\d+)-\d+")
_NAME = re.compile(rf"[\w-]+\.(?P<owner>[0-9a-z]{{11}})\.(?P<key>{KEY.pattern}|array-\d+-[0-9a-f]+)")


@dataclass(frozen=True)
class Submission:
    """A job as it was sent. It is written before the scheduler is called, and again with its answer."""

    key: str  # train-1, prepare-1, eval-100-1
    name: str  # unique, so that a reused job id is never taken for this job
    launch: int
    backend: str  # its name; see core/backends/backend.py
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

    @property
    def prepares(self) -> bool:
        """Whether it only prepares the data for training, without GPUs."""
        return is_preparing(self.key)


@dataclass
class AllocationClock:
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
    """One stay of a job on nodes, as it is accounted."""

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
        return gpu_hours(self.gpus, self.elapsed_s)


@dataclass(frozen=True)
class Accounting:
    """SLURM's rows for the allocations that have ended: all of them if `final`, else the first `restarts`."""

    rows: list[Allocation]
    restarts: int
    final: bool
    state: str | None = None


@dataclass(frozen=True)
class Job:
    """All that is stored of one job."""

    submission: Submission
    clocks: list[AllocationClock] = field(default_factory=list)
    accounting: Accounting | None = None

    @property
    def key(self) -> str:
        return self.submission.key

    @property
    def job_id(self) -> str | None:
        if self.submission.job_id:
            return self.submission.job_id
        if self.last_clock:
            return self.last_clock.job_id
        return None

    @property
    def last_clock(self) -> AllocationClock | None:
        if not self.clocks:
            return None
        return self.clocks[-1]

    @property
    def last_seen_at(self) -> float:
        """When its supervisor last wrote its clock, or else when it was submitted."""
        if self.last_clock:
            return self.last_clock.seen_at
        return self.submission.submitted_at

    @property
    def supervisor_has_ended(self) -> bool:
        return self.last_clock is not None and self.last_clock.ended

    @property
    def accounted_restarts(self) -> int:
        if self.accounting is None:
            return 0
        return self.accounting.restarts

    @property
    def is_training(self) -> bool:
        return self.submission.step is None

    @property
    def collects(self) -> bool:
        return self.submission.step == ANY_STEP

    @property
    def is_final(self) -> bool:
        return self.accounting is not None and self.accounting.final


def new_submission(run: Run, key: str, launch: int, backend: str, gpus: int, step: int | None = None) -> Submission:
    return Submission(
        key=key,
        name=job_name(run.identity.name, run.id, key),
        launch=launch,
        backend=backend,
        user=current_user(),
        gpus=gpus,
        submitted_at=time.time(),
        step=step,
    )


def job_name(name: str, owner_id: str, key: str) -> str:
    label = re.sub(r"[^A-Za-z0-9_-]+", "-", name).strip("-")[:40] or "run"
    return f"{label}.{owner_id}.{key}"


def owner_and_key_in(name: str) -> tuple[str, str] | None:
    """The id of the run or sweep, and the key of its job or array. None unless `job_name` made the name."""
    match = _NAME.fullmatch(name)
    if match is None:
        return None
    return match["owner"], match["key"]


def number_of(key: str) -> int:
    return int(key.rpartition("-")[2])


def is_preparing(key: str) -> bool:
    return key.startswith("prepare-")


def preparing_key(launch: int) -> str:
    return f"prepare-{launch}"


def step_of(key: str) -> int | None:
    kind, number, *_ = key.split("-")
    if kind == "eval":
        return int(number)
    if kind == "collect":
        return ANY_STEP
    return None


def next_key(known: list[Job], step: int | None, at_least: int = 1) -> str:
    number = at_least
    for job in known:
        if job.submission.step == step and not job.submission.prepares:
            number = max(number, number_of(job.key) + 1)
    if step is None:
        return f"train-{number}"
    if step == ANY_STEP:
        return f"collect-{number}"
    return f"eval-{step}-{number}"


def log_path(run: Run, key: str) -> Path:
    return run.jobs_dir / f"{key}.log"


def write_submission(run: Run, submission: Submission) -> None:
    files.write_json(_submission_path(run, submission.key), submission)


def has_submission(run: Run, key: str) -> bool:
    return _submission_path(run, key).exists()


def _submission_path(run: Run, key: str) -> Path:
    return run.jobs_dir / f"{key}.json"


def withdraw(run: Run, key: str) -> None:
    """Forgets a job that the scheduler never took."""
    _submission_path(run, key).unlink(missing_ok=True)


def write_clock(run: Run, key: str, clock: AllocationClock) -> None:
    files.write_json(run.jobs_dir / f"{key}.stay-{clock.restart}.json", clock)


def write_accounting(run: Run, key: str, accounting: Accounting) -> None:
    # Two files, so that a slow reader's partial rows cannot replace the final ones.
    kind = "final" if accounting.final else "partial"
    files.write_json(run.jobs_dir / f"{key}.{kind}.json", accounting)


def has_any(run: Run) -> bool:
    """Whether the run has ever had a job, other than for its data, from the file names alone."""
    return any(not is_preparing(name) for name in files.names_in(run.jobs_dir))


def any_open(run: Run) -> bool:
    """Whether a job lacks its final accounting, from the file names alone."""
    names = set(files.names_in(run.jobs_dir))
    keys = {name.partition(".")[0] for name in names}
    return any(f"{key}.final.json" not in names for key in keys)


def file_names_by_key(run: Run) -> dict[str, list[str]]:
    """The names of each job's records."""
    names_by_key: dict[str, list[str]] = {}
    for name in files.names_in(run.jobs_dir):
        if name.endswith(".json"):
            key = name.partition(".")[0]
            names_by_key.setdefault(key, []).append(name)
    return names_by_key


def read_all(run: Run, rebuilt: Sequence[Submission] = ()) -> list[Job]:
    """The run's jobs, in the order of submission. `rebuilt` stand in for submissions whose file is lost."""
    names_by_key = file_names_by_key(run)
    submissions = {submission.key: submission for submission in rebuilt}
    for key in names_by_key:
        with passing_over(*files.MISREAD):
            submissions[key] = files.build(Submission, files.read_json(_submission_path(run, key)))
    jobs = [_with_history(run, submission, names_by_key.get(key, [])) for key, submission in submissions.items()]
    return sorted(jobs, key=lambda job: job.submission.submitted_at)


def with_history(run: Run, submission: Submission) -> Job:
    names = [name for name in files.names_in(run.jobs_dir) if name.startswith(f"{submission.key}.")]
    return _with_history(run, submission, names)


def _with_history(run: Run, submission: Submission, names: list[str]) -> Job:
    """A file that is damaged is passed over, since sacct and the supervisor's clock stand in for each other."""
    return Job(submission, _read_stays(run, names), _read_accounting(run, submission.key, names))


def _read_stays(run: Run, names: list[str]) -> list[AllocationClock]:
    clocks = []
    for name in names:
        if ".stay-" in name:
            with passing_over(*files.MISREAD):
                clocks.append(files.build(AllocationClock, files.read_json(run.jobs_dir / name)))
    return sorted(clocks, key=lambda clock: clock.restart)


def _read_accounting(run: Run, key: str, names: list[str]) -> Accounting | None:
    for name in (f"{key}.final.json", f"{key}.partial.json"):
        if name in names:
            with passing_over(*files.MISREAD):
                stored = files.read_json(run.jobs_dir / name)
                rows = [files.build(Allocation, row) for row in stored["rows"]]
                return files.build(Accounting, {**stored, "rows": rows})
    return None
