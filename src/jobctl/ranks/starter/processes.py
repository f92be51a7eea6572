"""The program's processes, seen through /proc. They stay in our process group, where SLURM finds them."""

from __future__ import annotations

import ctypes
import os
import resource
import signal
from pathlib import Path

from jobctl.core.debug_log import passing_over

# Two of the states in /proc/PID/stat.
STOPPED = "T"
_ZOMBIE = "Z"

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_libc = ctypes.CDLL(None)


def adopt_orphans() -> None:
    """Keeps the program's orphans as our descendants, so that none holds a GPU in the next attempt."""
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))


def stat_fields(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat after the program's name, which may itself hold spaces and brackets."""
    _, _, fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")
    return fields.split()


def io_counts(pid: int) -> dict[str, int]:
    """The counters of /proc/PID/io, by name."""
    counts = {}
    for line in Path(f"/proc/{pid}/io").read_text().splitlines():
        name, count = line.split(": ")
        counts[name] = int(count)
    return counts


def _children_by_parent() -> dict[int, dict[int, str]]:
    """For each process, the state of each of its children."""
    children: dict[int, dict[int, str]] = {}
    for name in os.listdir("/proc"):
        if not name.isdecimal():
            continue
        pid = int(name)
        with passing_over(OSError, ValueError):
            state, parent = stat_fields(pid)[:2]
            siblings = children.setdefault(int(parent), {})
            siblings[pid] = state.decode()
    return children


def children_of(parent: int) -> list[int]:
    return list(_children_by_parent().get(parent, {}))


def descendants() -> dict[int, str]:
    """The state of each process below this one, parents first."""
    children = _children_by_parent()
    states: dict[int, str] = {}
    unvisited = [os.getpid()]
    while unvisited:
        own_children = children.get(unvisited.pop(0), {})
        states.update(own_children)
        unvisited.extend(own_children)
    return states


def written_bytes(pids: list[int]) -> int:
    """The bytes written by calls and through mapped files, including those of children that were waited for."""
    total = 0
    for pid in pids:
        with passing_over(OSError):
            counts = io_counts(pid)
            total += counts["wchar"] + counts["write_bytes"]
    return total


def any_alive() -> bool:
    return any(state != _ZOMBIE for state in descendants().values())


def send_to_descendants(number: signal.Signals) -> None:
    send(list(descendants()), number)


def send(pids: list[int], *signals: signal.Signals) -> None:
    for pid in pids:
        with passing_over(ProcessLookupError, PermissionError):
            for number in signals:
                os.kill(pid, number)


def abort(pid: int) -> None:
    """Makes Python print its stacks and die, even if stopped, without a core file of many gigabytes."""
    with passing_over(OSError):
        resource.prlimit(pid, resource.RLIMIT_CORE, (0, 0))
    send([pid], signal.SIGABRT, signal.SIGCONT)


def outermost_python(pids: list[int]) -> int | None:
    for pid in pids:
        with passing_over(OSError):
            if "python" in os.path.basename(os.readlink(f"/proc/{pid}/exe")):
                return pid
    return None
