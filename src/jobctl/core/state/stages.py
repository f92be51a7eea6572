"""What the stages before it mean for a stage of a pipeline that has not started."""

from dataclasses import replace

from jobctl.core.state.run_state import RunState
from jobctl.core.state.training import BROKEN, Training
from jobctl.core.store.attempts import Diagnosis
from jobctl.core.store.run import Run

HELD_UP = "stage"  # the cause of a stage that was cancelled for an earlier one


def awaits_stages(run_state: RunState) -> bool:
    has_earlier = bool(run_state.facts.run.identity.origin.get("after"))
    return has_earlier and run_state.training.state == "pending" and not run_state.facts.attempts


def in_light_of(run_state: RunState, others: dict[str, RunState]) -> RunState:
    """Cancelled, if one before it has broken off. A run that is not among `others`, by id, has been deleted."""
    run = run_state.facts.run
    for earlier in run.identity.origin["after"]:
        state = others[earlier].training.state if earlier in others else "deleted"
        if state in (*BROKEN, "deleted"):
            why = held_up_by(run, earlier, state)
            return replace(run_state, training=Training("cancelled", why.summary, why, run_state.training.job))
    return run_state


def held_up_by(run: Run, earlier: str, state: str) -> Diagnosis:
    origin = run.identity.origin
    stage = origin["after_stages"][origin["after"].index(earlier)]
    fate = {"failed": "failed", "unknown": "was lost"}.get(state, f"was {state}")
    advice = f"`jobctl resume {run.group_id}` carries the pipeline on"
    return Diagnosis(HELD_UP, f"the stage before it, {stage}, {fate}", advice)
