"""Sharing work among the ranks."""

import contextlib
import itertools
import json
import math
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist
from accelerate import PartialState

from jobctl.ranks.worker import compat

T = TypeVar("T")
_turns = itertools.count()
_thread = threading.local()
_PATIENCE = timedelta(days=20)
_wait_for_everyone = compat.get(PartialState, "wait_for_everyone")


def _is_alone() -> bool:
    return getattr(_thread, "alone", False)


def _wait_unless_alone(state: Any) -> None:
    if not _is_alone():
        _wait_for_everyone(state)


compat.replace(PartialState, "wait_for_everyone", _wait_unless_alone)


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Lets this thread call library code that would wait for the other ranks."""
    was_alone = _is_alone()
    _thread.alone = True
    try:
        yield
    finally:
        _thread.alone = was_alone


def on_first(work: Callable[[], T]) -> T:
    """Rank 0 works, and all get the result, through JSON. They wait outside any collective, which would time out."""
    if _is_alone():
        return work()
    key = f"jobctl/{next(_turns)}"
    if dist.get_rank() == 0:
        with alone():
            store().set(key, json.dumps(work()))
    store().wait([key], _PATIENCE)
    result: T = json.loads(store().get(key))
    return result


def wait_for_all() -> None:
    """A barrier outside any collective, since the last rank may come an hour after the first."""
    turn = next(_turns)
    keys = [f"jobctl/{turn}/{rank}" for rank in range(dist.get_world_size())]
    store().set(keys[dist.get_rank()], "")
    store().wait(keys, _PATIENCE)


def add_to(counter: str, amount: int) -> int:
    """Adds to a counter that all ranks share, and returns its new value."""
    return int(store().add(f"jobctl/{counter}", amount))


def store() -> Any:
    """The key-value store of torch's process group."""
    return compat.get(dist.distributed_c10d, "_get_default_store")()


def by_batch(count: int, size: int, work: Callable[[range], T]) -> list[T]:
    """Each batch's result, in order, on every rank. The batches are the same for any number of ranks."""
    batches = [range(start, min(start + size, count)) for start in range(0, count, size)]
    world_size = dist.get_world_size()
    own_results = []
    for turn in range(math.ceil(len(batches) / world_size)):
        # With sharded weights every rank must run every forward pass, so one without a batch repeats the last.
        index = min(turn * world_size + dist.get_rank(), len(batches) - 1)
        own_results.append(work(batches[index]))
    wait_for_all()  # some answers are far longer than others
    results_by_rank: list[Any] = [None] * world_size
    dist.all_gather_object(results_by_rank, own_results)
    results = []
    for index in range(len(batches)):
        turn, rank = divmod(index, world_size)
        results.append(results_by_rank[rank][turn])
    return results
