"""Where a run's GPU-hours went. The parts always add up to the total."""

import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise

from jobctl.core.state.job_state import JobState
from jobctl.core.store import attempts
from jobctl.core.store.attempts import Attempt, Progress
from jobctl.core.store.files import Json
from jobctl.core.store.jobs import Allocation

_PART_OF_PHASE = {attempts.TRAINING: "training", attempts.SAVING: "saving", attempts.EVALUATING: "evaluation"}
CLOCK_SKEW_S = 2


@dataclass(frozen=True)
class Breakdown:
    """A run's GPU-hours, by what they bought."""

    startup: float = 0.0  # with restoring and shutting down: whatever the ranks did not account for
    training: float = 0.0
    redone: float = 0.0
    saving: float = 0.0
    evaluation: float = 0.0
    stalls: float = 0.0


@dataclass(frozen=True)
class Trace:
    """An attempt, with what its rank 0 reported."""

    attempt: Attempt
    timeline: list[Json]
    progress: Progress | None


def breakdown(job_states: list[JobState], traces: list[Trace]) -> Breakdown:
    gpu_hours: dict[str, float] = defaultdict(float)
    for job_state in job_states:
        if not job_state.job.is_training:
            gpu_hours["evaluation"] += job_state.gpu_hours
            continue
        seconds = _seconds_of_job(job_state, traces)
        # SLURM counts whole seconds, so the ranks' own clock can exceed it. Hence shares, and not the seconds.
        whole_s = sum(seconds.values())
        if whole_s:
            for part, spent_s in seconds.items():
                gpu_hours[part] += job_state.gpu_hours * spent_s / whole_s
    return Breakdown(**gpu_hours)


def _seconds_of_job(job_state: JobState, traces: list[Trace]) -> dict[str, float]:
    """A training job's seconds, by the parts of Breakdown."""
    seconds: dict[str, float] = defaultdict(float)
    for trace in traces:
        if trace.attempt.job_key != job_state.job.key:
            continue
        ended_at = end_of(trace.attempt, job_state.allocations)
        for part, spent_s in seconds_of_attempt(trace, traces, ended_at).items():
            seconds[part] += spent_s
    allocated_s = sum(allocation.elapsed_s for allocation in job_state.allocations)
    seconds["startup"] = max(0, allocated_s - sum(seconds.values()))
    return seconds


def allocations_begun_by(attempt: Attempt, allocations: list[Allocation]) -> list[Allocation]:
    """The allocations that had begun when the attempt started. The last of them is its own."""
    latest_start = attempt.started_at + CLOCK_SKEW_S
    return [allocation for allocation in allocations if (allocation.started_at or 0) <= latest_start]


def end_of(attempt: Attempt, allocations: list[Allocation]) -> float:
    """When the attempt ended. One that still runs, or whose supervisor died, lasts as long as its allocation."""
    if attempt.ended_at is not None:
        return attempt.ended_at
    ended_at = attempt.started_at
    for allocation in allocations_begun_by(attempt, allocations):
        ended_at = max(ended_at, (allocation.started_at or 0) + allocation.elapsed_s)
    return ended_at


def seconds_of_attempt(trace: Trace, traces: list[Trace], ended_at: float) -> dict[str, float]:
    """One attempt's seconds by the parts of Breakdown, less start-up."""
    attempt = trace.attempt
    later_attempts = [other.attempt for other in traces if other.attempt.number > attempt.number]
    if not trace.timeline:
        return _seconds_without_timeline(attempt, ended_at, was_repeated=bool(later_attempts))
    last_kept_step = _last_kept_step(attempt, later_attempts)
    alive_until = _alive_until(trace, ended_at)
    last_step = trace.timeline[-1]["step"]
    if trace.progress:
        last_step = max(last_step, trace.progress.step)
    events = [*trace.timeline, {"at": alive_until, "step": last_step}]
    seconds = {"stalls": max(0.0, ended_at - alive_until)}
    for begin, end in pairwise(events):
        part = _PART_OF_PHASE.get(begin["phase"])
        if part == "training" and end["step"] > last_kept_step:
            part = "redone"
        if part:
            seconds[part] = seconds.get(part, 0) + max(0, end["at"] - begin["at"])
    return seconds


def _last_kept_step(attempt: Attempt, later_attempts: list[Attempt]) -> float:
    """The step beyond which a later attempt did this one's work again."""
    if attempt.started_over:
        return 0
    return min((later.resumed_from_step or 0 for later in later_attempts), default=math.inf)


def _alive_until(trace: Trace, ended_at: float) -> float:
    """The last moment at which the ranks are known to have worked. The rest of the attempt is a stall."""
    attempt = trace.attempt
    last_event = trace.timeline[-1]
    last_event_at: float = last_event["at"]
    broke_off_training = attempt.state != "running" and last_event["phase"] == attempts.TRAINING and attempt.diagnosis
    if broke_off_training and trace.progress:
        return max(last_event_at, trace.progress.at)
    if broke_off_training:
        return last_event_at
    if attempt.silent_s:
        return max(last_event_at, ended_at - attempt.silent_s)
    return ended_at


def _seconds_without_timeline(attempt: Attempt, ended_at: float, *, was_repeated: bool) -> dict[str, float]:
    """For ranks that reported nothing: a plain script, or a trainer that never got going."""
    elapsed_s = ended_at - attempt.started_at
    silent_s = min(attempt.silent_s, elapsed_s)
    if attempt.reports_progress:
        return {"stalls": silent_s}
    if attempt.started_over or (was_repeated and not attempt.progressed):
        return {"stalls": silent_s, "redone": elapsed_s - silent_s}
    return {"stalls": silent_s, "training": elapsed_s - silent_s}
