"""What the stages before it mean for a stage of a pipeline that has not started."""

from dataclasses import replace

from jobctl.core.state.run_state import RunState
from jobctl.core.state.training import BROKEN, Training
from jobctl.core.store.attempts import Diagnosis
from jobctl.core.store.run import Run

HELD_UP = "stage"  # the cause of a stage that was cancelled for an earlier one


def awaits_stages(run_state: RunState) -> bool:
    has_earlier = bool(run_state.facts.run.earlier_stage_ids)
    return has_earlier and run_state.training.state == "pending" and not run_state.facts.attempts


def cancelled_if_held_up(run_state: RunState, run_states_by_id: dict[str, RunState]) -> RunState:
    """The stage as cancelled, if a stage before it has broken off. A run that is not given has been deleted."""
    run = run_state.facts.run
    for earlier_id in run.earlier_stage_ids:
        if earlier_id in run_states_by_id:
            state = run_states_by_id[earlier_id].training.state
        else:
            state = "deleted"
        if state in BROKEN or state == "deleted":
            why = held_up_by(run, earlier_id, state)
            return replace(run_state, training=Training("cancelled", why.summary, why, run_state.training.job))
    return run_state


def why_not_ready(run: Run, earlier_id: str, earlier: RunState | None) -> Diagnosis | None:
    """Why the stage cannot take what an earlier one has made. `earlier` is None if that has been deleted."""
    if earlier is None:
        return held_up_by(run, earlier_id, "deleted")
    if earlier.is_done:
        return None
    if earlier.has_completed:
        return held_up_by(run, earlier_id, "not yet evaluated")
    return held_up_by(run, earlier_id, earlier.training.state)


def held_up_by(run: Run, earlier_id: str, state: str) -> Diagnosis:
    stage = run.earlier_stage_names[run.earlier_stage_ids.index(earlier_id)]
    if state == "failed":
        fate = "failed"
    elif state == "unknown":
        fate = "was lost"
    else:
        fate = f"was {state}"
    advice = f"`jobctl resume {run.group_id}` carries the pipeline on"
    return Diagnosis(HELD_UP, f"the stage before it, {stage}, {fate}", advice)
