"""The state of each evaluation, and the best checkpoint."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from jobctl.core.state.job_state import OVER, RUNNING, WAITING, JobState
from jobctl.core.state.training import ACTIVE, describe_wait, why_waiting
from jobctl.core.store import evaluations, jobs
from jobctl.core.store.facts import Facts


@dataclass(frozen=True)
class Evaluation:
    """The state of one checkpoint's evaluation."""

    step: int
    job_id: str | None
    state: str  # pending | running | completed | failed | cancelled
    metrics: dict[str, float | None] = field(default_factory=dict)
    reason: str | None = None


class Evaluations(NamedTuple):
    """The state of all of a run's evaluations."""

    all: list[Evaluation]
    unsubmitted: list[int]  # steps that wait for a job

    @property
    def outstanding(self) -> set[int]:
        return {evaluation.step for evaluation in self.all if evaluation.state in ACTIVE}

    @property
    def without_score(self) -> set[int]:
        return {evaluation.step for evaluation in self.all if evaluation.state != "completed"}


def derive(facts: Facts, job_states: dict[str, JobState], training_active: bool) -> Evaluations:
    saved_steps = {checkpoint.step for checkpoint in facts.checkpoints}
    states = []
    unsubmitted = []
    for stored in _asked_for(facts):
        job_state = _job_of_latest_try(stored, job_states)
        state = _state_if_tried(facts, stored, job_state, saved_steps)
        if state is None:
            state = _state_without_job(facts, stored, saved_steps, training_active)
        evaluation = state.evaluation
        if stored.result:  # while more metrics are on their way, the earlier ones stand
            evaluation = replace(evaluation, metrics=stored.result.metrics)
        states.append(evaluation)
        if state.needs_job:
            unsubmitted.append(stored.step)
    return Evaluations(states, unsubmitted)


class _State(NamedTuple):
    evaluation: Evaluation
    needs_job: bool = False


def _asked_for(facts: Facts) -> list[evaluations.Evaluation]:
    """The stored evaluations by step, with an empty one for each checkpoint that awaits its first try."""
    by_step = {stored.step: stored for stored in facts.evaluations}
    for checkpoint in facts.checkpoints:
        if checkpoint.evaluate:
            by_step.setdefault(checkpoint.step, evaluations.Evaluation(checkpoint.step))
    return [by_step[step] for step in sorted(by_step)]


def _job_of_latest_try(stored: evaluations.Evaluation, job_states: dict[str, JobState]) -> JobState | None:
    """None if there is no such job, or if `eval` has asked for more since."""
    job_state = job_states.get(stored.taken_by or stored.job_key or "")
    if job_state is None or job_state.job.submission.amendment < stored.amendment:
        return None
    return job_state


def _state_if_tried(
    facts: Facts, stored: evaluations.Evaluation, job_state: JobState | None, saved_steps: set[int]
) -> _State | None:
    """None unless the evaluation has its result, or a job that tells how it stands."""
    step = stored.step
    if stored.result and stored.is_done:
        return _State(Evaluation(step, stored.result.job_id, "completed"))
    if job_state is None:
        return None
    if step in saved_steps:
        fault = _reason_to_retry(facts, stored, job_state)
        if fault:
            return _State(Evaluation(step, None, "pending", reason=f"to be tried again: {fault}"), needs_job=True)
    if _has_later_setback(stored):
        return None
    return _State(_state_by_job(stored, job_state, facts.cancel_requested))


def _state_without_job(
    facts: Facts, stored: evaluations.Evaluation, saved_steps: set[int], training_active: bool
) -> _State:
    step = stored.step
    setback = stored.setback
    if setback and not setback.temporary:
        return _State(Evaluation(step, None, "failed", reason=setback.reason))
    if facts.cancel_requested:
        return _State(Evaluation(step, None, "cancelled"))
    if step not in saved_steps:
        return _State(Evaluation(step, None, "failed", reason="its checkpoint is gone"))
    if setback:
        return _State(Evaluation(step, None, "pending", reason=setback.reason), needs_job=True)
    gets_own_job = facts.spec.evaluating is not None and facts.spec.evaluating.in_own_job
    if stored.amendment or gets_own_job:
        return _State(Evaluation(step, None, "pending", reason="not yet submitted"), needs_job=True)
    if training_active and step == max(saved_steps):
        return _State(Evaluation(step, None, "pending", reason="inside the training job"))
    return _State(Evaluation(step, None, "failed", reason="training was interrupted while evaluating"))


def _has_later_setback(stored: evaluations.Evaluation) -> bool:
    """Whether the job that was to follow the latest try was never queued."""
    return stored.setback is not None and jobs.number_of(stored.setback.job_key) > _tries_so_far(stored)


def _tries_so_far(stored: evaluations.Evaluation) -> int:
    return jobs.number_of(stored.job_key or "")


def _reason_to_retry(facts: Facts, stored: evaluations.Evaluation, job_state: JobState) -> str | None:
    """What ended the latest try, if another job should follow it."""
    if facts.cancel_requested or job_state.job.is_training:
        return None
    setback = stored.setback
    if setback and stored.has_given_up:
        if setback.temporary:
            return setback.reason
        return None
    recovery = facts.spec.recovery
    if job_state.phase != OVER or not recovery.replaces_lost_jobs:
        return None
    if setback and not setback.temporary and _has_later_setback(stored):
        return None  # its successor was refused
    if job_state.slurm_state == "PREEMPTED":
        return "its job was preempted"
    was_lost = job_state.lost_its_supervisor or job_state.was_never_queued or job_state.slurm_state == "NODE_FAIL"
    has_tries_left = _tries_so_far(stored) <= recovery.max_restarts
    if was_lost and has_tries_left:
        return "its job was lost"
    return None


def _state_by_job(stored: evaluations.Evaluation, job_state: JobState, run_cancelled: bool) -> Evaluation:
    step = stored.step
    job_id = job_state.job_id
    if job_state.phase == RUNNING:
        return Evaluation(step, job_id, "running")
    if job_state.phase == WAITING:
        return Evaluation(step, job_id, "pending", reason=describe_wait(why_waiting(job_state)))
    if job_state.was_cancelled:
        return Evaluation(step, job_id, "cancelled")
    if stored.setback and stored.has_given_up:
        return Evaluation(step, job_id, "failed", reason=stored.setback.reason)
    if run_cancelled:
        return Evaluation(step, job_id, "cancelled")
    if job_state.slurm_state:
        return Evaluation(step, job_id, "failed", reason=f"its job ended as {job_state.slurm_state} without a result")
    return Evaluation(step, job_id, "failed", reason="its job ended without a result")


def best_step(states: list[Evaluation], ranking: evaluations.Ranking | None) -> int | None:
    """The step with the best score, and the earliest among equals."""
    if ranking is None:
        return None
    score_by_step = {}
    for evaluation in sorted(states, key=lambda evaluation: evaluation.step):
        score = ranking.score_in(evaluation.metrics)
        is_baseline = evaluation.step == 0  # which is only there to compare with
        if score is not None and not is_baseline:
            score_by_step[evaluation.step] = score
    if ranking.higher_is_better:
        return max(score_by_step, key=lambda step: score_by_step[step], default=None)
    return min(score_by_step, key=lambda step: score_by_step[step], default=None)
