"""Refusing to work on inputs that are no longer those which were submitted."""

from jobctl.core.diagnosis.causes import diagnose
from jobctl.core.store import checkpoints, in_place
from jobctl.core.store.attempts import Diagnosis
from jobctl.supervisor.context import JobContext


def why_not_to_train(context: JobContext) -> Diagnosis | None:
    run = context.run
    spec = context.spec
    has_checkpoint = bool(spec.start_from or (checkpoints.latest_resumable(run) and checkpoints.latest_with_model(run)))
    change = in_place.first_change(run, context.launch, in_place.for_training(spec, has_checkpoint=has_checkpoint))
    if change is None:
        return None
    advice = f"to train on it as it is now: `jobctl resume {run.id} --force`"
    return diagnose("input_changed", change, advice=advice)


def why_not_to_evaluate(context: JobContext) -> Diagnosis | None:
    change = in_place.first_change(context.run, context.launch, in_place.for_evaluation(context.spec))
    if change is None:
        return None
    return diagnose("input_changed", f"{change}; put it back, or score on other data with `jobctl eval data.eval=…`")
