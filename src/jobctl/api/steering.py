"""Acting on a run that exists."""

import time
from collections.abc import Sequence

from jobctl.api.following import follow
from jobctl.api.locating import Reference, locate_own
from jobctl.errors import JobctlError, SchedulerError, refuse
from jobctl.reconcile import cancelling, dispatch, news
from jobctl.reconcile.observe import observe_one
from jobctl.reconcile.outstanding import next_evaluation_key, reconcile, submit_evaluation
from jobctl.report import details
from jobctl.report.details import RunDetails
from jobctl.runs import attempts, evaluations, requests, turns
from jobctl.runs.attempts import Outcome
from jobctl.state.evaluating import Evaluation
from jobctl.state.training import ACTIVE
from jobctl.state.view import View


def cancel(run: Reference, *, cluster: str | None = None) -> RunDetails:
    """Ends training and its evaluations, for good. A run that has settled is left as it is."""
    found = locate_own(run, cluster)
    view = observe_one(found)
    if view.settled and not view.training.awaits_first_job:  # which a `submit` may be about to queue
        return details.of(view)
    cancelling.cancel([view])
    view = reconcile(found)  # for the runs that follow it, and what its job left behind
    news.tell_if_sweep_has_ended(view)
    return details.of(view)


def save(
    run: Reference | None = None, *, stop: bool = False, wait: bool = True, cluster: str | None = None
) -> RunDetails:
    """Saves a checkpoint at the end of the current step. With `stop`, training ends there, as `stopped`."""
    found = locate_own(run, cluster)
    view = observe_one(found).require_whole()
    facts, state = view.facts, view.training.state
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
    for view in follow(found, observe_one) if wait else []:
        if view.training.state not in ACTIVE or request not in view.facts.requests:
            break
    if wait and not stop and request in view.facts.requests:
        requests.remove(found, request)
        if view.training.state != "completed":
            raise JobctlError(f"{found.id} was {view.training.state} before it could save")
    return details.of(view)


def evaluate(
    run: Reference | None = None,
    overrides: Sequence[str] = (),
    *,
    step: int | None = None,
    cluster: str | None = None,
    command: Sequence[str] | None = None,
) -> list[Evaluation]:
    """Submits the evaluations that are missing or failed, or that of one saved `step`. Returns those.

    With `overrides`, it evaluates the saved checkpoints on other metrics or data, and adds the scores.
    """
    found = locate_own(run, cluster)
    with turns.at_checkpoints(found):
        return _evaluate(observe_one(found).require_whole(), overrides, step, cluster, command)


def _evaluate(
    view: View, overrides: Sequence[str], step: int | None, cluster: str | None, command: Sequence[str] | None
) -> list[Evaluation]:
    found = view.facts.run
    if view.outage:
        raise SchedulerError(view.outage)
    if view.facts.spec.generating:
        raise refuse(f"{found.id} has generated, and has no checkpoints", "name the run that trained its model")
    if not (overrides or dispatch.reaches(view.facts.spec)):
        raise refuse(f"{found.id} belongs to the cluster {view.facts.spec.cluster}", "run this there")
    saved = [checkpoint.step for checkpoint in view.facts.checkpoints]
    if step is not None and step not in saved:
        raise refuse(f"{found.id} has no checkpoint of step {step}", f"it has: {', '.join(map(str, saved)) or 'none'}")
    if overrides:
        return _amend(view, overrides, step, cluster, command)
    if view.facts.spec.evaluating is None and not any(
        each.amendment and step in (None, each.step) for each in view.facts.evaluations
    ):
        raise refuse(f"{found.id} has no data to evaluate on", "name some, as data.eval=FILE")
    if missing := view.facts.spec.missing_secrets():
        raise refuse(f"the run needs {', '.join(missing)}", "export it first")
    gaps = [each.step for each in view.evaluations.all if each.state in ("failed", "cancelled") and each.step in saved]
    taken = {each.step for each in view.evaluations.all} - {*gaps, *view.evaluations.unsubmitted}
    wanted = sorted({*gaps, *view.evaluations.unsubmitted} if step is None else {step} - taken)
    if wanted and view.facts.cancel_requested:
        _lift_cancellation(view)
    for each in wanted:
        submit_evaluation(view, each)
    return [each for each in observe_one(found).evaluations.all if each.step in wanted or each.step == step]


def _amend(
    view: View, overrides: Sequence[str], step: int | None, cluster: str | None, command: Sequence[str] | None
) -> list[Evaluation]:
    from jobctl.api.submitting import equivalent_command  # these take the time of a `submit` to import
    from jobctl.launch import amend

    run = view.facts.run
    prepared, steps = amend.prepare_amendment(view, overrides, step, cluster)
    if view.facts.cancel_requested:
        _lift_cancellation(view)
    argv = command or equivalent_command("eval", run.id, overrides, step=step, cluster=cluster)
    amend.record_amendment(view, prepared, steps, overrides, argv)
    return [each for each in reconcile(run).evaluations.all if each.step in steps]


def _lift_cancellation(view: View) -> None:
    """The request would end the new jobs too. Training stays cancelled, as do the evaluations not asked for."""
    run, launch = view.facts.run, view.facts.launch
    if view.facts.outcome is None:
        attempts.write_outcome(run, launch, Outcome("cancelled", time.time()))
    for each in view.evaluations.all:
        if each.state == "cancelled" and each.job_id is None:
            setback = evaluations.Setback("cancelled with the run", next_evaluation_key(view, each.step), refused=True)
            evaluations.write_setback(run, each.step, setback)
    requests.remove(run, requests.cancel(launch))
