"""Why a run failed, or waits."""

from dataclasses import dataclass, field, replace

from jobctl.core.state.run_state import RunState
from jobctl.core.store.attempts import Diagnosis
from jobctl.login.report.status import diagnosis_of


@dataclass(frozen=True)
class Explanation:
    cause: str | None  # None where nothing is wrong; for a waiting job, SLURM's reason
    summary: str
    advice: str | None = None
    evidence: list[str] = field(default_factory=list)
    rank: int | None = None
    node: str | None = None


def explain_diagnosis(diagnosis: Diagnosis, prefix: str = "") -> Explanation:
    return Explanation(**vars(replace(diagnosis, summary=prefix + diagnosis.summary)))


def explain(run_state: RunState, *, is_stalled: bool = False) -> Explanation:
    """Why the run failed or waits. With `is_stalled`, it is in a group of which nothing is queued or running."""
    state = run_state.training.state
    diagnosis = diagnosis_of(run_state)
    if diagnosis:
        return explain_diagnosis(diagnosis)
    if run_state.staleness:
        return Explanation(None, f"the run was last known to be {state}", "try again later", [run_state.staleness])
    if state == "unknown":
        return Explanation("unknown", run_state.training.reason or "", "read `jobctl logs RUN --job`")
    if is_stalled:
        advice = f"`jobctl wait {run_state.facts.run.group_id}` queues it, or says what it lacks"
        missing = [f"{name} is not set here" for name in run_state.facts.spec.missing_secrets()]
        return Explanation("not_queued", "it waits for a job, and no other job is left to queue one", advice, missing)
    if state == "pending" and run_state.training.awaits_first_job:
        return Explanation(None, run_state.training.reason or "")
    for attempt in reversed(run_state.facts.attempts):
        if attempt.diagnosis:
            return explain_diagnosis(attempt.diagnosis, f"the run is {state}; attempt {attempt.number} ended because: ")
    failed = [evaluation for evaluation in run_state.evaluations.all if evaluation.state == "failed"]
    if failed:
        evidence = [f"step {evaluation.step}: {evaluation.reason}" for evaluation in failed]
        summary = f"the run is {state}, but evaluations failed"
        return Explanation(None, summary, "`jobctl eval RUN` tries again", evidence)
    return Explanation(None, f"nothing went wrong: the run is {state}")
