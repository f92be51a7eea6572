"""attempts/<n>/: one start of the ranks. The supervisor writes attempt.json, and rank 0 its progress."""

from __future__ import annotations

import json
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

from jobctl.core.store import files
from jobctl.core.store.run import Run

# The phases of an attempt.
STARTING = "starting"
TRAINING = "training"
SAVING = "saving"
EVALUATING = "evaluating"
FINISHING = "finishing"

_ATTEMPT = "attempt.json"
TIMELINE = "timeline.jsonl"  # rank 0's changes of phase: {phase, step, at}
PROGRESS = "progress.json"
USAGE = "usage.json"
SUPERVISOR_LOG = "supervisor.log"
OUTCOME = "outcome.json"
_ROOM_FOR_OUTCOME = ".outcome"  # so that a full disk can still be told
_ROOM_BYTES = 2000
_DONE = "done.json"
_ACTIVITY = "activity.json"


@dataclass(frozen=True)
class Diagnosis:
    """Why a run failed, stopped or waits, and what to do about it."""

    cause: str
    summary: str
    advice: str
    evidence: list[str] = field(default_factory=list)
    rank: int | None = None
    node: str | None = None


@dataclass
class Attempt:
    """One start of the ranks, as the supervisor saw it."""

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
    prepared_data: bool = False  # left parts of the data, for the next to go on from
    # What it does to fit in the GPUs' memory, beyond what the experiment says.
    micro_batch: int | None = None
    recomputes: bool = False  # with gradient checkpointing
    memory_wanted_mb: int | None = None  # for each node of later jobs, since it ran out
    longest_silences_s: dict[str, float] = field(default_factory=dict)  # by phase, of those that ended well


@dataclass(frozen=True)
class Progress:
    """How far rank 0 has come."""

    step: int
    at: float
    max_steps: int | None = None
    loss: float | None = None
    step_s: float | None = None
    usual_step_s: float | None = None
    save_s: float | None = None  # the longest so far, until it was whole in the shared folder
    evaluate_s: float | None = None
    can_save: bool = False
    first_step: int | None = None  # that this attempt reported
    first_loss: float | None = None
    warnings: list[str] = field(default_factory=list)
    save_stall_s: float | None = None  # how long a save that can be resumed usually holds up training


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
    positions: int | None = None  # that were computed: the tokens, and their padding
    data_wait_s: float | None = None
    straggler_wait_s: float | None = None
    gpu_energy_j: float = 0.0  # by the GPUs' own counters
    gpu_energy_s: float = 0.0  # the GPU-seconds that those cover


@dataclass(frozen=True)
class Outcome:
    """How a launch ended. Without one, a run is never `completed`."""

    state: str  # completed | failed | cancelled | stopped
    at: float
    diagnosis: Diagnosis | None = None


def rank_log(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}.log"


def write(run: Run, attempt: Attempt) -> None:
    files.write_json(run.attempt_dir(attempt.number) / _ATTEMPT, attempt)


def read_all(run: Run) -> list[Attempt]:
    attempts = []
    for number in run.attempt_numbers():
        stored = files.read_json(run.attempt_dir(number) / _ATTEMPT)
        if stored:
            attempts.append(files.build(Attempt, _with_diagnosis(stored)))
    return attempts


def next_number(run: Run) -> int:
    return max(run.attempt_numbers(), default=0) + 1


def read_progress(run: Run, number: int) -> Progress | None:
    return files.read_as(Progress, run.attempt_dir(number) / PROGRESS)


def read_usage(run: Run, number: int) -> Usage | None:
    return files.read_as(Usage, run.attempt_dir(number) / USAGE)


def last_progress(run: Run, launch: int) -> Progress | None:
    """The latest progress within one launch, since another may have run at another speed on other GPUs."""
    return latest_progress_among(run, [attempt for attempt in read_all(run) if attempt.launch == launch])


def latest_progress_among(run: Run, attempts: list[Attempt]) -> Progress | None:
    """An attempt that does not train, such as one that only merges, keeps the earlier loss, length and warnings."""
    written = filter(None, (read_progress(run, attempt.number) for attempt in reversed(attempts)))
    latest = next(written, None)
    if latest is None or _tells_of_training(latest):
        return latest
    earlier = next(filter(_tells_of_training, written), None)
    if earlier is None or earlier.step != latest.step:
        return latest
    return replace(
        latest,
        max_steps=earlier.max_steps,
        loss=earlier.loss,
        first_loss=earlier.first_loss,
        warnings=earlier.warnings,
    )


def _tells_of_training(progress: Progress) -> bool:
    return progress.max_steps is not None or progress.loss is not None or bool(progress.warnings)


def write_activity(folder: Path, activity: str | None) -> None:
    """What rank 0 of the attempt in this folder is doing to start. None once it trains."""
    if activity is None:
        (folder / _ACTIVITY).unlink(missing_ok=True)
    else:
        files.write_json(folder / _ACTIVITY, activity)


def read_activity(run: Run, number: int) -> str | None:
    activity: str | None = files.read_json(run.attempt_dir(number) / _ACTIVITY)
    return activity


def read_timeline(run: Run, number: int) -> list[files.Json]:
    return files.read_events(run.attempt_dir(number) / TIMELINE)


def mark_done(run: Run, launch: int) -> None:
    """The marker of a launch that ends without a checkpoint: it has generated, or merged."""
    files.write_json(run.launch_dir(launch) / _DONE, {}, durable=True)


def is_done(run: Run, launch: int) -> bool:
    return _DONE in files.names_in(run.launch_dir(launch))  # listing the folder makes NFS look again


def set_room_aside(launch_dir: Path) -> None:
    (launch_dir / _ROOM_FOR_OUTCOME).write_bytes(b" " * _ROOM_BYTES)


def repeat_launch(run: Run, launch: int) -> None:
    """Adds the next launch as a copy of this one, less its outcome."""
    next_dir = run.launch_dir(launch + 1)
    draft = files.aside(next_dir)
    shutil.copytree(run.launch_dir(launch), draft, ignore=shutil.ignore_patterns(OUTCOME))
    set_room_aside(draft)
    draft.rename(next_dir)


def write_outcome(run: Run, launch: int, outcome: Outcome) -> None:
    path = run.launch_dir(launch) / OUTCOME
    room = run.launch_dir(launch) / _ROOM_FOR_OUTCOME
    try:
        files.write_json(path, outcome, durable=True)
    except OSError as error:
        if not (files.is_disk_full(error) and room.exists()):
            raise
        if outcome.diagnosis:
            outcome = replace(outcome, diagnosis=replace(outcome.diagnosis, evidence=[]))
        with room.open("r+") as file:  # in place, which takes no new block
            file.write(json.dumps(outcome, default=vars))
        room.rename(path)
    room.unlink(missing_ok=True)


def has_outcome(run: Run) -> bool:
    """A quick proof that the run has ended. One without may have ended too, which only its state tells."""
    return files.exists(run.launch_dir(run.last_launch()) / OUTCOME)


def read_outcome(run: Run, launch: int) -> Outcome | None:
    path = run.launch_dir(launch) / OUTCOME
    if not files.exists(path):
        return None
    return files.build(Outcome, _with_diagnosis(files.read_required(path)))


def has_completed(run: Run, launch: int) -> bool:
    outcome = read_outcome(run, launch)
    return outcome is not None and outcome.state == "completed"


def _with_diagnosis(stored: files.Json) -> files.Json:
    if not stored["diagnosis"]:
        return stored
    return {**stored, "diagnosis": files.build(Diagnosis, stored["diagnosis"])}
