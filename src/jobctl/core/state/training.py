"""The state of training. Only a marker makes a run `completed`; exit codes prove nothing."""

from dataclasses import replace
from typing import NamedTuple

from jobctl.core.diagnosis import waiting
from jobctl.core.diagnosis.causes import diagnose
from jobctl.core.state.job_state import RUNNING, WAITING, JobState
from jobctl.core.store.attempts import Diagnosis
from jobctl.core.store.facts import Facts
from jobctl.core.store.jobs import preparing_key

ACTIVE = ("pending", "running")
BROKEN = ("failed", "cancelled", "stopped", "unknown")  # ended, and not by completing
_MENDING = "restore the run's folder from a backup, or move it away; its checkpoints are left alone"
CAUSE_OF_SLURM_STATE = {
    "TIMEOUT": "time_limit",
    "DEADLINE": "time_limit",
    "NODE_FAIL": "node_failure",
    "BOOT_FAIL": "node_failure",
    "PREEMPTED": "preempted",
    "OUT_OF_MEMORY": "host_oom",
}


class Training(NamedTuple):
    """The state of a run's training, and the reason for it."""

    state: str
    reason: str | None = None
    diagnosis: Diagnosis | None = None
    job: JobState | None = None  # the one that the state speaks of
    awaits_first_job: bool = False  # no job of this launch has reached the scheduler
    needs_new_job: bool = False  # in place of one that was lost


def is_ending(state: str) -> bool:
    """Whether no more training follows this state, unless the user resumes the run."""
    return state not in ACTIVE


def derive(facts: Facts, job_states: dict[str, JobState]) -> Training:
    training = _by_training_jobs(facts, job_states)
    has_started = any(job.clocks for job in facts.training_jobs)
    if training.state != "pending" or has_started or facts.spec.prepare is None:
        return training
    return _while_data_is_prepared(training, job_states.get(preparing_key(facts.launch)))


def _while_data_is_prepared(training: Training, job: JobState | None) -> Training:
    """The state of a run whose first training job has yet to start. `job` is the one that prepares its data."""
    if job is None:
        is_held_back = training.diagnosis is not None and training.diagnosis.cause == "Dependency"
        if not is_held_back:
            return training
        why = Diagnosis("Dependency", "it follows other jobs, such as one that prepares its data", "wait")
        return training._replace(reason=describe_wait(why), diagnosis=why)
    if job.was_cancelled:
        return Training("cancelled", "cancelled in SLURM", job=job)
    if job.phase == RUNNING:
        summary = f"job {job.job_id} is preparing its data, without GPUs"
        why = Diagnosis("preparing_data", summary, "wait; `jobctl logs RUN` shows how far it is")
        return training._replace(reason=why.summary, diagnosis=why)
    in_queue = why_waiting(job)
    if job.phase != WAITING or in_queue is None:
        return training
    why = replace(in_queue, summary=f"job {job.job_id} will prepare its data first; {in_queue.summary}")
    return training._replace(reason=describe_wait(why), diagnosis=why)


def _by_training_jobs(facts: Facts, job_states: dict[str, JobState]) -> Training:
    jobs = [job_states[job.key] for job in facts.training_jobs]
    jobs = [job for job in jobs if not job.was_never_queued]
    last = _last_to_start(jobs)
    recorded = _state_by_record(facts, last)
    if recorded:
        return recorded
    in_queue = _state_by_queue(jobs)
    if in_queue:
        return in_queue
    if last is None:
        return _state_before_first_job(facts)
    why = _why_new_job_is_needed(facts, jobs[-1])
    if why:
        return Training("pending", f"{why.summary}; {why.advice}", why, last, needs_new_job=True)
    return _state_without_outcome(last)


def _last_to_start(jobs: list[JobState]) -> JobState | None:
    """The last job whose supervisor has started, or else the first job."""
    for job in reversed(jobs):
        if job.job.clocks:
            return job
    return next(iter(jobs), None)


def _state_by_record(facts: Facts, last: JobState | None) -> Training | None:
    """None unless the run's own files decide it, whatever its jobs do."""
    if facts.damage and facts.is_private:
        return Training("unknown", facts.damage, job=last)
    if facts.damage:
        return Training("damaged", facts.damage, Diagnosis("damaged", facts.damage, _MENDING), last)
    if facts.outcome:
        diagnosis = facts.outcome.diagnosis
        return Training(facts.outcome.state, _describe_ending(diagnosis), diagnosis, last)
    if facts.cancel_requested:
        return Training("cancelled", job=last)
    return None


def _state_by_queue(jobs: list[JobState]) -> Training | None:
    """None unless a job runs, was cancelled or waits. They count in that order."""
    for job in jobs:
        if job.phase == RUNNING:
            return Training("running", job=job)
    for job in jobs:
        if job.was_cancelled:
            return Training("cancelled", "cancelled in SLURM", job=job)
    for job in jobs:
        if job.phase == WAITING:
            diagnosis = why_waiting(job)
            return Training("pending", describe_wait(diagnosis), diagnosis, job)
    return None


def _state_before_first_job(facts: Facts) -> Training:
    if not facts.run.group_id:
        return Training("unknown", "no job was recorded for it", awaits_first_job=True)
    earlier_stages = facts.run.earlier_stage_names
    if earlier_stages:
        return Training("pending", f"it follows {' and '.join(earlier_stages)}", awaits_first_job=True)
    has_lost_a_job = bool(facts.training_jobs)  # which never reached the queue
    return Training("pending", "it waits its turn in the sweep", awaits_first_job=True, needs_new_job=has_lost_a_job)


def _why_new_job_is_needed(facts: Facts, newest: JobState) -> Diagnosis | None:
    """For a run whose jobs are all over. None unless jobctl should replace the newest."""
    if not facts.spec.recovery.replaces_lost_jobs:
        return None
    if facts.spec.may_submit and _lacks_successor(newest):
        advice = f"`jobctl wait {facts.run.id}` queues one"
        return diagnose("preempted", "no job could be queued to follow its last", advice=advice)
    # The next supervisor counts it among the run's faults. One that dies before any attempt would die again.
    has_attempted = any(attempt.job_key == newest.job.key for attempt in facts.attempts)
    if newest.lost_its_supervisor and has_attempted:
        advice = f"`jobctl wait {facts.run.id}` queues a new job"
        return diagnose("unknown", "its supervisor was killed", advice=advice)
    return None


def _lacks_successor(job: JobState) -> bool:
    """Whether the job was preempted before its supervisor started, or the queue had no room for the next."""
    if job.slurm_state == "PREEMPTED":
        return True
    clock = job.job.last_clock
    return clock is not None and clock.interrupted_by == "preempted"


def why_waiting(job: JobState) -> Diagnosis | None:
    if job.row is None:
        return None
    return waiting.explain(job.row.reason)


def describe_wait(diagnosis: Diagnosis | None) -> str | None:
    if diagnosis is None:
        return None
    if diagnosis.cause == "None":  # SLURM's word for no reason
        return diagnosis.summary
    return f"{diagnosis.cause}: {diagnosis.summary}"


def _describe_ending(diagnosis: Diagnosis | None) -> str | None:
    if diagnosis is None:
        return None
    if diagnosis.rank is None or diagnosis.cause == "hang":
        return diagnosis.summary
    return f"rank {diagnosis.rank}: {diagnosis.summary}"


def _state_without_outcome(last: JobState) -> Training:
    """For a run whose jobs are all over, though no supervisor has written an outcome."""
    clock = last.job.last_clock
    slurm_state = last.slurm_state
    if clock and clock.interrupted_by and slurm_state != "TIMEOUT":
        diagnosis = diagnose(clock.interrupted_by, advice="`jobctl resume` goes on from the last checkpoint")
        return Training("stopped", f"{diagnosis.summary}, and no job follows it", diagnosis, last)
    if not slurm_state and last.backend.uses_slurm:
        return Training("unknown", "its job is gone, and SLURM has no record of how it ended", job=last)
    if slurm_state in CAUSE_OF_SLURM_STATE:
        evidence = [f"SLURM ended job {last.job_id} as {slurm_state}"]
        diagnosis = diagnose(CAUSE_OF_SLURM_STATE[slurm_state], evidence=evidence)
    else:
        summary = "the supervisor died" if clock else "the job ended before jobctl's supervisor started"
        advice = "read `jobctl logs RUN --job`; check the profile's setup, and that the nodes see the run's folder"
        diagnosis = diagnose("unknown", summary, advice=advice)
    return Training("failed", diagnosis.summary, diagnosis, last)
