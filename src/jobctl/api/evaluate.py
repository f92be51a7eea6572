"""Submitting missing evaluations, and adding scores."""

import time
from collections.abc import Sequence

from jobctl.api.locating import Reference, locate_own
from jobctl.core.errors import SchedulerError, refuse
from jobctl.core.reconcile import dispatch
from jobctl.core.reconcile.observe import observe_one
from jobctl.core.reconcile.outstanding import next_evaluation_key, reconcile, submit_evaluation
from jobctl.core.state.evaluating import Evaluation
from jobctl.core.state.run_state import RunState
from jobctl.core.store import attempts, evaluations, requests, turns
from jobctl.core.store.attempts import Outcome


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
    run_state: RunState, overrides: Sequence[str], step: int | None, cluster: str | None, command: Sequence[str] | None
) -> list[Evaluation]:
    found = run_state.facts.run
    if run_state.outage:
        raise SchedulerError(run_state.outage)
    if run_state.facts.spec.generating:
        raise refuse(f"{found.id} has generated, and has no checkpoints", "name the run that trained its model")
    if not (overrides or dispatch.reaches(run_state.facts.spec)):
        raise refuse(f"{found.id} belongs to the cluster {run_state.facts.spec.cluster}", "run this there")
    saved = [checkpoint.step for checkpoint in run_state.facts.checkpoints]
    if step is not None and step not in saved:
        raise refuse(f"{found.id} has no checkpoint of step {step}", f"it has: {', '.join(map(str, saved)) or 'none'}")
    if overrides:
        return _amend(run_state, overrides, step, cluster, command)
    if run_state.facts.spec.evaluating is None and not any(
        each.amendment and step in (None, each.step) for each in run_state.facts.evaluations
    ):
        raise refuse(f"{found.id} has no data to evaluate on", "name some, as data.eval=FILE")
    if missing := run_state.facts.spec.missing_secrets():
        raise refuse(f"the run needs {', '.join(missing)}", "export it first")
    gaps = [
        each.step for each in run_state.evaluations.all if each.state in ("failed", "cancelled") and each.step in saved
    ]
    taken = {each.step for each in run_state.evaluations.all} - {*gaps, *run_state.evaluations.unsubmitted}
    wanted = sorted({*gaps, *run_state.evaluations.unsubmitted} if step is None else {step} - taken)
    if wanted and run_state.facts.cancel_requested:
        _lift_cancellation(run_state)
    for each in wanted:
        submit_evaluation(run_state, each)
    return [each for each in observe_one(found).evaluations.all if each.step in wanted or each.step == step]


def _amend(
    run_state: RunState, overrides: Sequence[str], step: int | None, cluster: str | None, command: Sequence[str] | None
) -> list[Evaluation]:
    from jobctl.api.submit import equivalent_command  # these take the time of a `submit` to import
    from jobctl.login.submit import amend

    run = run_state.facts.run
    prepared, steps = amend.prepare_amendment(run_state, overrides, step, cluster)
    if run_state.facts.cancel_requested:
        _lift_cancellation(run_state)
    argv = command or equivalent_command("eval", run.id, overrides, step=step, cluster=cluster)
    amend.record_amendment(run_state, prepared, steps, overrides, argv)
    return [each for each in reconcile(run).evaluations.all if each.step in steps]


def _lift_cancellation(run_state: RunState) -> None:
    """The request would end the new jobs too. Training stays cancelled, as do the evaluations not asked for."""
    run, launch = run_state.facts.run, run_state.facts.launch
    if run_state.facts.outcome is None:
        attempts.write_outcome(run, launch, Outcome("cancelled", time.time()))
    for each in run_state.evaluations.all:
        if each.state == "cancelled" and each.job_id is None:
            setback = evaluations.Setback(
                "cancelled with the run", next_evaluation_key(run_state, each.step), refused=True
            )
            evaluations.write_setback(run, each.step, setback)
    requests.remove(run, requests.cancel(launch))
