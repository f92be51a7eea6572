"""Ending runs at the user's word."""

from jobctl.core.errors import JobctlError, SchedulerError
from jobctl.core.reconcile import dispatch
from jobctl.core.reconcile.observe import observe
from jobctl.core.state.view import View
from jobctl.core.store import requests


def cancel(views: list[View]) -> None:
    """First the request, so that a job submitted from now on ends itself; then a fresh look for the others."""
    unrecorded = {}
    for view in views:
        try:
            requests.post(view.facts.run, requests.cancel(view.facts.launch))
        except OSError as error:  # a full disk must not keep its jobs in the queue
            unrecorded[view.facts.run.id] = error
    if not any(view.outage for view in views):
        views = observe([view.facts.run for view in views])
    if outage := next(filter(None, (view.outage for view in views)), None):
        hope = "" if unrecorded else "a job ends itself when it sees the request; "
        raise SchedulerError(f"{outage}\n  {hope}try again to be sure")
    dispatch.cancel([job for view in views for job in view.live_jobs])
    for view in views:
        failure = unrecorded.get(view.facts.run.id)
        if failure and (view.training.awaits_first_job or view.evaluations.unsubmitted):
            cause = f"the jobs are cancelled, but {view.facts.run.id} may yet get another: {failure.strerror}"
            raise JobctlError(f"{cause}\n  free some space, and cancel it again")
