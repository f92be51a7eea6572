"""Ending runs at the user's word."""

from jobctl.core.errors import JobctlError, SchedulerError
from jobctl.core.reconcile import dispatch
from jobctl.core.reconcile.observe import first_outage, observe
from jobctl.core.state.run_state import RunState
from jobctl.core.store import requests


def cancel(run_states: list[RunState]) -> None:
    """First the request, so that a job submitted from now on ends itself; then a fresh look for the others."""
    write_errors = _post_requests(run_states)
    if not first_outage(run_states):
        run_states = observe([run_state.facts.run for run_state in run_states])
    outage = first_outage(run_states)
    if outage and write_errors:
        raise SchedulerError(f"{outage}\n  try again to be sure")
    if outage:
        raise SchedulerError(f"{outage}\n  a job ends itself when it sees the request; try again to be sure")
    live_jobs = []
    for run_state in run_states:
        live_jobs += run_state.live_jobs
    dispatch.cancel(live_jobs)
    for run_state in run_states:
        run_id = run_state.facts.run.id
        may_get_a_job = run_state.training.awaits_first_job or run_state.evaluations.unsubmitted
        if run_id in write_errors and may_get_a_job:
            cause = f"the jobs are cancelled, but {run_id} may yet get another: {write_errors[run_id].strerror}"
            raise JobctlError(f"{cause}\n  free some space, and cancel it again")


def _post_requests(run_states: list[RunState]) -> dict[str, OSError]:
    """Returns the errors by run id, since a full disk must not keep a run's jobs in the queue."""
    write_errors = {}
    for run_state in run_states:
        run = run_state.facts.run
        try:
            requests.post(run, requests.cancel(run_state.facts.launch))
        except OSError as error:
            write_errors[run.id] = error
    return write_errors
