"""The end of a job: its last record, and all that falls to whichever job ends."""

import time

from jobctl.core.backends import queries
from jobctl.core.errors import SchedulerError
from jobctl.core.state.run_state import RunState
from jobctl.core.store import backlog, groups
from jobctl.supervisor import background, notifying, pushing
from jobctl.supervisor.context import JobContext

# Two jobs that end together each count against the other's submit limit for a moment.
_LAST_JOB_RETRIES_S = (1, 2, 4)
_MOST_OTHER_RUNS = 5  # the GPUs are idle meanwhile


def wind_up(context: JobContext) -> None:
    context.stay.ended = True
    context.write_clock()
    run_state = _reconcile_through_outage(context)
    is_orderly = not (context.stay.interrupted_by or context.terminated_by)
    if run_state and is_orderly:
        pushing.push_if_due(context, run_state)
    if run_state:
        notifying.tell_if_due(context, run_state)
    if is_orderly:
        _pass_on_room(context, run_state)
    context.write_clock()


def _reconcile_through_outage(context: JobContext) -> RunState | None:
    run_state = None

    def is_held_up() -> bool:
        nonlocal run_state
        run_state = background.reconcile_safely(context)
        return run_state is not None and run_state.held_up and context.spec.may_submit

    context.outlast_outage(is_held_up)
    return run_state


def _pass_on_room(context: JobContext, run_state: RunState | None) -> None:
    """Under a submit limit, this job's end may be the last chance for the evaluations and the runs that wait."""
    for pause_s in _LAST_JOB_RETRIES_S:
        if run_state is None or not context.spec.may_submit:
            return
        if run_state.evaluations.unsubmitted:
            if any(not (each.job.stays and each.job.stays[-1].ended) for each in run_state.live_jobs):
                return  # that job will try when it ends
        else:
            for other in backlog.others(context.run)[:_MOST_OTHER_RUNS]:
                background.reconcile_safely(context, other)
            if not (
                context.run.group_id
                and any(each.group_id == context.run.group_id for each in backlog.others(context.run))
            ):
                return
        if not _should_try_again(context, is_first=pause_s == _LAST_JOB_RETRIES_S[0]):
            return
        time.sleep(pause_s)
        run_state = background.reconcile_safely(context)


def _should_try_again(context: JobContext, *, is_first: bool) -> bool:
    """Of jobs that end together and keep each other out, all but one leave after one more try."""
    group = groups.of(context.run)
    owners = {context.run.id, *([group.id, *(each.run for each in group.roster().members)] if group else [])}
    try:
        rows = queries.queue_of([context.submission.user]) if context.here else []
    except SchedulerError:
        return True
    kin = [row for row in rows if not row.has_ended and owners.intersection(row.name.split("."))]
    if any(row.is_waiting for row in kin):  # that one will try when it ends
        return False
    return (
        is_first
        or max((row.allocation.job_id or "" for row in kin), default=context.stay.job_id) == context.stay.job_id
    )
