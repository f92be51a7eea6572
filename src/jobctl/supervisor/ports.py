"""Ports for the ranks to meet on, which no other job can take in the meantime.

A socket that is bound with SO_REUSEADDR but not listening keeps the kernel from handing its port to anyone
else, while rank 0 can still listen on it.
"""

import contextlib
import socket
import sys
from collections.abc import Iterator
from typing import NamedTuple

from jobctl.core.backends import ranks
from jobctl.core.errors import SchedulerError


class Rendezvous(NamedTuple):
    host: str
    torch_port: int
    agreement_port: int


@contextlib.contextmanager
def reserved_here() -> Iterator[Rendezvous]:
    with socket.socket() as first, socket.socket() as second:
        for held in (first, second):
            held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            held.bind(("", 0))
        yield Rendezvous(socket.gethostname(), first.getsockname()[1], second.getsockname()[1])


@contextlib.contextmanager
def reserved_on(node: str, runtime: list[str]) -> Iterator[Rendezvous]:
    """For a supervisor that is not on the first node, as under salloc."""
    with ranks.start_beside(node, [*runtime, "reserve-ports"]) as holder:
        words = next((line.split() for line in holder.stdout or [] if line.startswith(b"ports ")), None)
        if words is None:
            raise SchedulerError(f"srun could not start a task on {node}")
        yield Rendezvous(words[1].decode(), int(words[2]), int(words[3]))


def main() -> int:
    with reserved_here() as meeting:
        print("ports", *meeting, flush=True)
        sys.stdin.read()
    return 0
