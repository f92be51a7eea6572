"""What batching needs to know of a task. `tasks/base.py` describes each part."""

from collections.abc import Callable
from typing import Any, Protocol

from jobctl.core.store.files import Json
from jobctl.core.store.spec import JobSpec
from jobctl.ranks.session.context import RankContext

LengthsOf = Callable[[str], Any]  # from a column's name to the length of each example's list, as a numpy array


class BatchedTask(Protocol):
    context: RankContext
    spec: JobSpec
    settings: Json
    args: Any
    trainer: Any
    on_gpu: bool
    with_images: bool
    micro_batch: int
    regroups: bool
    takes_flat_batches: bool

    @property
    def global_batch_size(self) -> int: ...

    @property
    def can_flatten(self) -> bool: ...

    def why_loss_needs_its_batches(self) -> str | None: ...

    def sizes(self, lengths_of: LengthsOf, *, are_flat: bool) -> tuple[Any, Any]: ...

    def loss_items(self, batch: Json) -> int: ...
