"""batching.json: how the ranks of an attempt batch their rows, and what they could still do to save memory."""

from __future__ import annotations

from dataclasses import dataclass

from jobctl.core.store import files
from jobctl.core.store.run import Run

_FILE = "batching.json"


@dataclass(frozen=True)
class Batching:
    description: str | None  # None for a task that is never regrouped
    is_regrouped: bool
    micro_batch: int
    rows_a_rank: int  # in one step
    may_shrink: bool  # smaller micro-batches would train the same model
    may_recompute: bool  # gradient checkpointing is off, and the model has it


def write(run: Run, attempt: int, batching: Batching) -> None:
    files.write_json(run.attempt_dir(attempt) / _FILE, batching)


def read(run: Run, attempt: int) -> Batching | None:
    """None until a built-in task has its model on the GPUs."""
    return files.read_as(Batching, run.attempt_dir(attempt) / _FILE)
