"""Asking a run for a checkpoint."""

import time

from jobctl.api.locating import Reference, locate_own
from jobctl.api.wait import follow
from jobctl.core.errors import JobctlError, refuse
from jobctl.core.reconcile.observe import observe_one
from jobctl.core.reconcile.outstanding import reconcile
from jobctl.core.state.training import ACTIVE
from jobctl.core.store import attempts, requests
from jobctl.core.store.attempts import Outcome
from jobctl.login.report import details
from jobctl.login.report.details import RunDetails


def save(
    run: Reference | None = None, *, stop: bool = False, wait: bool = True, cluster: str | None = None
) -> RunDetails:
    """Saves a checkpoint at the end of the current step. With `stop`, training ends there, as `stopped`."""
    found = locate_own(run, cluster)
    run_state = observe_one(found).require_whole()
    facts, state = run_state.facts, run_state.training.state
    if state != "running" and not (stop and state == "pending"):
        raise refuse(f"{found.id} is {state}, so there is nothing to save", "`jobctl show` lists its checkpoints")
    if facts.spec.generating and not stop:
        raise refuse(f"{found.id} saves each batch by itself", "add --stop to end it after the present ones")
    if facts.spec.program and not stop and not (facts.progress and facts.progress.can_save):
        raise refuse(
            f"the script of {found.id} cannot save on request, or not yet",
            "it must call jobctl.join() and should_save()",
        )
    request = requests.stop(facts.launch) if stop else requests.new_save()
    requests.post(found, request)
    if state == "pending":
        attempts.write_outcome(found, facts.launch, Outcome("stopped", time.time()))
        return details.of(reconcile(found))
    for run_state in follow(found, observe_one) if wait else []:
        if run_state.training.state not in ACTIVE or request not in run_state.facts.requests:
            break
    if wait and not stop and request in run_state.facts.requests:
        requests.remove(found, request)
        if run_state.training.state != "completed":
            raise JobctlError(f"{found.id} was {run_state.training.state} before it could save")
    return details.of(run_state)
