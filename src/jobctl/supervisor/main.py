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
from jobctl.supervisor import chores, succession, training
from jobctl.supervisor.decision import Next
from jobctl.supervisor.keeper import TRY_AGAIN
from jobctl.supervisor.post import Post


def main(run_dir: str, key: str) -> int:
    """Non-zero unless the work is done, so that nothing which depends on the job starts early."""
    found = _member(Path(run_dir), key) if key.startswith("array-") else (Run.open(Path(run_dir)), key)
    if found is None:
        return 1
    run, job_key = found
    debug_log.write_to_file(run.debug_log(job_key))
    post = Post(run, job_key)
    step = post.submission.step
    if step is None:
        return _train(post)
    from jobctl.supervisor import evaluation

    if post.here is None:
        evaluation.await_turn(post)
    tries = evaluation.take_on(post, step)  # before the clock, which tells others that this job takes no more
    post.clock()
    with chores.in_background(post):
        succeeded = evaluation.supervise(post, tries)
        post.copy.deliver()
    _wind_up(post)
    return 0 if succeeded else 1


def _member(group_dir: Path, key: str) -> tuple[Run, str] | None:
    from jobctl.core.reconcile import arrays
    from jobctl.core.store import groups

    group, here = groups.at(group_dir), allocation.here()
    return arrays.member_of_task(group, key, here.job_id) if group and here else None


def _train(post: Post) -> int:
    post.clock()
    with chores.in_background(post):
        try:
            verdict = training.supervise(post)
        except Exception as error:
            if files.is_passing_fault(error):
                post.say(f"the supervisor failed, and another will take over: {error}")
                return TRY_AGAIN
            _record_crash(post, error)
            verdict = None
    if post.spec.mode == "doctor" and post.here and not post.here.restart and not post.terminated_by:
        from jobctl.supervisor import privileges

        privileges.try_submitting(post)
        _wind_up(post)
        privileges.try_requeueing(post)
        return 0
    if verdict and verdict.diagnosis and verdict.next in (Next.MOVE, Next.LEAVE):
        _hand_over(post, verdict.diagnosis, is_evicted=verdict.next is Next.LEAVE)
    _wind_up(post)
    return 0 if verdict and verdict.state == "completed" else 1


def _hand_over(post: Post, why: Diagnosis, *, is_evicted: bool) -> None:
    """Before all else, since a slow sacct or sbatch could use up the job's last seconds."""
    post.stay.ended = True
    post.clock()
    post.outlast_outage(lambda: not succession.go_on(post, why, is_evicted=is_evicted))
    succession.pass_on_exclusions(post, requeued=is_evicted)


def _record_crash(post: Post, error: Exception) -> None:
    import traceback

    post.say(f"the supervisor failed:\n{traceback.format_exc()}")
    diagnosis = diagnose("disk_full" if files.is_disk_full(error) else "unknown", f"the supervisor failed: {error}")
    with passing_over(OSError):
        attempts.write_outcome(post.run, post.launch, attempts.Outcome("failed", time.time(), diagnosis))
    with passing_over(OSError):
        post.copy.deliver()


def _wind_up(post: Post) -> None:
    from jobctl.supervisor.winding_up import wind_up

    wind_up(post)
