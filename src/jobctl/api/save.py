"""Asking a run for a checkpoint."""

import time

from jobctl.api.following import follow
from jobctl.api.locating import Reference, locate_own
from jobctl.core.errors import JobctlError, refuse
from jobctl.core.reconcile.observe import observe_one
from jobctl.core.reconcile.outstanding import reconcile
from jobctl.core.state.run_state import RunState
from jobctl.core.state.training import ACTIVE
from jobctl.core.store import attempts, requests
from jobctl.core.store.attempts import Outcome
from jobctl.login.report import details
from jobctl.login.report.details import RunDetails


def save(
    run: Reference | None = None, *, stop: bool = False, wait: bool = True, cluster: str | None = None
) -> RunDetails:
    """Saves a checkpoint at the end of the current step. With `stop`, training ends there, as `stopped`."""
    located = locate_own(run, cluster)
    run_state = observe_one(located).require_whole()
    _require_able_to_save(run_state, stop)
    launch = run_state.facts.launch
    request = requests.stop(launch) if stop else requests.new_save()
    requests.post(located, request)
    if run_state.training.state == "pending":
        attempts.write_outcome(located, launch, Outcome("stopped", time.time()))
        return details.describe(reconcile(located))
    if not wait:
        return details.describe(run_state)
    for run_state in follow(located, observe_one):
        if run_state.training.state not in ACTIVE or request not in run_state.facts.requests:
            break
    if not stop and request in run_state.facts.requests:
        requests.remove(located, request)
        if run_state.training.state != "completed":
            raise JobctlError(f"{located.id} was {run_state.training.state} before it could save")
    return details.describe(run_state)


def _require_able_to_save(run_state: RunState, stop: bool) -> None:
    facts = run_state.facts
    state = run_state.training.state
    if state != "running" and not (stop and state == "pending"):
        raise refuse(f"{facts.run.id} is {state}, so there is nothing to save", "`jobctl show` lists its checkpoints")
    if stop:
        return
    if facts.spec.generating:
        raise refuse(f"{facts.run.id} saves each batch by itself", "add --stop to end it after the present ones")
    if facts.spec.program and not (facts.progress and facts.progress.can_save):
        cause = f"the script of {facts.run.id} cannot save on request, or not yet"
        raise refuse(cause, "it must call jobctl.join() and should_save()")
