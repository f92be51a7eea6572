"""The steps of a user's batch script: ending them, and finding a failure that the script's exit code hides."""

import time

from jobctl.core.backends import steps
from jobctl.core.backends.queries import NoAccounting
from jobctl.core.backends.steps import Step
from jobctl.core.debug_log import passing_over
from jobctl.core.errors import SchedulerError
from jobctl.core.store import attempts, files, protocol
from jobctl.core.store.attempts import Attempt
from jobctl.supervisor.context import JobContext

_PATIENCE_S = 15
# A step is named after its command. No training depends on the work of these.
_PROBES = (
    "nvidia-smi", "rocm-smi", "amd-smi", "dcgmi", "nvcc", "ibstat", "ibv_devinfo", "ip", "ping", "hostname", "uname",
    "lscpu", "free", "df", "du", "ls", "cat", "grep", "find", "stat", "which", "test", "false", "printenv",
    "ps", "pgrep", "pkill", "killall", "tensorboard",
)  # fmt: skip
_FAILED = ("FAILED", "OUT_OF_MEMORY", "NODE_FAIL", "TIMEOUT")
_SIGNALS_OF_AN_ORDER = ("0", "9", "15")  # as when a step is left in the background, or the script ends it


def end_all(context: JobContext) -> None:
    """Call once the script's shell is gone, so that it cannot go on to its next line."""
    if context.allocation is None or context.terminated_by:  # SLURM is ending them
        return
    deadline = time.monotonic() + _PATIENCE_S
    with passing_over(SchedulerError):
        while time.monotonic() < deadline:
            step_ids = steps.running(context.allocation.job_id)
            if not step_ids:
                return
            context.killed_step_ids.update(step_ids)
            with passing_over(SchedulerError):  # one has just ended
                steps.kill(step_ids)
            time.sleep(0.5)


def hidden_failure(context: JobContext, attempt: Attempt) -> str | None:
    """What has failed in a script that exited with 0, as after `srun train; echo done`."""
    noted = files.read_tail(context.run.attempt_dir(attempt.number) / protocol.FAILED_COMMANDS, 1 << 16)
    if noted:
        code, _, command = noted.decode(errors="replace").splitlines()[0].partition(" ")
        return f"`{command[:200]}` exited with code {code}"
    if context.allocation is None:
        return None
    with passing_over(SchedulerError):
        if steps.has_any_failed(context.allocation.job_id):
            return _failed_step(context, context.allocation.job_id, attempt)
    return None


def _failed_step(context: JobContext, job_id: str, attempt: Attempt) -> str | None:
    try:
        ended = _steps_once_accounted(job_id, attempt)
    except NoAccounting:
        is_first_in_allocation = attempt.number == 1
        return "one of its srun steps failed" if is_first_in_allocation else None
    log = attempts.rank_log(context.run.attempt_dir(attempt.number), 0)
    is_failed_task_unexplained = steps.log_tells_of_failed_task(log) and all(step.state != "FAILED" for step in ended)
    for index, step in enumerate(ended):
        has_crashed = _has_crashed(context, step)
        was_ended_by_failure = step.state == "CANCELLED" and (has_crashed or is_failed_task_unexplained)
        is_made_good = any(_makes_good(context, later, step) for later in ended[index + 1 :])
        if (step.state in _FAILED or was_ended_by_failure) and not is_made_good:
            return f"its step {step.id} ({step.name}) ended {step.state}, with code {step.exit_code}"
    return None


def _has_crashed(context: JobContext, step: Step) -> bool:
    """Whether a signal that the script has not sent ended the step, as when memory runs out."""
    signal_number = step.exit_code.partition(":")[2]
    if signal_number not in _SIGNALS_OF_AN_ORDER:
        return True
    if step.was_ended_on_request or step.id in context.killed_step_ids:
        return False
    assert context.spec.batch is not None
    return not context.spec.batch.kills_by_name


def _makes_good(context: JobContext, later: Step, failed: Step) -> bool:
    """Whether the script has tried again with success, or could do without the step, as in `srun df || true`."""
    if later.state != "COMPLETED":
        return False
    assert context.spec.batch is not None
    if failed.name in _PROBES or failed.name in context.spec.batch.tools_allowed_to_fail:
        return True
    return later.name == failed.name and later.elapsed_s >= failed.elapsed_s


def _steps_once_accounted(job_id: str, attempt: Attempt) -> list[Step]:
    """The attempt's steps. sacct hears of a step some moments after the controller does."""
    deadline = time.monotonic() + _PATIENCE_S
    while True:
        of_attempt = [step for step in steps.accounted(job_id) if step.started_at >= int(attempt.started_at)]
        have_ended = of_attempt and all(step.state != "RUNNING" for step in of_attempt)
        if have_ended or time.monotonic() > deadline:
            return of_attempt
        time.sleep(1)
