"""The program's processes, seen through /proc. They stay in our process group, where SLURM finds them."""

import ctypes
import os
import resource
import signal
from pathlib import Path

from jobctl.core.debug_log import passing_over

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_libc = ctypes.CDLL(None)


def adopt_orphans() -> None:
    """So that what the program leaves behind is still ours to find, and holds no GPU in the next attempt."""
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))


def _children() -> dict[int, list[tuple[int, str]]]:
    children: dict[int, list[tuple[int, str]]] = {}
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with passing_over(OSError, ValueError):
            state, parent = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[:2]
            children.setdefault(int(parent), []).append((int(pid), state.decode()))
    return children


def children_of(parent: int) -> list[int]:
    return [pid for pid, _ in _children().get(parent, [])]


def descendants() -> dict[int, str]:
    """Each process below this one with its state, such as T for stopped, parents first."""
    children = _children()
    found = list(children.get(os.getpid(), []))
    for child, _ in found:
        found += children.get(child, [])
    return dict(found)


def written_bytes(pids: list[int]) -> int:
    """By write calls and through mapped files. It includes the children that they have waited for."""
    total = 0
    for pid in pids:
        with passing_over(OSError):
            counts = dict(line.split(": ") for line in Path(f"/proc/{pid}/io").read_text().splitlines())
            total += int(counts["wchar"]) + int(counts["write_bytes"])
    return total


def any_alive() -> bool:
    return bool(set(descendants().values()) - {"Z"})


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
