"""What jobs asked for, against what they used."""

import functools
import math
import re
from dataclasses import dataclass

from jobctl.core import units
from jobctl.core.backends.history import PastAllocation

TIME = "time"
CPUS = "cpus"
MEMORY = "memory"
GPUS = "gpus"

_UNITS = {TIME: "GPU-hours", CPUS: "CPU-hours", MEMORY: "GiB-hours", GPUS: "GPU-hours"}
_GIB_IN = {"": 2**-30, "K": 2**-20, "M": 2**-10, "G": 1, "T": 2**10, "P": 2**20}
_CPUS = re.compile(r"(?:^|,)cpu=(\d+)")
_MEMORY = re.compile(r"(?:^|,)mem=([\d.]+)([KMGTP]?)")
_UTILISATION = re.compile(r"gres/gpuutil=(\d+)")
_MIG_SLICE = re.compile(r"gres/gpu:[^=,]*\dg\.\d+gb")  # whose use NVML does not report
_SAMPLED_ENOUGH_S = 600  # SLURM samples every 30 s by default, and can miss all the work of a shorter job


@dataclass
class Request:
    """One resource, summed over the jobs of which SLURM recorded its use."""

    resource: str
    unit: str
    jobs: int = 0
    asked: float = 0.0
    used: float = 0.0


class Requests:
    """Sums over completed jobs. A job that was cut short says nothing of what it would have needed."""

    def __init__(self) -> None:
        self._sums = {resource: Request(resource, unit) for resource, unit in _UNITS.items()}

    def add(self, allocation: PastAllocation, gpus: int, share: float) -> float:
        """Counts this share of the allocation. Returns its idle GPU-hours."""
        hours = allocation.elapsed_s * share / 3600
        if allocation.time_limit_s:
            self._count(TIME, units.gpu_hours(gpus, allocation.time_limit_s * share), gpus * hours)
        cpus, memory_gib = _cpus_and_memory_gib(allocation.tres)
        cpu_s = _cpu_s(allocation.cpu_time)
        if cpu_s:
            self._count(CPUS, cpus * hours, cpu_s * share / 3600)
        # The steps may have run side by side, so their peaks are added.
        peak_gib = sum(_memory_gib(step.usage) for step in allocation.steps)
        if peak_gib:
            self._count(MEMORY, memory_gib * hours, peak_gib * hours)
        busy_gpus = _busy_gpus(allocation)
        if busy_gpus is None:
            return 0.0
        self._count(GPUS, gpus * hours, busy_gpus * hours)
        return max(0, gpus - busy_gpus) * hours

    def known(self) -> list[Request]:
        """A cluster that cannot measure its GPUs records a use of 0 for every job."""
        return [request for request in self._sums.values() if request.used]

    def _count(self, resource: str, asked: float, used: float) -> None:
        request = self._sums[resource]
        request.jobs += 1
        request.asked += asked
        request.used += min(asked, used)


@functools.lru_cache(maxsize=1000)
def _cpus_and_memory_gib(tres: str) -> tuple[int, float]:
    cpus = _CPUS.search(tres)
    if cpus is None:
        return 0, _memory_gib(tres)
    return int(cpus[1]), _memory_gib(tres)


def _memory_gib(tres: str) -> float:
    stated = _MEMORY.search(tres)
    if stated is None:
        return 0.0
    return float(stated[1]) * _GIB_IN[stated[2]]


def _cpu_s(text: str) -> float:
    """From [DD-][HH:]MM:SS[.mmm]. It is 0 where SLURM gathers nothing."""
    whole, _, milliseconds = text.partition(".")
    try:
        return units.parse_duration_s(whole) + int(milliseconds or 0) / 1000
    except ValueError:
        return 0.0


def _busy_gpus(allocation: PastAllocation) -> int | None:
    """How many GPUs could have done the work at its peak, at 100 points of utilisation each. None if unknown."""
    if allocation.elapsed_s < _SAMPLED_ENOUGH_S:
        return None
    points = [int(stated) for step in allocation.steps for stated in _UTILISATION.findall(step.usage)]
    if not points or _MIG_SLICE.search(allocation.tres):
        return None
    return math.ceil(sum(points) / 100)
