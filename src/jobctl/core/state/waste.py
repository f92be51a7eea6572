"""Which parts of an allocation bought nothing, and why."""

import re
from typing import NamedTuple

from jobctl.core.debug_log import passing_over
from jobctl.core.state import hours
from jobctl.core.state.hours import Trace
from jobctl.core.state.job_state import OVER, JobState
from jobctl.core.state.run_state import RunState
from jobctl.core.state.training import CAUSE_OF_SLURM_STATE
from jobctl.core.store import attempts, files, jobs
from jobctl.core.store.attempts import Attempt
from jobctl.core.store.jobs import Allocation

KINDS = ("redone", "stalls", "false_starts", "failed_runs", "failed_evaluations")
_CAUSE_OF_STATE = CAUSE_OF_SLURM_STATE | {"CANCELLED": "cancelled", "REQUEUED": "requeued"}
_CLOCK_SKEW_S = 2
_LOG_TAIL_BYTES = 16_000

_Stretch = tuple[float, tuple[str, str] | None]  # seconds, with the kind and cause if they were wasted


class Loss(NamedTuple):
    """`begin` and `end` are shares of the allocation's time. Losses never overlap."""

    kind: str
    cause: str
    begin: float
    end: float


def losses(run_state: RunState) -> dict[str, list[list[Loss]]]:
    """For each allocation of each job, by the job's key."""
    run, training = run_state.facts.run, run_state.training
    traces = [
        Trace(each, attempts.read_timeline(run, each.number), attempts.read_progress(run, each.number))
        for each in run_state.facts.attempts
    ]
    cause = training.diagnosis.cause if training.diagnosis else "unknown"
    failed_launches = _since_last_success(run_state) if training.state == "failed" else range(0)
    found = {}
    for key, job in run_state.job_states.items():
        failure = ("failed_runs", cause) if job.job.submission.launch in failed_launches else None
        found[key] = [
            _as_shares(
                _of_training(run_state, job, each, traces)
                if job.job.submission.step is None
                else _of_evaluation(run_state, job, each),
                failure,
            )
            for each in job.allocations
        ]
    return found


def _since_last_success(run_state: RunState) -> range:
    """A run that completed, was resumed and then failed has still given its first result."""
    run, last = run_state.facts.run, run_state.facts.launch
    outcomes = {launch: attempts.read_outcome(run, launch) for launch in range(1, last)}
    completed = [launch for launch, outcome in outcomes.items() if outcome and outcome.state == "completed"]
    return range(max(completed, default=0) + 1, last + 1)


def _as_shares(stretches: list[_Stretch], failure: tuple[str, str] | None) -> list[Loss]:
    """In a failed run, what is not wasted otherwise is lost to the failure."""
    whole_s, done_s, found = sum(length_s for length_s, _ in stretches), 0.0, []
    for length_s, reason in stretches:
        if length_s > 0 and (lost := reason or failure):
            found.append(Loss(*lost, done_s / whole_s, (done_s + length_s) / whole_s))
        done_s += length_s
    return found


def _of_training(run_state: RunState, job: JobState, allocation: Allocation, traces: list[Trace]) -> list[_Stretch]:
    """Each attempt in turn, as its start-up, what was kept, what was redone and its stall."""
    own = [each for each in traces if each.attempt.job_key == job.job.key and _host(each.attempt, job) is allocation]
    if not own:
        reason = ("false_starts", _cause_of_end(run_state, job, allocation))
        return [(allocation.elapsed_s, reason if _has_ended(job, allocation) else None)]
    # The batch script's time before the first attempt, and after each, goes with that attempt.
    began_at = allocation.started_at or 0
    edges = [began_at, *(each.attempt.started_at for each in own[1:]), began_at + allocation.elapsed_s]
    stretches: list[_Stretch] = []
    for trace, begin, end in zip(own, edges, edges[1:], strict=False):
        attempt = trace.attempt
        parts = hours.split(trace, traces, hours.end_of(attempt, job.allocations))
        redone_s, stalled_s = parts.pop("redone", 0.0), parts.pop("stalls", 0.0)
        kept_s = sum(parts.values())
        cause = _cause_of_attempt(attempt, allocation)
        is_over = attempt.ended_at is not None or _has_ended(job, allocation)
        in_vain = is_over and attempt.state != "completed" and not parts.get("training")
        stretches += [
            (max(0.0, end - begin - kept_s - redone_s - stalled_s), ("false_starts", cause) if in_vain else None),
            (kept_s, ("false_starts", cause) if in_vain else None),
            (redone_s, ("redone", cause)),
            (stalled_s, ("stalls", cause)),
        ]
    return stretches


def _of_evaluation(run_state: RunState, job: JobState, allocation: Allocation) -> list[_Stretch]:
    if not _has_ended(job, allocation) or _gave_result(run_state, job, allocation):
        return [(allocation.elapsed_s, None)]
    return [(allocation.elapsed_s, ("failed_evaluations", _cause_of_end(run_state, job, allocation)))]


def _gave_result(run_state: RunState, job: JobState, allocation: Allocation) -> bool:
    own, began_at = job.job.submission, allocation.started_at or 0
    results = [each.result for each in run_state.facts.evaluations if each.result and each.result.job_id == job.job_id]
    if job.job_id and any(began_at <= each.at <= (allocation.ended_at or 0) + _CLOCK_SKEW_S for each in results):
        return True
    # A later `eval` may have replaced its result, or `resume` set it aside, so its absence proves nothing.
    if allocation is not job.allocations[-1]:
        return False
    if job.slurm_state:
        return job.slurm_state == "COMPLETED"
    later = [each.submission for each in run_state.facts.jobs if each.submission.submitted_at > own.submitted_at]
    tries = [each for each in later if each.step == own.step]
    if tries:
        return (tries[0].launch, tries[0].amendment) != (own.launch, own.amendment)
    return not any(
        each.step == own.step and each.state in ("failed", "cancelled") for each in run_state.evaluations.all
    )


def _host(attempt: Attempt, job: JobState) -> Allocation:
    begun = [each for each in job.allocations if (each.started_at or 0) <= attempt.started_at + _CLOCK_SKEW_S]
    return begun[-1] if begun else job.allocations[0]


def _has_ended(job: JobState, allocation: Allocation) -> bool:
    return job.phase == OVER or allocation.ended_at is not None


def _cause_of_attempt(attempt: Attempt, allocation: Allocation) -> str:
    if attempt.diagnosis and attempt.diagnosis.cause != "unknown":
        return attempt.diagnosis.cause
    if attempt.state == "completed":  # only `resume` from an earlier step undoes such an attempt's work
        return "resumed_earlier"
    if attempt.state in ("cancelled", "stopped"):
        return attempt.state
    return _CAUSE_OF_STATE.get(allocation.state, "unknown")


def _cause_of_end(run_state: RunState, job: JobState, allocation: Allocation) -> str:
    """Of an allocation that has no attempt to say so."""
    if cause := _CAUSE_OF_STATE.get(allocation.state):
        return cause
    if allocation.state == "COMPLETED":  # a job that was queued ahead, and found the work done
        return "not_needed"
    with passing_over(PermissionError):
        tail = files.read_tail(jobs.log_path(run_state.facts.run, job.job.key), _LOG_TAIL_BYTES)
        if stated := re.findall(r"jobctl: error \[(\w+)\]", tail.decode(errors="replace")):
            return str(stated[-1])
    return _CAUSE_OF_STATE.get(job.slurm_state or "", "unknown")
