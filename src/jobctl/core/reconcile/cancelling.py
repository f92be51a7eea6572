"""Ending runs at the user's word."""

from jobctl.core.errors import JobctlError, SchedulerError
from jobctl.core.reconcile import dispatch
from jobctl.core.reconcile.observe import observe
from jobctl.core.state.run_state import RunState
from jobctl.core.store import requests


def cancel(run_states: list[RunState]) -> None:
    """First the request, so that a job submitted from now on ends itself; then a fresh look for the others."""
    unrecorded = {}
    for run_state in run_states:
        try:
            requests.post(run_state.facts.run, requests.cancel(run_state.facts.launch))
        except OSError as error:  # a full disk must not keep its jobs in the queue
            unrecorded[run_state.facts.run.id] = error
    if not any(run_state.outage for run_state in run_states):
        run_states = observe([run_state.facts.run for run_state in run_states])
    if outage := next(filter(None, (run_state.outage for run_state in run_states)), None):
        hope = "" if unrecorded else "a job ends itself when it sees the request; "
        raise SchedulerError(f"{outage}\n  {hope}try again to be sure")
    dispatch.cancel([job for run_state in run_states for job in run_state.live_jobs])
    for run_state in run_states:
        failure = unrecorded.get(run_state.facts.run.id)
        if failure and (run_state.training.awaits_first_job or run_state.evaluations.unsubmitted):
            cause = f"the jobs are cancelled, but {run_state.facts.run.id} may yet get another: {failure.strerror}"
            raise JobctlError(f"{cause}\n  free some space, and cancel it again")
