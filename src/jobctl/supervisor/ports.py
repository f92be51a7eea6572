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
    """Ports on another node, for a supervisor that is not on the first node, as under salloc."""
    with ranks.start_beside(node, [*runtime, "reserve-ports"]) as holder:
        assert holder.stdout is not None
        for line in holder.stdout:
            if line.startswith(b"ports "):
                _, host, torch_port, agreement_port = line.split()
                yield Rendezvous(host.decode(), int(torch_port), int(agreement_port))
                return
        raise SchedulerError(f"srun could not start a task on {node}")


def main() -> int:
    """Holds the ports for `reserved_on`, until its input ends."""
    with reserved_here() as rendezvous:
        print("ports", *rendezvous, flush=True)
        sys.stdin.read()
    return 0
