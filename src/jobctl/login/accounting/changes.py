"""The changes that would save the most GPU-hours."""

import os
import shlex
from dataclasses import dataclass, field
from pathlib import Path

from jobctl.core.backends.history import PastAllocation
from jobctl.core.units import counted
from jobctl.login.accounting import job_files, verdicts
from jobctl.login.accounting.verdicts import Verdict
from jobctl.login.config.document import label

IDLE_GPUS = "idle_gpus"

_MOST_CHANGES = 3
_SAVE_AND_GO_ON = (
    "save before a job is cut off, and go on from there. jobctl does that for a script that trains with a "
    "transformers Trainer, and you edit nothing"
)
# For the causes that SLURM's own record gives.
_ADVICE = {
    "time_limit": f"raise --time, or {_SAVE_AND_GO_ON}",
    **dict.fromkeys(("requeued", "preempted"), _SAVE_AND_GO_ON),
    "node_failure": "save checkpoints as you train, and start again from the last one",
    "host_oom": "raise --mem, or use fewer data-loader workers",
    "unknown": "read the end of their logs, which name no cause that jobctl knows",
    IDLE_GPUS: "ask for fewer GPUs, or start a process on each. Even at its peak, the work would have fitted on fewer",
}
_NO_LOG = "keep a log for each job, as with --output=%x-%j.out, since only that can say why it failed"
_LOGS_NOT_READ = "leave out --no-logs to learn why these fail"


@dataclass(frozen=True)
class Change:
    """Something to do about one cause."""

    cause: str
    gpu_hours: float  # the most that it would have saved
    jobs: int
    advice: str
    job_id: str  # of the job that lost the most
    commands: list[str]  # to try on that job
    remarks: list[str]


@dataclass
class Loss:
    """What one cause has cost, while that is summed."""

    gpu_hours: float = 0.0
    job_ids: set[str] = field(default_factory=set)
    shown_as_completed: int = 0
    worst: "Example | None" = None

    def add(self, example: "Example") -> None:
        self.gpu_hours += example.gpu_hours
        self.job_ids.add(example.allocation.job_id)
        if example.allocation.state == "COMPLETED" and example.verdict.outcome == verdicts.FAILED:
            self.shown_as_completed += 1
        if self.worst is None or example.gpu_hours > self.worst.gpu_hours:
            self.worst = example


@dataclass(frozen=True, slots=True)
class Example:
    """One allocation that lost GPU-hours."""

    allocation: PastAllocation
    verdict: Verdict
    owner: verdicts.Owner | None
    gpu_hours: float


def advice_on(verdict: Verdict) -> str | None:
    if verdict.cause == verdicts.UNKNOWN and verdict.log_problem == verdicts.NOT_READ:
        return _LOGS_NOT_READ
    if verdict.cause == verdicts.UNKNOWN and verdict.log_problem:
        return _NO_LOG
    return verdict.advice or _ADVICE.get(verdict.cause)


def largest(losses: dict[str, Loss]) -> list[Change]:
    changes = [_change(loss, loss.worst) for loss in losses.values() if loss.worst and loss.gpu_hours]
    return sorted(changes, key=lambda change: change.gpu_hours, reverse=True)[:_MOST_CHANGES]


def _change(loss: Loss, worst: Example) -> Change:
    cause = worst.verdict.cause
    commands = []
    remarks = []
    if loss.shown_as_completed:
        remarks.append(
            f"SLURM shows {counted(loss.shown_as_completed, 'job')} with this cause as COMPLETED, although a step "
            "failed. Under jobctl, such a job fails."
        )
    if worst.owner and worst.owner.run_id and cause != IDLE_GPUS:
        commands.append(f"jobctl why {worst.owner.run_id}")
    elif worst.verdict.log and worst.verdict.outcome == verdicts.FAILED:
        commands.append(f"jobctl why {_as_argument(worst.verdict.log)}")
    call = job_files.sbatch_call(worst.allocation)
    can_move_to_jobctl = not worst.owner and cause != IDLE_GPUS
    if can_move_to_jobctl and call and call.script and os.path.isfile(call.script):
        commands.append(_submit_command(worst.allocation.workdir, call.script))
        if worst.verdict.outcome == verdicts.FAILED:
            remarks.append("Mend the cause before you submit it.")
        if call.options.keys() - {"parsable", "wait"}:
            remarks.append("First move the options that you gave to sbatch into the script's #SBATCH lines.")
        if call.has_arguments:
            remarks.append("Add -- and the script's arguments.")
    elif can_move_to_jobctl and worst.verdict.outcome != verdicts.FAILED:
        remarks.append("Submit it with `jobctl submit job.sbatch`, or `jobctl submit --gpus N --time T -- COMMAND`.")
    advice = advice_on(worst.verdict) or "read the job's log"
    return Change(cause, loss.gpu_hours, len(loss.job_ids), advice, worst.allocation.job_id, commands, remarks)


def _submit_command(workdir: str, script: str) -> str:
    """A script's relative paths start where it is submitted."""
    if os.path.realpath(workdir) == os.path.realpath("."):
        return f"jobctl submit {_as_argument(script)}"
    if Path(script).is_relative_to(workdir):
        script = os.path.relpath(script, workdir)
    return f"cd {shlex.quote(workdir)} && jobctl submit {shlex.quote(script)}"


def _as_argument(path: str) -> str:
    short = label(Path(path))
    if short.startswith("-"):
        return shlex.quote(path)
    return shlex.quote(short)
