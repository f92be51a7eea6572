"""The state of each evaluation, and the best checkpoint."""

from dataclasses import dataclass, field, replace

from jobctl.core.diagnosis import waiting
from jobctl.core.state.job_state import OVER, RUNNING, WAITING, JobState
from jobctl.core.state.training import ACTIVE, describe_wait
from jobctl.core.store import evaluations, jobs
from jobctl.core.store.facts import Facts


@dataclass(frozen=True)
class Evaluation:
    step: int
    job_id: str | None
    state: str  # pending | running | completed | failed | cancelled
    metrics: dict[str, float | None] = field(default_factory=dict)
    reason: str | None = None


@dataclass(frozen=True)
class Evaluations:
    all: list[Evaluation]
    unsubmitted: list[int]  # steps that wait for a job

    @property
    def outstanding(self) -> set[int]:
        return {each.step for each in self.all if each.state in ACTIVE}

    @property
    def without_score(self) -> set[int]:
        return {each.step for each in self.all if each.state != "completed"}


def derive(facts: Facts, job_states: dict[str, JobState], training_active: bool) -> Evaluations:
    known = {each.step: each for each in facts.evaluations}
    for checkpoint in facts.checkpoints:
        if checkpoint.evaluate:
            known.setdefault(checkpoint.step, evaluations.Evaluation(checkpoint.step))
    saved = {checkpoint.step for checkpoint in facts.checkpoints}
    found, unsubmitted = [], []
    for step, stored in sorted(known.items()):
        job, setback = job_states.get(stored.taken_by or stored.job_key or ""), stored.setback
        if job and job.job.submission.amendment < stored.amendment:
            job = None
        if stored.result and stored.is_done:
            evaluation = Evaluation(step, stored.result.job_id, "completed")
        elif job and step in saved and (fault := _passing_fault(facts, stored, job)):
            evaluation = Evaluation(step, None, "pending", reason=f"to be tried again: {fault}")
            unsubmitted.append(step)
        elif job and (setback is None or jobs.number_of(stored.job_key or "") >= jobs.number_of(setback.job_key)):
            evaluation = _of_job(stored, job, facts.cancel_requested)
        elif setback and not setback.temporary:
            evaluation = Evaluation(step, None, "failed", reason=setback.reason)
        elif facts.cancel_requested:
            evaluation = Evaluation(step, None, "cancelled")
        elif step not in saved:
            evaluation = Evaluation(step, None, "failed", reason="its checkpoint is gone")
        elif setback or stored.amendment or (facts.spec.evaluating and facts.spec.evaluating.in_own_job):
            evaluation = Evaluation(step, None, "pending", reason=setback.reason if setback else "not yet submitted")
            unsubmitted.append(step)
        elif training_active and step == max(saved):
            evaluation = Evaluation(step, None, "pending", reason="inside the training job")
        else:
            evaluation = Evaluation(step, None, "failed", reason="training was interrupted while evaluating")
        # While more metrics are on their way, the earlier ones stand.
        found.append(replace(evaluation, metrics=stored.result.metrics) if stored.result else evaluation)
    return Evaluations(found, unsubmitted)


def _passing_fault(facts: Facts, stored: evaluations.Evaluation, job_state: JobState) -> str | None:
    """What ended the latest try, if another job should follow it."""
    if facts.cancel_requested or job_state.job.submission.step is None:
        return None
    setback = stored.setback
    if setback and stored.has_given_up:
        return setback.reason if setback.temporary else None
    recovery = facts.spec.recovery
    if job_state.phase != OVER or not recovery.replaces_lost_jobs:
        return None
    if setback and not setback.temporary and jobs.number_of(setback.job_key) > jobs.number_of(stored.job_key or ""):
        return None  # its successor was refused
    if job_state.slurm_state == "PREEMPTED":
        return "its job was preempted"
    was_lost = job_state.lost_its_supervisor or job_state.was_never_queued or job_state.slurm_state == "NODE_FAIL"
    has_tries_left = jobs.number_of(stored.job_key or "") <= recovery.max_restarts
    return "its job was lost" if was_lost and has_tries_left else None


def _of_job(stored: evaluations.Evaluation, job_state: JobState, run_cancelled: bool) -> Evaluation:
    step, job_id = stored.step, job_state.job_id
    if job_state.phase == RUNNING:
        return Evaluation(step, job_id, "running")
    if job_state.phase == WAITING:
        reason = describe_wait(waiting.explain(job_state.row.reason)) if job_state.row else None
        return Evaluation(step, job_id, "pending", reason=reason)
    setback = stored.setback
    explained = stored.has_given_up
    if job_state.was_cancelled or (run_cancelled and not explained):
        return Evaluation(step, job_id, "cancelled")
    if setback and explained:
        return Evaluation(step, job_id, "failed", reason=setback.reason)
    ending = f"ended as {job_state.slurm_state}" if job_state.slurm_state else "ended"
    return Evaluation(step, job_id, "failed", reason=f"its job {ending} without a result")


def best_step(found: list[Evaluation], rule: evaluations.Ranking | None) -> int | None:
    """The earliest, among equals. The baseline is only there to compare with."""
    if rule is None:
        return None
    sign = -1 if rule.higher_is_better else 1
    scores = [
        (sign * score, each.step) for each in found if each.step and (score := rule.score_in(each.metrics)) is not None
    ]
    return min(scores)[1] if scores else None
