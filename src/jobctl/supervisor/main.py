"""The supervisor of one job, from its first record to its last.

The GPUs are idle until the ranks start, so the supervisor imports what it needs only later when it gets there.
"""

import time
import traceback
from pathlib import Path

from jobctl.core import debug_log
from jobctl.core.backends import allocation
from jobctl.core.debug_log import passing_over
from jobctl.core.diagnosis.causes import diagnose
from jobctl.core.store import attempts, files
from jobctl.core.store.attempts import Diagnosis
from jobctl.core.store.run import Run
from jobctl.supervisor import background, privileges, requeueing, training
from jobctl.supervisor.context import JobContext
from jobctl.supervisor.decision import Next
from jobctl.supervisor.keeper import TRY_AGAIN


def main(run_dir: str, key: str) -> int:
    """The exit code is 0 only if the work is done, so that nothing which depends on the job starts early."""
    if key.startswith("array-"):
        member = _array_member(Path(run_dir), key)
        if member is None:
            return 1
        run, job_key = member
    else:
        run = Run.open(Path(run_dir))
        job_key = key
    debug_log.write_to_file(run.debug_log(job_key))
    context = JobContext(run, job_key)
    if context.submission.prepares:
        return _prepare(context)
    if context.submission.step is None:
        return _train(context)
    return _evaluate(context, context.submission.step)


def _array_member(group_dir: Path, key: str) -> tuple[Run, str] | None:
    """The run that this task of a sweep's array stands for, and the key of its job."""
    from jobctl.core.reconcile import arrays
    from jobctl.core.store import groups

    group = groups.open_group(group_dir)
    here = allocation.current()
    if group is None or here is None:
        return None
    return arrays.member_of_task(group, key, here.job_id)


def _prepare(context: JobContext) -> int:
    from jobctl.supervisor import preparation

    context.write_clock()
    with background.in_background(context):
        succeeded = preparation.supervise(context)
    _wind_up(context)
    if succeeded:
        return 0
    return 1


def _evaluate(context: JobContext, step: int) -> int:
    from jobctl.supervisor import evaluation

    if context.allocation is None:
        evaluation.await_turn(context)
    tries = evaluation.claim_steps(context, step)  # before the clock, which tells others that this job takes no more
    context.write_clock()
    with background.in_background(context):
        succeeded = evaluation.supervise(context, tries)
        context.copy.deliver()
    _wind_up(context)
    if succeeded:
        return 0
    return 1


def _train(context: JobContext) -> int:
    context.write_clock()
    with background.in_background(context):
        try:
            verdict = training.supervise(context)
        except Exception as error:
            if files.is_passing_fault(error):
                context.say(f"the supervisor failed, and another will take over: {error}")
                return TRY_AGAIN
            _record_crash(context, error)
            verdict = None
    is_first_allocation = context.allocation is not None and not context.allocation.restart
    if context.spec.mode == "doctor" and is_first_allocation and not context.terminated_by:
        privileges.try_submitting(context)
        _wind_up(context)
        privileges.try_requeueing(context)
        return 0
    if verdict and verdict.diagnosis and verdict.next in (Next.MOVE, Next.LEAVE):
        _hand_over(context, verdict.diagnosis, is_evicted=verdict.next is Next.LEAVE)
    _wind_up(context)
    if verdict and verdict.state == "completed":
        return 0
    return 1


def _hand_over(context: JobContext, why: Diagnosis, *, is_evicted: bool) -> None:
    """Secures the next allocation. It comes first, since a slow sacct or sbatch could use up the last seconds."""
    context.clock.ended = True
    context.write_clock()
    context.outlast_outage(lambda: not requeueing.secure_next_allocation(context, why, is_evicted=is_evicted))
    requeueing.pass_on_exclusions(context, requeued=is_evicted)


def _record_crash(context: JobContext, error: Exception) -> None:
    context.say(f"the supervisor failed:\n{traceback.format_exc()}")
    cause = "disk_full" if files.is_disk_full(error) else "unknown"
    diagnosis = diagnose(cause, f"the supervisor failed: {error}")
    with passing_over(OSError):
        attempts.write_outcome(context.run, context.launch, attempts.Outcome("failed", time.time(), diagnosis))
    with passing_over(OSError):
        context.copy.deliver()


def _wind_up(context: JobContext) -> None:
    from jobctl.supervisor.job_end import wind_up

    wind_up(context)
