"""What stands in for a trainer's data loader, where jobctl keeps the place in the data itself."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jobctl.core.store import checkpoints, files
from jobctl.core.store.files import Json
from jobctl.ranks.session.context import RankContext


@dataclass
class Feed:
    """Endless, so that no step is short, and never read ahead, so that its state is that of the step."""

    batches: Iterator[Any]
    state: Callable[[], Json]
    steps_per_epoch: float | None = None
    is_shared: bool = False  # one state serves all ranks

    def __iter__(self) -> Iterator[Any]:
        return self.batches

    def ends_epoch(self, step: int) -> bool:
        every = self.steps_per_epoch
        return bool(every and step // every > (step - 1) // every)

    def save(self, folder: Path, rank: int) -> None:
        if rank == 0 or not self.is_shared:
            files.write_json(folder / f"{checkpoints.FEED}{rank}.json", self.state())


def saved_state(context: RankContext, *, is_shared: bool) -> Json | None:
    """None at the start. On another number of ranks, all go back to the start of rank 0's window."""
    folder = context.resume_from
    saved = checkpoints.read(folder) if folder and context.resumed_step else None
    if folder is None or saved is None:
        return None
    same_ranks = saved.ranks == context.world_size
    state: Json = files.read_json(
        folder / f"{checkpoints.FEED}{context.rank if same_ranks and not is_shared else 0}.json"
    )
    if is_shared or same_ranks:
        return state
    if context.rank == 0:
        print(f"the stream is shared anew among {context.world_size} ranks: a few rows come again or are skipped")
    return state | {"used": 0, "left_over": []}
