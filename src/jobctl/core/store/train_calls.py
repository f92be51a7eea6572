"""calls/: a record for each call of `train()` that jobctl's hook has joined. A program may train several times."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from jobctl.core.store import files
from jobctl.core.store.run import Run

# In an attempt's folder.
HOOK_LOADED = "hook-loaded"  # some Python of the job has loaded the hook; sitecustomize.py has this name too
_WHY_NOT = "not-attached.txt"
_SIDE_BY_SIDE = "side-by-side"


@dataclass(frozen=True)
class TrainCall:
    """One call of `train()`, through all the attempts that go on with it."""

    number: int
    settings: str  # those that tell it from the program's other calls
    output_dir: str
    step_offset: int  # the run's step is this plus the trainer's
    launch: int
    attempt: int  # the latest that has made this call
    has_returned: bool = False  # in that attempt
    training_loss: float = 0.0
    metrics: files.Json = field(default_factory=dict)


def write(run: Run, call: TrainCall) -> None:
    files.write_json(_folder(run) / f"{call.number}.json", call, durable=True)


def read_all(run: Run) -> list[TrainCall]:
    folder = _folder(run)
    paths = [folder / name for name in files.names_in(folder) if name.endswith(".json")]
    return sorted(files.read_each_as(TrainCall, paths), key=lambda call: call.number)


def has_broken_off(run: Run, attempt: int) -> bool:
    """Whether the last `train()` that this attempt called has failed to return."""
    calls = [call for call in read_all(run) if call.attempt == attempt]
    return bool(calls) and not calls[-1].has_returned


def mark_side_by_side(run: Run) -> None:
    """Records that the program runs several trainers at once. A run has one step, so the hook then joins none."""
    files.write_bytes(_folder(run) / _SIDE_BY_SIDE, b"")


def are_side_by_side(run: Run) -> bool:
    return files.exists(_folder(run) / _SIDE_BY_SIDE)


def write_why_not_attached(attempt_dir: Path, reason: str) -> None:
    files.write_text(attempt_dir / _WHY_NOT, reason)


def read_why_not_attached(attempt_dir: Path) -> str:
    """Empty if the hook has given no reason."""
    return files.read_tail(attempt_dir / _WHY_NOT, 1000).decode(errors="replace")


def _folder(run: Run) -> Path:
    return run.dir / "calls"
