"""What SLURM knows of the main memory that the steps of a running job have used."""

import re
from typing import NamedTuple

from jobctl.core.backends.commands import call

_ANSWER_S = 10
_BESIDE_THE_RANKS = ("jobctl-aside", "jobctl-service")
_PEAK_FIELDS = "MaxRSS,TRESUsageInTot"
_UNITS = " KMGTP"


class StepMemory(NamedTuple):
    id: str  # as 123.0
    state: str
    peak_bytes: float  # on one node; SLURM samples it, so it may have been higher
    limit_bytes: float  # on one node; 0 if SLURM does not allot memory


def of_last_step(job_id: str) -> StepMemory | None:
    """The newest step that srun has started. Its peak is known only once its state is no longer RUNNING."""
    numbered = [row for row in _rows(job_id) if row[0].rpartition(".")[2].isdecimal()]
    if not numbered:
        return None
    step_id, state, nodes, allotted, largest_task, all_tasks = numbered[-1]
    node_count = int(nodes)
    peak_bytes = _peak_bytes(largest_task, all_tasks, node_count)
    return StepMemory(step_id, state.partition(" ")[0], peak_bytes, _memory_in(allotted) / node_count)


def of_batch_script(job_id: str) -> StepMemory | None:
    """What the script has run outside any step. The script still runs, so only sstat has its peak."""
    for step_id, state, _, allotted, *_ in _rows(job_id):
        if not step_id.endswith(".batch"):
            continue
        argv = ["sstat", "--noheader", "-P", f"--jobs={step_id}", f"--format={_PEAK_FIELDS}"]
        largest_task, _, all_tasks = call(argv, timeout_s=_ANSWER_S).strip().partition("|")
        return StepMemory(step_id, state, _peak_bytes(largest_task, all_tasks, 1), _memory_in(allotted))
    return None


def _rows(job_id: str) -> list[list[str]]:
    fields = f"--format=JobIDRaw,State,NNodes,AllocTRES,{_PEAK_FIELDS},JobName"
    rows = []
    for line in call(["sacct", "--noheader", "-P", f"--jobs={job_id}", fields], timeout_s=_ANSWER_S).splitlines():
        *row, name = line.split("|", 6)
        # The id of an array's last task is also the array's, for which sacct lists every task.
        is_step = len(row) == 6 and row[0].startswith(f"{job_id}.") and row[2].isdecimal() and row[2] != "0"
        if is_step and name not in _BESIDE_THE_RANKS:
            rows.append(row)
    return rows


def _peak_bytes(largest_task: str, all_tasks: str, node_count: int) -> float:
    return max(_bytes_in(largest_task), _memory_in(all_tasks) / node_count)


def _memory_in(tres: str) -> float:
    memory = re.search(r"(?:^|,)mem=([^,]+)", tres)
    if memory is None:
        return 0
    return _bytes_in(memory[1])


def _bytes_in(size: str) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([KMGTP]?)", size)
    if match is None:
        return 0
    return float(match[1]) * 2.0 ** (10 * _UNITS.index(match[2] or " "))
