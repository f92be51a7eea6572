"""Submitting missing evaluations, and adding scores."""

import time
from collections.abc import Sequence

from jobctl.api.locating import Reference, locate_own
from jobctl.api.recorded_command import equivalent_command
from jobctl.core.errors import SchedulerError, refuse
from jobctl.core.reconcile import dispatch
from jobctl.core.reconcile.observe import observe_one
from jobctl.core.reconcile.outstanding import next_evaluation_key, reconcile, submit_evaluation
from jobctl.core.state.evaluating import Evaluation
from jobctl.core.state.run_state import RunState
from jobctl.core.store import attempts, checkpoints, evaluations, requests, turns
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
    located = locate_own(run, cluster)
    with turns.at_checkpoints(located):
        run_state = observe_one(located).require_whole()
        _require_checkpoints(run_state, step, is_amended=bool(overrides))
        if not overrides:
            return _fill_gaps(run_state, step)
        argv = command or equivalent_command("eval", located.id, overrides, step=step, cluster=cluster)
        return _amend(run_state, overrides, step, cluster, argv)


def _require_checkpoints(run_state: RunState, step: int | None, *, is_amended: bool) -> None:
    """That there are some to evaluate, from here."""
    run_id = run_state.facts.run.id
    spec = run_state.facts.spec
    if run_state.outage:
        raise SchedulerError(run_state.outage)
    if spec.generating:
        raise refuse(f"{run_id} has generated, and has no checkpoints", "name the run that trained its model")
    if not (is_amended or dispatch.reaches(spec)):
        raise refuse(f"{run_id} belongs to the cluster {spec.cluster}", "run this there")
    saved = [checkpoint.step for checkpoint in checkpoints.with_model(run_state.facts.checkpoints)]
    if step is not None and step not in saved:
        raise refuse(
            f"{run_id} has no checkpoint of step {step} with a model", f"it has: {', '.join(map(str, saved)) or 'none'}"
        )


def _fill_gaps(run_state: RunState, step: int | None) -> list[Evaluation]:
    facts = run_state.facts
    was_amended = any(record.amendment and step in (None, record.step) for record in facts.evaluations)
    if facts.spec.evaluating is None and not was_amended:
        raise refuse(f"{facts.run.id} has no data to evaluate on", "name some, as data.eval=FILE")
    missing_secrets = facts.spec.missing_secrets()
    if missing_secrets:
        raise refuse(f"the run needs {', '.join(missing_secrets)}", "export it first")
    steps = _steps_to_submit(run_state, step)
    if steps and facts.cancel_requested:
        _lift_cancellation(run_state)
    for wanted in steps:
        submit_evaluation(run_state, wanted)
    return [evaluation for evaluation in observe_one(facts.run).evaluations.all if evaluation.step in (*steps, step)]


def _steps_to_submit(run_state: RunState, step: int | None) -> list[int]:
    saved = {checkpoint.step for checkpoint in run_state.facts.checkpoints}
    states = {evaluation.step: evaluation.state for evaluation in run_state.evaluations.all}
    gaps = {saved_step for saved_step in saved if states.get(saved_step) in ("failed", "cancelled")}
    gaps.update(run_state.evaluations.unsubmitted)
    if step is None:
        return sorted(gaps)
    if step in gaps or step not in states:
        return [step]
    return []


def _amend(
    run_state: RunState, overrides: Sequence[str], step: int | None, cluster: str | None, argv: Sequence[str]
) -> list[Evaluation]:
    from jobctl.login.submit import amend  # which takes the time of a `submit` to import

    amendment = amend.prepare_amendment(run_state, overrides, step, cluster)
    if run_state.facts.cancel_requested:
        _lift_cancellation(run_state)
    amend.record_amendment(run_state, amendment, argv)
    all_evaluations = reconcile(run_state.facts.run).evaluations.all
    return [evaluation for evaluation in all_evaluations if evaluation.step in amendment.steps]


def _lift_cancellation(run_state: RunState) -> None:
    """The request would end the new jobs too. Training stays cancelled, as do the evaluations not asked for."""
    run = run_state.facts.run
    launch = run_state.facts.launch
    if run_state.facts.outcome is None:
        attempts.write_outcome(run, launch, Outcome("cancelled", time.time()))
    for evaluation in run_state.evaluations.all:
        if evaluation.state == "cancelled" and evaluation.job_id is None:
            key = next_evaluation_key(run_state, evaluation.step)
            setback = evaluations.Setback("cancelled with the run", key, refused=True)
            evaluations.write_setback(run, evaluation.step, setback)
    requests.remove(run, requests.cancel(launch))
