"""What `task: generate` writes: each rank's finished batches, and at the end one file in the input's order."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jobctl.core.store import files
from jobctl.core.store.run import Run

COLUMN = "generation"
_BATCHES = "generated-batches"


def output_path(run: Run) -> Path:
    return run.dir / "generations.jsonl"


def batches_dir(run: Run) -> Path:
    return run.dir / _BATCHES


def batches_path(run: Run, attempt: int, rank: int) -> Path:
    """No file is appended to by two attempts, so a line that a kill has torn is always the last."""
    return batches_dir(run) / f"attempt-{attempt}-rank-{rank}.jsonl"


def append_batch(path: Path, by_row: dict[int, Any], cut_off: int) -> None:
    """`cut_off` of these generations reached the limit on new tokens."""
    with path.open("a") as file:
        file.write(json.dumps({"rows": list(by_row.items()), "cut_off": cut_off}) + "\n")
        file.flush()
        os.fsync(file.fileno())


def read_batches(run: Run) -> Iterator[tuple[dict[int, Any], int]]:
    for name in files.names_in(batches_dir(run)):
        for batch in files.read_events(batches_dir(run) / name):
            yield dict(batch["rows"]), batch["cut_off"]


def rows_done(run: Run) -> set[int]:
    rows: set[int] = set()
    for by_row, _ in read_batches(run):
        rows.update(by_row)
    return rows
