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

T = TypeVar("T")
_turns = itertools.count()
_thread = threading.local()
_PATIENCE = timedelta(days=20)
_wait_for_everyone = PartialState.wait_for_everyone
PartialState.wait_for_everyone = lambda state: None if getattr(_thread, "alone", False) else _wait_for_everyone(state)


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Lets this thread call library code that would wait for the other ranks."""
    before, _thread.alone = getattr(_thread, "alone", False), True
    try:
        yield
    finally:
        _thread.alone = before


def on_first(work: Callable[[], T]) -> T:
    """Rank 0 works, and all get the result, through JSON. They wait outside any collective, which would time out."""
    if getattr(_thread, "alone", False):
        return work()
    key = f"jobctl/{next(_turns)}"
    if dist.get_rank() == 0:
        with alone():
            store().set(key, json.dumps(work()))
    store().wait([key], _PATIENCE)
    result: T = json.loads(store().get(key))
    return result


def wait_for_all() -> None:
    """Outside any collective, since the last rank may come an hour after the first."""
    turn = next(_turns)
    keys = [f"jobctl/{turn}/{rank}" for rank in range(dist.get_world_size())]
    store().set(keys[dist.get_rank()], "")
    store().wait(keys, _PATIENCE)


def add_to(counter: str, amount: int) -> int:
    """Adds to a counter that all ranks share, and returns its new value."""
    return int(store().add(f"jobctl/{counter}", amount))


def store() -> Any:
    return dist.distributed_c10d._get_default_store()


def by_batch(count: int, size: int, work: Callable[[range], T]) -> list[T]:
    """Each batch's result, in order, on every rank. The batches are the same for any number of ranks."""
    batches = [range(start, min(start + size, count)) for start in range(0, count, size)]
    rank, ranks = dist.get_rank(), dist.get_world_size()
    # With sharded weights every rank must run every forward pass, so one without a batch runs a spare.
    own = [work(batches[min(turn * ranks + rank, len(batches) - 1)]) for turn in range(math.ceil(len(batches) / ranks))]
    wait_for_all()  # some answers are far longer than others
    gathered: list[Any] = [None] * ranks
    dist.all_gather_object(gathered, own)
    return [gathered[index % ranks][index // ranks] for index in range(len(batches))]
