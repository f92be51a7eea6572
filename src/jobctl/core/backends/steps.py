"""The steps of the job that this process runs in, which a user's batch script has started with its own `srun`."""

import re
from pathlib import Path
from typing import NamedTuple

from jobctl.core.backends.commands import call
from jobctl.core.store import files

_OURS = "jobctl-"  # the start of the names of jobctl's own steps
# The second is what `srun -K` says, whatever has ended the task. SLURM 22.05 puts its plugin and function first.
_FAILED_TASK = re.compile(rb"srun: error: \S+: tasks? [\d,-]+: Exited with exit code|srun: (\S+: )*Terminating StepId=")
_TAIL_BYTES = 1 << 17


class Step(NamedTuple):
    id: str  # as 123.0
    name: str
    state: str
    exit_code: str  # as 1:0, with the signal second
    started_at: float
    elapsed_s: int
    was_ended_on_request: bool  # as by scancel, or by a signal to its srun


def running(job_id: str) -> list[str]:
    lines = call(["squeue", "--steps", "--noheader", f"--jobs={job_id}", "--format=%i %j"]).splitlines()
    ids = []
    for line in lines:
        step_id, _, name = line.strip().partition(" ")
        if _is_scripts(step_id, name):
            ids.append(step_id)
    return ids


def kill(step_ids: list[str]) -> None:
    call(["scancel", "--signal=KILL", *step_ids])


def has_any_failed(job_id: str) -> bool:
    """The controller knows this at once, but counts every step that the allocation has had."""
    code = re.search(r"DerivedExitCode=(\S+)", call(["scontrol", "--details", "show", "job", job_id]))
    return code is not None and code[1] != "0:0"


def accounted(job_id: str) -> list[Step]:
    fields = "--format=JobID,State,ExitCode,Start,ElapsedRaw,JobName"
    steps = []
    for line in call(["sacct", "--noheader", "-P", f"--jobs={job_id}", fields]).splitlines():
        row = line.split("|", 5)
        if len(row) == 6 and _is_scripts(row[0], row[5]) and row[3].isdecimal():
            step_id, state_in_full, exit_code, start, elapsed_s, name = row
            state, _, requester = state_in_full.partition(" ")  # as in CANCELLED by 1234
            steps.append(Step(step_id, name, state, exit_code, float(start), int(elapsed_s or 0), bool(requester)))
    return steps


def _is_scripts(step_id: str, name: str) -> bool:
    number = step_id.rpartition(".")[2]
    return "." in step_id and number.isdecimal() and not name.startswith(_OURS)


def log_tells_of_failed_task(log: Path) -> bool:
    """sacct shows a step that `srun -K` ended for a failed task just as one that was left in the background."""
    return _FAILED_TASK.search(files.read_tail(log, _TAIL_BYTES)) is not None
