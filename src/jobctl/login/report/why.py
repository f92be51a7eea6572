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


def of_diagnosis(diagnosis: Diagnosis, prefix: str = "") -> Explanation:
    return Explanation(**vars(replace(diagnosis, summary=prefix + diagnosis.summary)))


def of(run_state: RunState, *, is_stalled: bool = False) -> Explanation:
    """`is_stalled` says that it waits its turn in a group of which nothing is queued or running."""
    state = run_state.training.state
    if diagnosis := diagnosis_of(run_state):
        return of_diagnosis(diagnosis)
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
    troubled = [attempt for attempt in run_state.facts.attempts if attempt.diagnosis]
    if troubled and (last := troubled[-1]).diagnosis:
        return of_diagnosis(last.diagnosis, f"the run is {state}; attempt {last.number} ended because: ")
    failed = [f"step {each.step}: {each.reason}" for each in run_state.evaluations.all if each.state == "failed"]
    if failed:
        return Explanation(None, f"the run is {state}, but evaluations failed", "`jobctl eval RUN` tries again", failed)
    return Explanation(None, f"nothing went wrong: the run is {state}")
