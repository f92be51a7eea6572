"""The end of a job: its last record, and all that falls to whichever job ends."""

import time

from jobctl.core.backends import queries
from jobctl.core.debug_log import passing_over
from jobctl.core.errors import SchedulerError
from jobctl.core.state.run_state import RunState
from jobctl.core.store import backlog, groups
from jobctl.core.store.jobs import Job
from jobctl.supervisor import background, notifying, pushing
from jobctl.supervisor.context import JobContext

# Two jobs that end together each count against the other's submit limit for a moment.
_LAST_JOB_RETRIES_S = (1, 2, 4)
_MOST_OTHER_RUNS = 5  # the GPUs are idle meanwhile


def wind_up(context: JobContext) -> None:
    context.clock.ended = True
    context.write_clock()
    run_state = _reconcile_through_outage(context)
    is_orderly = not context.is_interrupted
    if run_state:
        if is_orderly:
            pushing.push_if_due(context, run_state)
        notifying.tell_if_due(context, run_state)
        if is_orderly and context.spec.may_submit:
            _submit_what_waits(context, run_state)
    context.write_clock()


def _reconcile_through_outage(context: JobContext) -> RunState | None:
    run_state = None

    def is_held_up() -> bool:
        nonlocal run_state
        run_state = background.reconcile_safely(context)
        return run_state is not None and run_state.held_up and context.spec.may_submit

    context.outlast_outage(is_held_up)
    return run_state


def _submit_what_waits(context: JobContext, run_state: RunState) -> None:
    """Under a submit limit, this job's end may be the last chance for the evaluations and the runs that wait."""
    for retry, pause_s in enumerate(_LAST_JOB_RETRIES_S):
        if run_state.evaluations.unsubmitted:
            if any(not _has_ended(job_state.job) for job_state in run_state.live_jobs):
                return  # that job will try when it ends
        else:
            for other_run in backlog.others(context.run)[:_MOST_OTHER_RUNS]:
                background.reconcile_safely(context, other_run)
            if not _group_has_backlog(context):
                return
        if not _should_try_again(context, is_first=retry == 0):
            return
        is_last_try = retry == len(_LAST_JOB_RETRIES_S) - 1
        if is_last_try and context.clock.job_id:
            with passing_over(OSError):
                backlog.announce_last_try(context.run, context.clock.job_id)
        time.sleep(pause_s)
        newer_state = background.reconcile_safely(context)
        if newer_state is None:
            return
        run_state = newer_state


def _has_ended(job: Job) -> bool:
    """Whether its supervisor has recorded its end, though SLURM may still list it."""
    return bool(job.clocks) and job.clocks[-1].ended


def _group_has_backlog(context: JobContext) -> bool:
    group_id = context.run.group_id
    if not group_id:
        return False
    return any(other_run.group_id == group_id for other_run in backlog.others(context.run))


def _should_try_again(context: JobContext, *, is_first: bool) -> bool:
    """Of jobs that end together and keep each other out, all but one leave after one more try."""
    try:
        related = _related_rows(context)
    except SchedulerError:
        return True
    if any(row.is_waiting for row in related):  # that one will try when it ends
        return False
    if is_first:
        return True
    # A job on its last try cannot be counted on: that try may come before this job has left the queue.
    staying_ids = {row.allocation.job_id or "" for row in related} - backlog.jobs_on_last_try(context.run)
    own_id = context.clock.job_id or ""
    return all(job_id <= own_id for job_id in staying_ids)


def _related_rows(context: JobContext) -> list[queries.QueueRow]:
    """The queue's live jobs of this run and of its group."""
    if context.allocation is None:
        return []
    ids = {context.run.id}
    group = groups.group_of(context.run)
    if group:
        ids.add(group.id)
        ids.update(member.run for member in group.roster().members)
    rows = queries.queue_of([context.submission.user])
    return [row for row in rows if not row.has_ended and ids.intersection(row.name.split("."))]
