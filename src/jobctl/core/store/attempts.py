"""attempts/<n>/: one start of the ranks. The supervisor writes attempt.json, and rank 0 its progress."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path

from jobctl.core.store import files
from jobctl.core.store.run import Run

STARTING, TRAINING, SAVING, EVALUATING, FINISHING = ("starting", "training", "saving", "evaluating", "finishing")
TIMELINE = "timeline.jsonl"  # rank 0's changes of phase: {phase, step, at}
PROGRESS = "progress.json"
USAGE = "usage.json"
SUPERVISOR_LOG = "supervisor.log"
OUTCOME = "outcome.json"
_ROOM_FOR_OUTCOME, _ROOM_BYTES = ".outcome", 2000  # so that a full disk can still be told
_DONE = "done.json"


@dataclass(frozen=True)
class Diagnosis:
    cause: str
    summary: str
    advice: str
    evidence: list[str] = field(default_factory=list)
    rank: int | None = None
    node: str | None = None


@dataclass
class Attempt:
    number: int
    launch: int
    job_key: str
    restart: int
    job_id: str | None
    nodes: list[str]
    gpus: int
    started_at: float
    resumed_from_step: int | None
    ranks: list[files.Json] = field(default_factory=list)  # {rank, node, gpu}
    ended_at: float | None = None
    state: str = "running"  # | completed | interrupted | failed | stopped | cancelled
    diagnosis: Diagnosis | None = None
    progressed: bool = False  # left something to go on from
    reports_progress: bool = False  # unlike a script that has not joined
    silent_s: float = 0.0  # before the watchdog ended it
    started_over: bool = False  # its script did not go on from what an earlier attempt had saved
    warning: str | None = None


@dataclass(frozen=True)
class Progress:
    step: int
    at: float
    max_steps: int | None = None
    loss: float | None = None
    step_s: float | None = None
    usual_step_s: float | None = None
    save_s: float | None = None  # the longest so far
    evaluate_s: float | None = None
    can_save: bool = False
    first_step: int | None = None  # that this attempt reported
    first_loss: float | None = None
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Usage:
    """What the ranks of an attempt used: memory on the rank that needed most, and speed over all."""

    tokens: int
    training_s: float
    peak_host_memory_gib: float
    gpu_name: str | None = None
    gpu_memory_gib: float | None = None
    start_reserved_gib: float | None = None
    peak_reserved_gib: float | None = None
    gpu_utilisation: float | None = None
    model_flops_utilisation: float | None = None


@dataclass(frozen=True)
class Outcome:
    """How a launch ended. Without one, a run is never `completed`."""

    state: str  # completed | failed | cancelled | stopped
    at: float
    diagnosis: Diagnosis | None = None


def rank_log(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}.log"


def write(run: Run, attempt: Attempt) -> None:
    files.write_json(run.attempt_dir(attempt.number) / "attempt.json", attempt)


def read_all(run: Run) -> list[Attempt]:
    stored = [files.read_json(run.attempt_dir(n) / "attempt.json") for n in files.numbers_in(run.dir / "attempts")]
    return [files.build(Attempt, _with_diagnosis(data)) for data in stored if data]


def next_number(run: Run) -> int:
    return max(files.numbers_in(run.dir / "attempts"), default=0) + 1


def read_progress(run: Run, number: int) -> Progress | None:
    return files.read_as(Progress, run.attempt_dir(number) / PROGRESS)


def last_progress(run: Run, launch: int) -> Progress | None:
    """Within one launch, since another may have run at another speed on other GPUs."""
    found = (read_progress(run, each.number) for each in reversed(read_all(run)) if each.launch == launch)
    return next(filter(None, found), None)


def read_timeline(run: Run, number: int) -> list[files.Json]:
    return files.read_events(run.attempt_dir(number) / TIMELINE)


def mark_done(run: Run, launch: int) -> None:
    """The marker of a launch that ends without a checkpoint: it has generated, or merged."""
    files.write_json(run.launch_dir(launch) / _DONE, {}, durable=True)


def is_done(run: Run, launch: int) -> bool:
    return _DONE in files.names_in(run.launch_dir(launch))  # listing the folder makes NFS look again


def set_room_aside(launch_dir: Path) -> None:
    (launch_dir / _ROOM_FOR_OUTCOME).write_bytes(b" " * _ROOM_BYTES)


def write_outcome(run: Run, launch: int, outcome: Outcome) -> None:
    path, room = run.launch_dir(launch) / OUTCOME, run.launch_dir(launch) / _ROOM_FOR_OUTCOME
    try:
        files.write_json(path, outcome, durable=True)
    except OSError as error:
        if not (files.is_disk_full(error) and room.exists()):
            raise
        brief = replace(outcome, diagnosis=outcome.diagnosis and replace(outcome.diagnosis, evidence=[]))
        with room.open("r+") as file:  # in place, which takes no new block
            file.write(json.dumps(brief, default=vars))
        room.rename(path)
    room.unlink(missing_ok=True)


def has_outcome(run: Run) -> bool:
    """A quick proof that the run has ended. One without may have ended too, which only its state tells."""
    return files.exists(run.launch_dir(run.last_launch()) / OUTCOME)


def read_outcome(run: Run, launch: int) -> Outcome | None:
    path = run.launch_dir(launch) / OUTCOME
    return files.build(Outcome, _with_diagnosis(files.read_required(path))) if files.exists(path) else None


def _with_diagnosis(data: files.Json) -> files.Json:
    return {**data, "diagnosis": data["diagnosis"] and files.build(Diagnosis, data["diagnosis"])}
