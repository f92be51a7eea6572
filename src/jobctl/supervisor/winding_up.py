"""The end of a job: its last record, and all that falls to whichever job ends."""

import time

from jobctl.core.backends import queries
from jobctl.core.errors import SchedulerError
from jobctl.core.state.view import View
from jobctl.core.store import backlog, groups
from jobctl.supervisor import chores, notifying, pushing
from jobctl.supervisor.post import Post

# Two jobs that end together each count against the other's submit limit for a moment.
_LAST_JOB_RETRIES_S = (1, 2, 4)
_MOST_OTHER_RUNS = 5  # the GPUs are idle meanwhile


def wind_up(post: Post) -> None:
    post.stay.ended = True
    post.clock()
    view = _reconcile_through_outage(post)
    is_orderly = not (post.stay.interrupted_by or post.terminated_by)
    if view and is_orderly:
        pushing.push_if_due(post, view)
    if view:
        notifying.tell_if_due(post, view)
    if is_orderly:
        _pass_on_room(post, view)
    post.clock()


def _reconcile_through_outage(post: Post) -> View | None:
    view = None

    def is_held_up() -> bool:
        nonlocal view
        view = chores.reconcile_safely(post)
        return view is not None and view.held_up and post.spec.may_submit

    post.outlast_outage(is_held_up)
    return view


def _pass_on_room(post: Post, view: View | None) -> None:
    """Under a submit limit, this job's end may be the last chance for the evaluations and the runs that wait."""
    for pause_s in _LAST_JOB_RETRIES_S:
        if view is None or not post.spec.may_submit:
            return
        if view.evaluations.unsubmitted:
            if any(not (each.job.stays and each.job.stays[-1].ended) for each in view.live_jobs):
                return  # that job will try when it ends
        else:
            for other in backlog.others(post.run)[:_MOST_OTHER_RUNS]:
                chores.reconcile_safely(post, other)
            if not (post.run.group_id and any(each.group_id == post.run.group_id for each in backlog.others(post.run))):
                return
        if not _should_try_again(post, is_first=pause_s == _LAST_JOB_RETRIES_S[0]):
            return
        time.sleep(pause_s)
        view = chores.reconcile_safely(post)


def _should_try_again(post: Post, *, is_first: bool) -> bool:
    """Of jobs that end together and keep each other out, all but one leave after one more try."""
    group = groups.of(post.run)
    owners = {post.run.id, *([group.id, *(each.run for each in group.roster().members)] if group else [])}
    try:
        rows = queries.queue_of([post.submission.user]) if post.here else []
    except SchedulerError:
        return True
    kin = [row for row in rows if not row.has_ended and owners.intersection(row.name.split("."))]
    if any(row.is_waiting for row in kin):  # that one will try when it ends
        return False
    return is_first or max((row.allocation.job_id or "" for row in kin), default=post.stay.job_id) == post.stay.job_id
