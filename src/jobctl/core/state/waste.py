"""Which parts of an allocation bought nothing, and why."""

from collections.abc import Callable
from typing import NamedTuple

from jobctl.core.state import hours
from jobctl.core.state.hours import CLOCK_SKEW_S, Trace
from jobctl.core.state.job_state import OVER, JobState
from jobctl.core.state.run_state import RunState
from jobctl.core.state.training import CAUSE_OF_SLURM_STATE
from jobctl.core.store.attempts import Attempt
from jobctl.core.store.jobs import Allocation

KINDS = ("redone", "stalls", "false_starts", "failed_runs", "failed_evaluations")
_CAUSE_OF_STATE = CAUSE_OF_SLURM_STATE | {"CANCELLED": "cancelled", "REQUEUED": "requeued"}


class Loss(NamedTuple):
    """A wasted part of an allocation. `begin` and `end` are shares of its time. Losses never overlap."""

    kind: str
    cause: str
    begin: float
    end: float


class Evidence(NamedTuple):
    """What it takes to tell waste, besides the run's state."""

    traces: list[Trace]
    failed_launches: range  # those whose work was lost to the run's failure
    cause_in_log: Callable[[str], str | None]  # by a job's key; asked only where nothing else tells


class _Reason(NamedTuple):
    kind: str
    cause: str


class _Stretch(NamedTuple):
    length_s: float
    wasted_for: _Reason | None = None


def losses(run_state: RunState, job: JobState, allocation: Allocation, evidence: Evidence) -> list[Loss]:
    if job.job.submission.prepares:  # what it has finished is kept, however it ends
        stretches = [_Stretch(allocation.elapsed_s)]
    elif job.job.is_training:
        stretches = _training_stretches(job, allocation, evidence)
    else:
        stretches = [_evaluation_stretch(run_state, job, allocation, evidence)]
    failure = None
    if job.job.submission.launch in evidence.failed_launches:
        failure = _Reason("failed_runs", _cause_of_failure(run_state))
    return _as_shares(stretches, failure)


def _cause_of_failure(run_state: RunState) -> str:
    if run_state.training.diagnosis is None:
        return "unknown"
    return run_state.training.diagnosis.cause


def _as_shares(stretches: list[_Stretch], failure: _Reason | None) -> list[Loss]:
    """In a failed run, what is not wasted otherwise is lost to the failure."""
    whole_s = sum(stretch.length_s for stretch in stretches)
    begin_s = 0.0
    shares = []
    for stretch in stretches:
        end_s = begin_s + stretch.length_s
        reason = stretch.wasted_for or failure
        if reason and stretch.length_s > 0:
            shares.append(Loss(reason.kind, reason.cause, begin_s / whole_s, end_s / whole_s))
        begin_s = end_s
    return shares


def _training_stretches(job: JobState, allocation: Allocation, evidence: Evidence) -> list[_Stretch]:
    traces = [trace for trace in evidence.traces if _ran_in(trace.attempt, job, allocation)]
    if not traces:
        cause = _cause_of_end(job, allocation, evidence)
        if _has_ended(job, allocation):
            return [_Stretch(allocation.elapsed_s, _Reason("false_starts", cause))]
        return [_Stretch(allocation.elapsed_s)]
    # The batch script's time before the first attempt, and after each, goes with that attempt.
    began_at = allocation.started_at or 0
    handovers = [trace.attempt.started_at for trace in traces[1:]]
    begins = [began_at, *handovers]
    ends = [*handovers, began_at + allocation.elapsed_s]
    stretches = []
    for trace, begin, end in zip(traces, begins, ends, strict=True):
        stretches += _attempt_stretches(trace, end - begin, job, allocation, evidence)
    return stretches


def _attempt_stretches(
    trace: Trace, length_s: float, job: JobState, allocation: Allocation, evidence: Evidence
) -> list[_Stretch]:
    """An attempt's start-up, the work that was kept, the work that was redone, and its stall."""
    attempt = trace.attempt
    seconds = hours.seconds_of_attempt(trace, evidence.traces, hours.end_of(attempt, job.allocations))
    redone_s = seconds.pop("redone", 0.0)
    stalled_s = seconds.pop("stalls", 0.0)
    kept_s = sum(seconds.values())
    startup_s = max(0.0, length_s - kept_s - redone_s - stalled_s)
    cause = _cause_of_attempt(attempt, allocation)
    is_over = attempt.ended_at is not None or _has_ended(job, allocation)
    false_start = None
    if is_over and attempt.state != "completed" and not seconds.get("training"):
        false_start = _Reason("false_starts", cause)
    return [
        _Stretch(startup_s, false_start),
        _Stretch(kept_s, false_start),
        _Stretch(redone_s, _Reason("redone", cause)),
        _Stretch(stalled_s, _Reason("stalls", cause)),
    ]


def _evaluation_stretch(run_state: RunState, job: JobState, allocation: Allocation, evidence: Evidence) -> _Stretch:
    if not _has_ended(job, allocation) or _gave_result(run_state, job, allocation):
        return _Stretch(allocation.elapsed_s)
    return _Stretch(allocation.elapsed_s, _Reason("failed_evaluations", _cause_of_end(job, allocation, evidence)))


def _gave_result(run_state: RunState, job: JobState, allocation: Allocation) -> bool:
    if _has_stored_result(run_state, job, allocation):
        return True
    # A later `eval` may have replaced its result, or `resume` set it aside, so its absence proves nothing.
    if allocation is not job.allocations[-1]:
        return False
    if job.slurm_state:
        return job.slurm_state == "COMPLETED"
    this_try = job.job.submission
    for other in run_state.facts.jobs:
        next_try = other.submission
        if next_try.step == this_try.step and next_try.submitted_at > this_try.submitted_at:
            was_tried_again = next_try.launch == this_try.launch and next_try.amendment == this_try.amendment
            return not was_tried_again
    for evaluation in run_state.evaluations.all:
        if evaluation.step == this_try.step:
            return evaluation.state not in ("failed", "cancelled")
    return True


def _has_stored_result(run_state: RunState, job: JobState, allocation: Allocation) -> bool:
    if not job.job_id:
        return False
    began_at = allocation.started_at or 0
    ended_at = (allocation.ended_at or 0) + CLOCK_SKEW_S
    for evaluation in run_state.facts.evaluations:
        result = evaluation.result
        if result and result.job_id == job.job_id and began_at <= result.at <= ended_at:
            return True
    return False


def _ran_in(attempt: Attempt, job: JobState, allocation: Allocation) -> bool:
    if attempt.job_key != job.job.key:
        return False
    begun = hours.allocations_begun_by(attempt, job.allocations)
    if begun:
        return allocation is begun[-1]
    return allocation is job.allocations[0]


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


def _cause_of_end(job: JobState, allocation: Allocation, evidence: Evidence) -> str:
    """Why an allocation ended that has no attempt to say so."""
    if allocation.state in _CAUSE_OF_STATE:
        return _CAUSE_OF_STATE[allocation.state]
    if allocation.state == "COMPLETED":  # a job that was queued ahead, and found the work done
        return "not_needed"
    return evidence.cause_in_log(job.job.key) or _CAUSE_OF_STATE.get(job.slurm_state or "", "unknown")
