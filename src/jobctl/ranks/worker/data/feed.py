"""The stand-in for a trainer's data loader, where jobctl keeps the place in the data itself."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jobctl.core.store import checkpoints, files
from jobctl.core.store.files import Json
from jobctl.ranks.session.context import RankContext


@dataclass
class Feed:
    """Batches for the trainer: endless, so that no step is short, and never read ahead, so that `state` is exact."""

    batches: Iterator[Any]
    state: Callable[[], Json]
    steps_per_epoch: float | None = None
    is_shared: bool = False  # one state serves all ranks

    def __iter__(self) -> Iterator[Any]:
        return self.batches

    def ends_epoch(self, step: int) -> bool:
        if not self.steps_per_epoch:
            return False
        return step // self.steps_per_epoch > (step - 1) // self.steps_per_epoch

    def save(self, folder: Path, rank: int) -> None:
        if rank == 0 or not self.is_shared:
            files.write_json(_state_path(folder, rank), self.state())


def saved_state(context: RankContext, *, is_shared: bool) -> Json | None:
    """This rank's state in the checkpoint that it goes on from. None at the start."""
    folder = context.resume_from
    if folder is None or not context.resumed_step:
        return None
    checkpoint = checkpoints.read(folder)
    if checkpoint is None:
        return None
    if is_shared:
        return _read_state(folder, 0)
    if checkpoint.ranks == context.world_size:
        return _read_state(folder, context.rank)
    # On another number of ranks, all go back to the start of rank 0's window.
    if context.rank == 0:
        print(f"the stream is shared anew among {context.world_size} ranks: a few rows come again or are skipped")
    return _read_state(folder, 0) | {"used": 0, "left_over": []}


def _read_state(folder: Path, rank: int) -> Json:
    state: Json = files.read_json(_state_path(folder, rank))
    return state


def _state_path(folder: Path, rank: int) -> Path:
    return folder / f"{checkpoints.FEED}{rank}.json"
