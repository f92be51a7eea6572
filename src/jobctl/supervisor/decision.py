"""Finish, restart, requeue or give up: the whole policy, as pure functions."""

import dataclasses
from dataclasses import dataclass
from enum import Enum

from jobctl.core.backends.queries import QueueRow
from jobctl.core.diagnosis.causes import CAUSES, diagnose
from jobctl.core.store.attempts import Attempt, Diagnosis
from jobctl.core.store.spec import Recovery
from jobctl.core.units import counted

_NEED_OTHER_NODES = ("node_failure", "gpu_hardware", "no_gpus")
_NEED_TIME = ("hub_busy", "file_system")
_INTERRUPTIONS = ("time_limit", "preempted")
_NOT_OUR_FAULT = ("preempted",)
_OUT_OF_MEMORY = ("gpu_oom", "host_oom")  # retried only while there is something left to change


class Next(Enum):
    END = "the run has an outcome"
    RESTART_HERE = "a new attempt in this allocation"
    MOVE = "we arrange another allocation"
    LEAVE = "SLURM is ending the job, and what follows is up to it"


@dataclass(frozen=True)
class Ending:
    """The facts of an attempt's end, once its ranks are gone."""

    finished: bool = False
    cancelled: bool = False
    stopped_by_user: bool = False
    evicted: bool = False  # SLURM has already ended this allocation
    diagnosis: Diagnosis | None = None
    has_more_room: bool = False  # it ran out of memory, and the next attempt need not


@dataclass(frozen=True)
class Decision:
    next: Next
    state: str  # of the attempt, and of the run if it ends
    diagnosis: Diagnosis | None = None


def decide(ending: Ending, history: list[Attempt], recovery: Recovery, *, can_move: bool) -> Decision:
    """The step after an attempt. `history` has this launch's attempts, ending with the one just over."""
    if ending.finished:
        return Decision(Next.END, "completed")
    if ending.cancelled:
        return Decision(Next.END, "cancelled")
    if ending.stopped_by_user:
        return Decision(Next.END, "stopped")

    diagnosis = ending.diagnosis or diagnose("unknown")
    if ending.has_more_room:
        onward = Next.MOVE if diagnosis.cause == "host_oom" else Next.RESTART_HERE
        return Decision(onward, "failed", diagnosis)
    reason = _reason_to_give_up(diagnosis, history, recovery, can_move=can_move)
    if reason:
        return Decision(Next.END, "failed", reason)

    cause = diagnosis.cause
    was_interrupted = cause in _INTERRUPTIONS or ending.evicted
    state = "interrupted" if was_interrupted else "failed"
    if ending.evicted and cause != "time_limit":
        return Decision(Next.LEAVE, state, diagnosis)
    needs_new_allocation = cause in _INTERRUPTIONS or cause in _NEED_OTHER_NODES
    if not needs_new_allocation:
        return Decision(Next.RESTART_HERE, state, diagnosis)
    if can_move:
        return Decision(Next.MOVE, state, diagnosis)
    return Decision(Next.LEAVE, state, diagnosis)


def _reason_to_give_up(
    diagnosis: Diagnosis, history: list[Attempt], recovery: Recovery, *, can_move: bool
) -> Diagnosis | None:
    """Why another attempt would not help. None if it may."""
    cause = diagnosis.cause
    if not CAUSES[cause].transient:
        return diagnosis
    if cause == "gpu_hardware" and not can_move:
        return diagnosis

    last = history[-1]
    if cause == "time_limit" and not recovery.restart_unjoined:
        if last.started_over:
            summary = "the script started again from the beginning, so no number of jobs would finish it"
            advice = "make it load its newest checkpoint at the start, or raise resources.time; then `jobctl resume`"
            return dataclasses.replace(diagnosis, summary=summary, advice=advice)
        if not last.progressed and not last.reports_progress:
            summary = "the script reached the time limit with nothing saved to go on from"
            return dataclasses.replace(diagnosis, summary=summary)

    setbacks = setbacks_since_progress([*history[:-1], dataclasses.replace(last, diagnosis=diagnosis)])
    if setbacks > recovery.max_restarts:
        return given_up(diagnosis, setbacks)
    return None


def pause_s(why: Diagnosis | None, setbacks: int) -> float:
    """The pause before a restart in the same allocation, for faults that an immediate restart would meet again."""
    if why is None or why.cause not in _NEED_TIME:
        return 0
    return float(min(5 * 3 ** (setbacks - 1), 120))


def after_evaluation(why: Diagnosis, faults_here: int, jobs_so_far: int, recovery: Recovery) -> Next:
    """The step after an evaluation that gave no result."""
    if why.cause in _NOT_OUR_FAULT:
        return Next.MOVE
    if why.cause == "time_limit":  # an evaluation saves nothing, so the limit would come again
        return Next.END
    if not CAUSES[why.cause].transient:
        return Next.END
    if why.cause in _NEED_OTHER_NODES:
        if jobs_so_far <= recovery.max_restarts:
            return Next.MOVE
        return Next.END
    if faults_here <= recovery.max_restarts:
        return Next.RESTART_HERE
    return Next.END


def setbacks_since_progress(history: list[Attempt]) -> int:
    count = 0
    for attempt in reversed(history):
        if _is_setback(attempt):
            count += 1
        if attempt.progressed:
            break
    return count


def _is_setback(attempt: Attempt) -> bool:
    """A fault, or a time limit that came before any save. Being preempted is never held against a run."""
    if attempt.diagnosis is None:
        return True
    if attempt.diagnosis.cause == "time_limit":
        return not attempt.progressed
    return attempt.diagnosis.cause not in (*_NOT_OUR_FAULT, *_OUT_OF_MEMORY)


def given_up(diagnosis: Diagnosis, setbacks: int) -> Diagnosis:
    if setbacks == 1:
        return diagnosis
    summary = f"{diagnosis.summary} (gave up after {counted(setbacks - 1, 'restart')} without progress)"
    return dataclasses.replace(diagnosis, summary=summary)


def eviction(row: QueueRow | None, restart: int, logged_causes: set[str], nodes_down: list[str]) -> Diagnosis | None:
    """Why SLURM ended this allocation, given the causes that it wrote to the log. None means scancel."""
    if row is None:
        return diagnose("unknown", "SLURM ended the job, and did not say why")
    if row.state == "CANCELLED":
        return None

    was_requeued = row.restarts > restart
    if "node_failure" in logged_causes or row.state == "NODE_FAIL":
        return node_failure(nodes_down)
    if nodes_down and (was_requeued or not row.requeueable):
        return node_failure(nodes_down)

    was_preempted = row.preempted or "preempted" in logged_causes
    if was_requeued and was_preempted:
        return diagnose("preempted")
    if was_requeued:
        return diagnose("preempted", "SLURM requeued the job")
    if row.reason == "TimeLimit" or row.state == "TIMEOUT":
        return diagnose("time_limit")
    # After a grace time, scancel looks the same. The job that follows learns which it was, and exits if need be.
    if was_preempted or row.state == "PREEMPTED":
        return diagnose("preempted")
    return None


def node_failure(nodes: list[str]) -> Diagnosis:
    if not nodes:
        return diagnose("node_failure")
    return diagnose("node_failure", f"{', '.join(nodes)} went down", node=nodes[0])
