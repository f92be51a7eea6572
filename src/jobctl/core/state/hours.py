"""Where a run's GPU-hours went. The parts always add up to the total."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise

from jobctl.core.state.job_state import JobState
from jobctl.core.store import attempts
from jobctl.core.store.attempts import Attempt, Progress
from jobctl.core.store.files import Json
from jobctl.core.store.jobs import Allocation

_PART_OF_PHASE = {attempts.SAVING: "saving", attempts.EVALUATING: "evaluation"}
_CLOCK_SKEW_S = 2


@dataclass(frozen=True)
class Breakdown:
    startup: float = 0.0  # with restoring and shutting down: whatever the ranks did not account for
    training: float = 0.0
    redone: float = 0.0
    saving: float = 0.0
    evaluation: float = 0.0
    stalls: float = 0.0


@dataclass(frozen=True)
class Trace:
    attempt: Attempt
    timeline: list[Json]
    progress: Progress | None


def breakdown(job_states: list[JobState], traces: list[Trace]) -> Breakdown:
    hours: dict[str, float] = defaultdict(float)
    for job_state in job_states:
        if job_state.job.submission.step is not None:
            hours["evaluation"] += job_state.gpu_hours
            continue
        seconds: dict[str, float] = defaultdict(float)
        for trace in traces:
            if trace.attempt.job_key == job_state.job.key:
                for part, spent_s in split(trace, traces, end_of(trace.attempt, job_state.allocations)).items():
                    seconds[part] += spent_s
        total_s = sum(allocation.elapsed_s for allocation in job_state.allocations)
        # SLURM counts whole seconds, so the ranks' own clock can exceed it.
        seconds["startup"] = max(0, total_s - sum(seconds.values()))
        if whole_s := sum(seconds.values()):
            for part, spent_s in seconds.items():
                hours[part] += job_state.gpu_hours * spent_s / whole_s
    return Breakdown(**hours)


def end_of(attempt: Attempt, allocations: list[Allocation]) -> float:
    """An attempt that still runs, or whose supervisor died, lasts as long as its allocation."""
    if attempt.ended_at is not None:
        return attempt.ended_at
    begun = [each for each in allocations if (each.started_at or 0) <= attempt.started_at + _CLOCK_SKEW_S]
    return max([attempt.started_at, *((each.started_at or 0) + each.elapsed_s for each in begun)])


def split(trace: Trace, traces: list[Trace], ended_at: float) -> dict[str, float]:
    """One attempt's seconds, less start-up."""
    attempt = trace.attempt
    later = [other.attempt for other in traces if other.attempt.number > attempt.number]
    if not trace.timeline:
        return _split_unjoined(attempt, ended_at, bool(later))
    kept_step = min((other.resumed_from_step or 0 for other in later), default=float("inf"))
    if attempt.started_over:
        kept_step = 0
    events = list(trace.timeline)
    last = events[-1]
    alive_until, step = ended_at, max(last["step"], trace.progress.step if trace.progress else 0)
    if attempt.state != "running" and last["phase"] == attempts.TRAINING and attempt.diagnosis:
        alive_until = max(last["at"], trace.progress.at if trace.progress else 0)
    elif attempt.silent_s:
        alive_until = max(last["at"], ended_at - attempt.silent_s)
    events.append({"at": alive_until, "step": step})
    seconds = {"stalls": max(0.0, ended_at - alive_until)}
    for begin, end in pairwise(events):
        if begin["phase"] == attempts.TRAINING:
            part = "redone" if end["step"] > kept_step else "training"
        elif not (part := _PART_OF_PHASE.get(begin["phase"], "")):
            continue
        seconds[part] = seconds.get(part, 0) + max(0, end["at"] - begin["at"])
    return seconds


def _split_unjoined(attempt: Attempt, ended_at: float, repeated: bool) -> dict[str, float]:
    """Ranks that reported nothing: a plain script, or a trainer that never got going."""
    silent_s = min(attempt.silent_s, ended_at - attempt.started_at)
    if attempt.reports_progress:
        return {"stalls": silent_s}
    is_lost = attempt.started_over or (repeated and not attempt.progressed)
    part = "redone" if is_lost else "training"
    return {"stalls": silent_s, part: ended_at - attempt.started_at - silent_s}
