"""The state of training. Only a marker makes a run `completed`; exit codes prove nothing."""

from dataclasses import dataclass

from jobctl.core.diagnosis import waiting
from jobctl.core.diagnosis.causes import diagnose
from jobctl.core.state.job_state import RUNNING, WAITING, JobState
from jobctl.core.store.attempts import Diagnosis
from jobctl.core.store.facts import Facts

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


@dataclass(frozen=True)
class Training:
    state: str
    reason: str | None = None
    diagnosis: Diagnosis | None = None
    job: JobState | None = None  # the one that the state speaks of
    awaits_first_job: bool = False  # no job of this launch has reached the scheduler
    needs_new_job: bool = False  # in place of one that was lost


def derive(facts: Facts, job_states: dict[str, JobState]) -> Training:
    jobs = [job_states[job.key] for job in facts.training_jobs if not job_states[job.key].was_never_queued]
    begun = [job for job in jobs if job.job.stays]
    last = begun[-1] if begun else next(iter(jobs), None)
    if facts.damage:
        if facts.is_private:
            return Training("unknown", facts.damage, job=last)
        return Training("damaged", facts.damage, Diagnosis("damaged", facts.damage, _MENDING), last)
    if outcome := facts.outcome:
        return Training(outcome.state, _describe(outcome.diagnosis), outcome.diagnosis, last)
    if facts.cancel_requested:
        return Training("cancelled", job=last)
    if running := next((job for job in jobs if job.phase == RUNNING), None):
        return Training("running", job=running)
    if cancelled := next((job for job in jobs if job.was_cancelled), None):
        return Training("cancelled", "cancelled in SLURM", job=cancelled)
    if queued := next((job for job in jobs if job.phase == WAITING), None):
        diagnosis = waiting.explain(queued.row.reason) if queued.row else None
        return Training("pending", describe_wait(diagnosis), diagnosis, queued)
    if not jobs and facts.run.group_id:
        stages = facts.run.identity.origin.get("after_stages")
        reason = f"it follows {' and '.join(stages)}" if stages else "it waits its turn in the sweep"
        return Training(
            "pending", reason, awaits_first_job=True, needs_new_job=bool(facts.training_jobs) and not stages
        )
    if last is None:
        return Training("unknown", "no job was recorded for it", awaits_first_job=True)
    if facts.spec.recovery.replaces_lost_jobs and facts.spec.may_submit and _lacks_successor(jobs[-1]):
        why = diagnose(
            "preempted", "no job could be queued to follow its last", advice=f"`jobctl wait {facts.run.id}` queues one"
        )
        return Training("pending", f"{why.summary}; {why.advice}", why, last, needs_new_job=True)
    if _may_replace(facts, jobs):
        why = diagnose("unknown", "its supervisor was killed", advice=f"`jobctl wait {facts.run.id}` queues a new job")
        return Training("pending", f"{why.summary}; {why.advice}", why, last, needs_new_job=True)
    return _without_outcome(last)


def _lacks_successor(last: JobState) -> bool:
    """It was preempted before its supervisor started, or the queue had no room for the next."""
    stays = last.job.stays
    return last.slurm_state == "PREEMPTED" or bool(stays and stays[-1].interrupted_by == "preempted")


def _may_replace(facts: Facts, jobs: list[JobState]) -> bool:
    """The next supervisor counts it among the run's faults. One that dies before any attempt would die again."""
    has_attempted = any(attempt.job_key == jobs[-1].job.key for attempt in facts.attempts)
    return facts.spec.recovery.replaces_lost_jobs and jobs[-1].lost_its_supervisor and has_attempted


def describe_wait(diagnosis: Diagnosis | None) -> str | None:
    if diagnosis is None or diagnosis.cause == "None":
        return diagnosis.summary if diagnosis else None
    return f"{diagnosis.cause}: {diagnosis.summary}"


def _describe(diagnosis: Diagnosis | None) -> str | None:
    if diagnosis is None:
        return None
    place = "" if diagnosis.rank is None or diagnosis.cause == "hang" else f"rank {diagnosis.rank}: "
    return place + diagnosis.summary


def _without_outcome(last: JobState) -> Training:
    """Every job is over, and no supervisor had the last word."""
    stay = last.job.stays[-1] if last.job.stays else None
    state = last.slurm_state
    if stay and stay.interrupted_by and state != "TIMEOUT":
        diagnosis = diagnose(stay.interrupted_by, advice="`jobctl resume` goes on from the last checkpoint")
        return Training("stopped", f"{diagnosis.summary}, and no job follows it", diagnosis, last)
    if state in CAUSE_OF_SLURM_STATE:
        diagnosis = diagnose(CAUSE_OF_SLURM_STATE[state], evidence=[f"SLURM ended job {last.job_id} as {state}"])
    elif state or last.job.submission.backend == "local":
        summary = "the supervisor died" if stay else "the job ended before jobctl's supervisor started"
        advice = "read `jobctl logs RUN --job`; check the profile's setup, and that the nodes see the run's folder"
        diagnosis = diagnose("unknown", summary, advice=advice)
    else:
        return Training("unknown", "its job is gone, and SLURM has no record of how it ended", job=last)
    return Training("failed", diagnosis.summary, diagnosis, last)
