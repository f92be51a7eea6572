"""Finding out how an attempt ended, once its ranks are gone."""

import signal
import time
from typing import TYPE_CHECKING

from jobctl.core.backends import control
from jobctl.core.backends.queries import QueueRow
from jobctl.core.debug_log import passing_over
from jobctl.core.diagnosis.causes import CAUSES, diagnose
from jobctl.core.errors import SchedulerError
from jobctl.core.store import attempts, checkpoints, generations, requests
from jobctl.core.store.attempts import Attempt
from jobctl.supervisor import decision, requeueing, script_checkpoints
from jobctl.supervisor.context import QUICK_ANSWER_S, JobContext
from jobctl.supervisor.decision import Ending
from jobctl.supervisor.rank_reports import RankReports
from jobctl.supervisor.watch import TrainingWatch

if TYPE_CHECKING:
    from jobctl.core.diagnosis.scan import Clue

_LOOK_LIKE_A_DEAD_NODE = ("hang", "network", "nccl_timeout", "unknown")


def find_ending(context: JobContext, watch: TrainingWatch, attempt: Attempt) -> tuple[Ending, QueueRow | None]:
    """Also gives SLURM's latest word on the job, and records the nodes that are to blame."""
    if _finished(context, watch.reports):
        return Ending(finished=True), None
    row = context.ask_queue(QUICK_ANSWER_S) if watch.interruption else context.ask_queue()
    if imposed := from_outside(context, row, attempt):
        return imposed, row
    diagnosis = watch.hang or (diagnose("preempted") if row and row.preempted else watch.interruption)
    if not diagnosis and (lost := watch.lost_service):
        diagnosis = lost
    elif diagnosis is None or (watch.reports.failures and not watch.reports.signalled):
        from jobctl.supervisor import fault

        found = fault.explain(watch.reports, watch.log_dir, attempt.nodes, context.run.storage)
        if diagnosis is None or not CAUSES[found.cause].transient:
            diagnosis = found
    if diagnosis.cause in _LOOK_LIKE_A_DEAD_NODE and (down := _nodes_down(context, attempt)):
        diagnosis = decision.node_failure(down)
    if context.here and diagnosis.cause in ("node_failure", "gpu_hardware") and diagnosis.node:
        requeueing.record_bad_nodes(context, [diagnosis.node], diagnosis.cause)
    return Ending(diagnosis=diagnosis), row


def from_outside(context: JobContext, row: QueueRow | None, attempt: Attempt) -> Ending | None:
    """If the user or SLURM has ended it."""
    by_hand = context.terminated_by in (signal.SIGINT, signal.SIGHUP) or (
        context.here is None and context.terminated_by
    )
    if context.cancel_requested or by_hand:
        return Ending(cancelled=True)
    if requests.is_stopping(context.launch, requests.pending(context.run)):
        return Ending(stopped_by_user=True)
    if context.terminated_by or (row and row.state != "RUNNING"):
        return _eviction(context, row, attempt)
    return None


def close_orphan(context: JobContext, attempt: Attempt) -> None:
    """For an earlier attempt whose supervisor died with it."""
    down = _nodes_down(context, attempt)
    requeueing.record_bad_nodes(context, down, "node_failure")
    attempt.state, attempt.progressed = "interrupted", progressed(context, attempt)
    attempt.reports_progress |= attempts.read_progress(context.run, attempt.number) is not None
    attempt.diagnosis = decision.node_failure(down) if down else diagnose("unknown", "the job ended without warning")
    if (attempt.job_key, attempt.restart) == (context.submission.key, context.stay.restart):
        attempt.ended_at, attempt.diagnosis = time.time(), diagnose("unknown", "its supervisor was killed")
    attempts.write(context.run, attempt)


def has_reached_its_end(context: JobContext) -> bool:
    """By a built-in task's own marker."""
    if context.spec.generating or context.spec.merged_step:
        return attempts.is_done(context.run, context.launch)
    if checkpoints.step_awaiting_merge(context.run, context.launch, context.spec.model):
        return False
    return any(each.last and each.launch == context.launch for each in checkpoints.read_all(context.run))


def progressed(context: JobContext, attempt: Attempt) -> bool:
    if context.spec.generating:
        return len(generations.rows_done(context.run)) > (attempt.resumed_from_step or 0)
    if checkpoint := checkpoints.latest_resumable(context.run):
        return checkpoint.step > (attempt.resumed_from_step or 0)
    if context.spec.program is None:
        return False
    dates_ns = (date_ns for _, date_ns in script_checkpoints.stamps_in(context.run.checkpoints_dir).values())
    return any(date_ns / 1e9 >= attempt.started_at for date_ns in dates_ns)


def started_over(context: JobContext, attempt: Attempt, watch: TrainingWatch) -> bool:
    """Whether a script did its earlier steps again, though it had a checkpoint."""
    if context.spec.program is None:
        return False
    if attempt.resumed_from_step:
        progress = attempts.read_progress(context.run, attempt.number)
        return (
            progress is not None
            and progress.first_step is not None
            and 2 * progress.first_step < attempt.resumed_from_step
        )
    found = watch.script_checkpoints
    return found is not None and not watch.reports.has_read_checkpoints and found.shows_new_start()


def _finished(context: JobContext, reports: RankReports) -> bool:
    if context.spec.program is None:
        return has_reached_its_end(context)
    if any(rank.code != 0 for rank in reports.ranks):
        return False
    # A script that has joined ignores TERM, so for it only its own word counts.
    told = reports.signalled or reports.ordered_to_end
    return not any(rank.beat.stopping if rank.beat else told for rank in reports.ranks)


def _eviction(context: JobContext, row: QueueRow | None, attempt: Attempt) -> Ending:
    assert context.here is not None
    down = _nodes_down(context, attempt)
    noticed = {clue.cause for clue in _notices(context, attempt)}
    diagnosis = decision.eviction(row, context.here.restart, noticed, down)
    if diagnosis is None:
        return Ending(cancelled=True)
    if diagnosis.cause == "node_failure":
        requeueing.record_bad_nodes(context, down, diagnosis.cause)
    return Ending(evicted=True, diagnosis=diagnosis)


def _notices(context: JobContext, attempt: Attempt) -> "list[Clue]":
    from jobctl.core.diagnosis import first_cause

    return first_cause.slurms_notices(context.run.attempt_dir(attempt.number) / attempts.SUPERVISOR_LOG)


def _nodes_down(context: JobContext, attempt: Attempt) -> list[str]:
    if context.here is None:
        return []
    failures = [clue for clue in _notices(context, attempt) if clue.cause == "node_failure"]
    down = set(attempt.nodes) if failures and len(attempt.nodes) == 1 else set()
    with passing_over(SchedulerError):
        down.update(node for clue in failures if clue.node for node in control.host_names(clue.node))
        down.update(control.nodes_down(attempt.nodes))
    return sorted(down.intersection(attempt.nodes))
