"""Heartbeats from within long work, so that the watchdog does not take it for a hang."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from jobctl.ranks.starter import processes

_LOOK_EVERY_S = 2.0
# More than the idle threads of NCCL and gloo use, and more than the heartbeats themselves write.
_LEAST_SHARE_OF_A_CORE = 0.02
_LEAST_BYTES = 100_000


class _Work(NamedTuple):
    cpu_s: float
    disk_bytes: int


def at_each_forward_pass(model: Any, pulse: Callable[[], None]) -> list[Any]:
    """Returns the hooks' handles. They sit on the embeddings, since `generate` passes by a model's wrappers."""

    def hook(*_: Any) -> None:
        if not torch.compiler.is_compiling():
            pulse()

    embeddings = [module for module in model.modules() if isinstance(module, torch.nn.Embedding)]
    return [module.register_forward_hook(hook) for module in embeddings]


@contextlib.contextmanager
def while_busy(pulse: Callable[[], None], look_every_s: float = _LOOK_EVERY_S) -> Iterator[None]:
    """For library code without hooks: beats while this process or its children compute, read or write.

    Not for work with a collective in it, since a rank that waits for NCCL computes too.
    """
    has_ended = threading.Event()

    def watch() -> None:
        before = _work_so_far()
        while not has_ended.wait(look_every_s):
            now = _work_so_far()
            has_computed = now.cpu_s - before.cpu_s > _LEAST_SHARE_OF_A_CORE * look_every_s
            if has_computed or now.disk_bytes - before.disk_bytes > _LEAST_BYTES:
                pulse()
            before = now

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        has_ended.set()
        watcher.join()


def _work_so_far() -> _Work:
    """The work of this process and its descendants, without the calling thread's own."""
    children = list(processes.descendants())
    other_threads_cpu_s = time.process_time() - time.thread_time()
    cpu_s = other_threads_cpu_s + sum(_cpu_s_of(pid) for pid in children)
    disk_bytes = sum(_disk_bytes_of(pid) for pid in [os.getpid(), *children])
    return _Work(cpu_s, disk_bytes)


def _cpu_s_of(pid: int) -> float:
    """The process's CPU time, with that of the children that it has waited for."""
    try:
        fields = processes.stat_fields(pid)
    except OSError:  # it has just ended
        return 0
    ticks = sum(int(field) for field in fields[11:15])  # utime, stime, cutime and cstime
    return ticks / os.sysconf("SC_CLK_TCK")


def _disk_bytes_of(pid: int) -> int:
    try:
        counts = processes.io_counts(pid)
    except OSError:  # it has just ended, or the kernel does not count
        return 0
    return counts["read_bytes"] + counts["write_bytes"]
