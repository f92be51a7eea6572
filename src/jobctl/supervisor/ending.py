"""Finding out how an attempt ended, once its ranks are gone."""

import signal
import time
from typing import TYPE_CHECKING

from jobctl.core.backends import control
from jobctl.core.backends.queries import QueueRow
from jobctl.core.debug_log import passing_over
from jobctl.core.diagnosis.causes import CAUSES, diagnose
from jobctl.core.errors import SchedulerError
from jobctl.core.store import attempts, checkpoints, generations, requests, train_calls
from jobctl.core.store.attempts import Attempt, Diagnosis
from jobctl.supervisor import batch_steps, decision, requeueing, script_checkpoints
from jobctl.supervisor.context import QUICK_ANSWER_S, JobContext
from jobctl.supervisor.decision import Ending
from jobctl.supervisor.rank_reports import RankReports
from jobctl.supervisor.watch import TrainingWatch

if TYPE_CHECKING:
    from jobctl.core.diagnosis.clues import Clue

_LOOK_LIKE_A_DEAD_NODE = ("hang", "network", "nccl_timeout", "unknown")


def find_ending(context: JobContext, watch: TrainingWatch, attempt: Attempt) -> tuple[Ending, QueueRow | None]:
    """How the attempt ended, and SLURM's latest word on the job. It also records the nodes that are to blame."""
    hidden_failure = None
    if _has_finished(context, watch.reports):
        hidden_failure = _hidden_failure(context, attempt)
        if hidden_failure is None:
            return Ending(finished=True), None
        context.say(f"the program exited with 0, but {hidden_failure}")
    if watch.interruption:
        row = context.ask_queue(QUICK_ANSWER_S)
    else:
        row = context.ask_queue()
    imposed = from_outside(context, row, attempt)
    if imposed:
        return imposed, row

    if hidden_failure:
        diagnosis = _explain_hidden_failure(hidden_failure, watch)
    else:
        diagnosis = _diagnosis(context, watch, attempt, row)
    if diagnosis.cause in _LOOK_LIKE_A_DEAD_NODE:
        down = _nodes_down(context, attempt)
        if down:
            diagnosis = decision.node_failure(down)
    if context.allocation and diagnosis.cause in ("node_failure", "gpu_hardware") and diagnosis.node:
        requeueing.record_bad_nodes(context, [diagnosis.node], diagnosis.cause)
    if context.spec.program:
        from jobctl.core.diagnosis import own_programs  # slow to import

        diagnosis = own_programs.reworded(diagnosis, is_batch_script=context.runs_batch_script)
    return Ending(diagnosis=diagnosis), row


def _hidden_failure(context: JobContext, attempt: Attempt) -> str | None:
    if context.runs_batch_script:
        failure = batch_steps.hidden_failure(context, attempt)
        if failure:
            return failure
    if train_calls.has_broken_off(context.run, attempt.number):
        return "its trainer did not reach the end of training"
    return None


def _explain_hidden_failure(failure: str, watch: TrainingWatch) -> Diagnosis:
    from jobctl.core.diagnosis import first_cause  # slow to import

    log = attempts.rank_log(watch.log_dir, 0)
    clue = first_cause.in_tail(log)
    if clue:
        return first_cause.as_diagnosis(clue)
    return diagnose("user_code", failure, evidence=first_cause.last_lines(log))


def _diagnosis(context: JobContext, watch: TrainingWatch, attempt: Attempt, row: QueueRow | None) -> Diagnosis:
    """The cause that the supervisor saw for itself, or else the cause in the ranks' logs."""
    seen = _seen_cause(watch, row)
    if seen is None and watch.lost_service:
        return watch.lost_service
    ranks_failed_by_themselves = watch.reports.failures and not watch.reports.signalled
    if seen and not ranks_failed_by_themselves:
        return seen

    from jobctl.supervisor import fault  # slow to import

    logged = fault.explain(context, watch.reports, watch.log_dir, attempt.nodes, context.run.storage)
    if seen and CAUSES[logged.cause].transient:
        return seen
    return logged


def _seen_cause(watch: TrainingWatch, row: QueueRow | None) -> Diagnosis | None:
    if watch.hang:
        return watch.hang
    if row and row.preempted:
        return diagnose("preempted")
    return watch.interruption


def from_outside(context: JobContext, row: QueueRow | None, attempt: Attempt) -> Ending | None:
    """The ending, if the user or SLURM has ended the attempt."""
    if _was_signalled_by_user(context) or context.cancel_requested:
        return Ending(cancelled=True)
    if requests.is_stopping(context.launch, requests.pending(context.run)):
        return Ending(stopped_by_user=True)
    if context.terminated_by or (row and row.state != "RUNNING"):
        return _eviction(context, row, attempt)
    return None


def _was_signalled_by_user(context: JobContext) -> bool:
    if context.allocation is None:  # without SLURM, nobody else would
        return context.terminated_by is not None
    return context.terminated_by in (signal.SIGINT, signal.SIGHUP)


def close_orphan(context: JobContext, attempt: Attempt) -> None:
    """Records the end of an earlier attempt whose supervisor died with it."""
    down = _nodes_down(context, attempt)
    requeueing.record_bad_nodes(context, down, "node_failure")
    attempt.state = "interrupted"
    attempt.progressed = progressed(context, attempt)
    if attempts.read_progress(context.run, attempt.number) is not None:
        attempt.reports_progress = True

    was_in_this_allocation = attempt.job_key == context.submission.key and attempt.restart == context.clock.restart
    if was_in_this_allocation:
        attempt.ended_at = time.time()
        attempt.diagnosis = diagnose("unknown", "its supervisor was killed")
    elif down:
        attempt.diagnosis = decision.node_failure(down)
    else:
        attempt.diagnosis = diagnose("unknown", "the job ended without warning")
    attempts.write(context.run, attempt)


def has_reached_its_end(context: JobContext) -> bool:
    """Whether a built-in task has left the marker of its end."""
    if context.spec.generating or context.spec.merged_step:
        return attempts.is_done(context.run, context.launch)
    if checkpoints.step_awaiting_merge(context.run, context.launch, context.spec.model):
        return False
    return any(saved.last and saved.launch == context.launch for saved in checkpoints.read_all(context.run))


def progressed(context: JobContext, attempt: Attempt) -> bool:
    """Whether the attempt has saved something that the next can go on from."""
    first_step = attempt.resumed_from_step or 0
    if context.spec.generating:
        return len(generations.rows_done(context.run)) > first_step
    checkpoint = checkpoints.latest_resumable(context.run)
    if checkpoint:
        return checkpoint.step > first_step
    if context.spec.program is None:
        return False
    stamps = script_checkpoints.stamps_in(context.run.checkpoints_dir)
    return any(stamp.modified_ns / 1e9 >= attempt.started_at for stamp in stamps.values())


def started_over(context: JobContext, attempt: Attempt, watch: TrainingWatch) -> bool:
    """Whether a script did its earlier steps again, though it had a checkpoint."""
    if context.spec.program is None:
        return False
    if any(call.attempt == attempt.number for call in train_calls.read_all(context.run)):
        return False  # the hook has resumed it
    if attempt.resumed_from_step:
        progress = attempts.read_progress(context.run, attempt.number)
        if progress is None or progress.first_step is None:
            return False
        return 2 * progress.first_step < attempt.resumed_from_step
    if watch.script_checkpoints is None or watch.reports.has_read_checkpoints:
        return False
    return watch.script_checkpoints.shows_new_start()


def _has_finished(context: JobContext, reports: RankReports) -> bool:
    if context.spec.program is None:
        return has_reached_its_end(context)
    was_told_to_end = reports.signalled or reports.ordered_to_end
    for rank in reports.ranks:
        if rank.code != 0:
            return False
        # A script that has joined ignores TERM, so for it only its own word counts.
        if rank.beat and rank.beat.stopping:
            return False
        if rank.beat is None and was_told_to_end:
            return False
    return True


def _eviction(context: JobContext, row: QueueRow | None, attempt: Attempt) -> Ending:
    assert context.allocation is not None
    down = _nodes_down(context, attempt)
    logged_causes = {clue.cause for clue in _slurms_notices(context, attempt)}
    diagnosis = decision.eviction(row, context.allocation.restart, logged_causes, down)
    if diagnosis is None:
        return Ending(cancelled=True)
    if diagnosis.cause == "node_failure":
        requeueing.record_bad_nodes(context, down, diagnosis.cause)
    return Ending(evicted=True, diagnosis=diagnosis)


def _slurms_notices(context: JobContext, attempt: Attempt) -> "list[Clue]":
    from jobctl.core.diagnosis import first_cause  # slow to import

    return first_cause.slurms_notices(context.run.attempt_dir(attempt.number) / attempts.SUPERVISOR_LOG)


def _nodes_down(context: JobContext, attempt: Attempt) -> list[str]:
    if context.allocation is None:
        return []
    failures = [clue for clue in _slurms_notices(context, attempt) if clue.cause == "node_failure"]
    down: set[str] = set()
    if failures and len(attempt.nodes) == 1:
        down.update(attempt.nodes)
    with passing_over(SchedulerError):
        for clue in failures:
            if clue.node:
                down.update(control.host_names(clue.node))
        down.update(control.nodes_down(attempt.nodes))
    return sorted(down.intersection(attempt.nodes))
