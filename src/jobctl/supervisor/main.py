"""The supervisor of one job, from its first record to its last.

The GPUs are idle until the ranks start, so the supervisor imports what it needs only later when it gets there.
"""

import time
from pathlib import Path

from jobctl.core import debug_log
from jobctl.core.backends import allocation
from jobctl.core.debug_log import passing_over
from jobctl.core.diagnosis.causes import diagnose
from jobctl.core.store import attempts, files
from jobctl.core.store.attempts import Diagnosis
from jobctl.core.store.run import Run
from jobctl.supervisor import background, requeueing, training
from jobctl.supervisor.context import JobContext
from jobctl.supervisor.decision import Next
from jobctl.supervisor.keeper import TRY_AGAIN


def main(run_dir: str, key: str) -> int:
    """Non-zero unless the work is done, so that nothing which depends on the job starts early."""
    found = _member(Path(run_dir), key) if key.startswith("array-") else (Run.open(Path(run_dir)), key)
    if found is None:
        return 1
    run, job_key = found
    debug_log.write_to_file(run.debug_log(job_key))
    context = JobContext(run, job_key)
    step = context.submission.step
    if step is None:
        return _train(context)
    from jobctl.supervisor import evaluation

    if context.here is None:
        evaluation.await_turn(context)
    tries = evaluation.claim_steps(context, step)  # before the clock, which tells others that this job takes no more
    context.write_clock()
    with background.in_background(context):
        succeeded = evaluation.supervise(context, tries)
        context.copy.deliver()
    _wind_up(context)
    return 0 if succeeded else 1


def _member(group_dir: Path, key: str) -> tuple[Run, str] | None:
    from jobctl.core.reconcile import arrays
    from jobctl.core.store import groups

    group, here = groups.at(group_dir), allocation.here()
    return arrays.member_of_task(group, key, here.job_id) if group and here else None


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
    if context.spec.mode == "doctor" and context.here and not context.here.restart and not context.terminated_by:
        from jobctl.supervisor import privileges

        privileges.try_submitting(context)
        _wind_up(context)
        privileges.try_requeueing(context)
        return 0
    if verdict and verdict.diagnosis and verdict.next in (Next.MOVE, Next.LEAVE):
        _hand_over(context, verdict.diagnosis, is_evicted=verdict.next is Next.LEAVE)
    _wind_up(context)
    return 0 if verdict and verdict.state == "completed" else 1


def _hand_over(context: JobContext, why: Diagnosis, *, is_evicted: bool) -> None:
    """Before all else, since a slow sacct or sbatch could use up the job's last seconds."""
    context.stay.ended = True
    context.write_clock()
    context.outlast_outage(lambda: not requeueing.secure_next_allocation(context, why, is_evicted=is_evicted))
    requeueing.pass_on_exclusions(context, requeued=is_evicted)


def _record_crash(context: JobContext, error: Exception) -> None:
    import traceback

    context.say(f"the supervisor failed:\n{traceback.format_exc()}")
    diagnosis = diagnose("disk_full" if files.is_disk_full(error) else "unknown", f"the supervisor failed: {error}")
    with passing_over(OSError):
        attempts.write_outcome(context.run, context.launch, attempts.Outcome("failed", time.time(), diagnosis))
    with passing_over(OSError):
        context.copy.deliver()


def _wind_up(context: JobContext) -> None:
    from jobctl.supervisor.job_end import wind_up

    wind_up(context)
