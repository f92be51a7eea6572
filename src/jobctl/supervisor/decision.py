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
_NOT_OUR_FAULT = ("preempted",)


class Next(Enum):
    END = "the run has an outcome"
    RESTART_HERE = "a new attempt in this allocation"
    MOVE = "we arrange another allocation"
    LEAVE = "SLURM is ending the job, and what follows is up to it"


@dataclass(frozen=True)
class Ending:
    """What is known once the ranks are gone."""

    finished: bool = False
    cancelled: bool = False
    stopped_by_user: bool = False
    evicted: bool = False  # SLURM has already ended this allocation
    diagnosis: Diagnosis | None = None


@dataclass(frozen=True)
class Decision:
    next: Next
    state: str  # of the attempt, and of the run if it ends
    diagnosis: Diagnosis | None = None


def decide(ending: Ending, history: list[Attempt], recovery: Recovery, *, can_move: bool) -> Decision:
    """`history` has this launch's attempts, ending with the one just over."""
    if ending.finished:
        return Decision(Next.END, "completed")
    if ending.cancelled:
        return Decision(Next.END, "cancelled")
    if ending.stopped_by_user:
        return Decision(Next.END, "stopped")
    diagnosis = ending.diagnosis or diagnose("unknown")
    cause = diagnosis.cause
    if not CAUSES[cause].transient or (cause == "gpu_hardware" and not can_move):
        return Decision(Next.END, "failed", diagnosis)
    last = history[-1]
    if cause == "time_limit" and last.started_over and not recovery.restart_unjoined:
        summary = "the script started again from the beginning, so no number of jobs would finish it"
        advice = "make it load its newest checkpoint at the start, or raise resources.time; then `jobctl resume`"
        return Decision(Next.END, "failed", dataclasses.replace(diagnosis, summary=summary, advice=advice))
    if cause == "time_limit" and not (last.progressed or last.reports_progress or recovery.restart_unjoined):
        summary = "the script reached the time limit with nothing saved to go on from"
        return Decision(Next.END, "failed", dataclasses.replace(diagnosis, summary=summary))
    setbacks = setbacks_since_progress([*history[:-1], dataclasses.replace(last, diagnosis=diagnosis)])
    if setbacks > recovery.max_restarts:
        return Decision(Next.END, "failed", given_up(diagnosis, setbacks))
    state = "interrupted" if cause in ("time_limit", "preempted") or ending.evicted else "failed"
    if ending.evicted and cause != "time_limit":
        return Decision(Next.LEAVE, state, diagnosis)
    if cause in ("time_limit", "preempted", *_NEED_OTHER_NODES):
        return Decision(Next.MOVE if can_move else Next.LEAVE, state, diagnosis)
    return Decision(Next.RESTART_HERE, state, diagnosis)


def pause_s(why: Diagnosis | None, setbacks: int) -> float:
    """Before a restart in the same allocation. At once, it would meet the same fault."""
    return min(5 * 3 ** (setbacks - 1), 120) if why and why.cause in _NEED_TIME else 0


def after_evaluation(why: Diagnosis, faults_here: int, jobs_so_far: int, recovery: Recovery) -> Next:
    """What follows an evaluation that gave no result. It saves nothing, so a time limit would come again."""
    if why.cause in _NOT_OUR_FAULT:
        return Next.MOVE
    if why.cause == "time_limit" or not CAUSES[why.cause].transient:
        return Next.END
    if why.cause in _NEED_OTHER_NODES:
        return Next.MOVE if jobs_so_far <= recovery.max_restarts else Next.END
    return Next.RESTART_HERE if faults_here <= recovery.max_restarts else Next.END


def setbacks_since_progress(history: list[Attempt]) -> int:
    """Faults, and time limits that came before any save. Being preempted is never held against a run."""
    count = 0
    for attempt in reversed(history):
        cause = attempt.diagnosis.cause if attempt.diagnosis else None
        count += cause not in _NOT_OUR_FAULT and not (cause == "time_limit" and attempt.progressed)
        if attempt.progressed:
            break
    return count


def given_up(diagnosis: Diagnosis, setbacks: int) -> Diagnosis:
    if setbacks == 1:
        return diagnosis
    summary = f"{diagnosis.summary} (gave up after {counted(setbacks - 1, 'restart')} without progress)"
    return dataclasses.replace(diagnosis, summary=summary)


def eviction(row: QueueRow | None, restart: int, noticed: set[str], nodes_down: list[str]) -> Diagnosis | None:
    """Why SLURM ended this allocation, given the causes that it wrote to the log. None means scancel."""
    if row is None:
        return diagnose("unknown", "SLURM ended the job, and did not say why")
    requeued = row.restarts > restart
    if row.state == "CANCELLED":
        return None
    if "node_failure" in noticed or row.state == "NODE_FAIL" or (nodes_down and (requeued or not row.requeueable)):
        return node_failure(nodes_down)
    if requeued:
        return diagnose("preempted", None if row.preempted or "preempted" in noticed else "SLURM requeued the job")
    if row.reason == "TimeLimit" or row.state == "TIMEOUT":
        return diagnose("time_limit")
    # After a grace time, scancel looks the same. The job that follows learns which it was, and exits if need be.
    was_preempted = row.state == "PREEMPTED" or row.preempted or "preempted" in noticed
    return diagnose("preempted") if was_preempted else None


def node_failure(nodes: list[str]) -> Diagnosis:
    return diagnose("node_failure", f"{', '.join(nodes)} went down" if nodes else None, node=next(iter(nodes), None))
