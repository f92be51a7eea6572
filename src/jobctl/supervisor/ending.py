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
from jobctl.supervisor import decision, own_checkpoints, succession
from jobctl.supervisor.crew import Crew
from jobctl.supervisor.decision import Ending
from jobctl.supervisor.post import GLANCE_S, Post
from jobctl.supervisor.watch import TrainingWatch

if TYPE_CHECKING:
    from jobctl.core.diagnosis.scan import Clue

_LOOK_LIKE_A_DEAD_NODE = ("hang", "network", "nccl_timeout", "unknown")


def of(post: Post, watch: TrainingWatch, attempt: Attempt) -> tuple[Ending, QueueRow | None]:
    """Also gives SLURM's latest word on the job, and records the nodes that are to blame."""
    if _finished(post, watch.crew):
        return Ending(finished=True), None
    row = post.look(GLANCE_S) if watch.interruption else post.look()
    if imposed := from_outside(post, row, attempt):
        return imposed, row
    diagnosis = watch.hang or (diagnose("preempted") if row and row.preempted else watch.interruption)
    if not diagnosis and (lost := watch.lost_service):
        diagnosis = lost
    elif diagnosis is None or (watch.crew.failures and not watch.crew.signalled):
        from jobctl.supervisor import fault

        found = fault.explain(watch.crew, watch.log_dir, attempt.nodes, post.run.storage)
        if diagnosis is None or not CAUSES[found.cause].transient:
            diagnosis = found
    if diagnosis.cause in _LOOK_LIKE_A_DEAD_NODE and (down := _nodes_down(post, attempt)):
        diagnosis = decision.node_failure(down)
    if post.here and diagnosis.cause in ("node_failure", "gpu_hardware") and diagnosis.node:
        succession.avoid(post, [diagnosis.node], diagnosis.cause)
    return Ending(diagnosis=diagnosis), row


def from_outside(post: Post, row: QueueRow | None, attempt: Attempt) -> Ending | None:
    """If the user or SLURM has ended it."""
    by_hand = post.terminated_by in (signal.SIGINT, signal.SIGHUP) or (post.here is None and post.terminated_by)
    if post.cancel_requested or by_hand:
        return Ending(cancelled=True)
    if requests.is_stopping(post.launch, requests.pending(post.run)):
        return Ending(stopped_by_user=True)
    if post.terminated_by or (row and row.state != "RUNNING"):
        return _eviction(post, row, attempt)
    return None


def close_orphan(post: Post, attempt: Attempt) -> None:
    """For an earlier attempt whose supervisor died with it."""
    down = _nodes_down(post, attempt)
    succession.avoid(post, down, "node_failure")
    attempt.state, attempt.progressed = "interrupted", progressed(post, attempt)
    attempt.reports_progress |= attempts.read_progress(post.run, attempt.number) is not None
    attempt.diagnosis = decision.node_failure(down) if down else diagnose("unknown", "the job ended without warning")
    if (attempt.job_key, attempt.restart) == (post.submission.key, post.stay.restart):
        attempt.ended_at, attempt.diagnosis = time.time(), diagnose("unknown", "its supervisor was killed")
    attempts.write(post.run, attempt)


def has_reached_its_end(post: Post) -> bool:
    """By a built-in task's own marker."""
    if post.spec.generating or post.spec.merged_step:
        return attempts.is_done(post.run, post.launch)
    if checkpoints.step_awaiting_merge(post.run, post.launch, post.spec.model):
        return False
    return any(each.last and each.launch == post.launch for each in checkpoints.read_all(post.run))


def progressed(post: Post, attempt: Attempt) -> bool:
    if post.spec.generating:
        return len(generations.rows_done(post.run)) > (attempt.resumed_from_step or 0)
    if checkpoint := checkpoints.latest_resumable(post.run):
        return checkpoint.step > (attempt.resumed_from_step or 0)
    if post.spec.program is None:
        return False
    dates_ns = (date_ns for _, date_ns in own_checkpoints.stamps_in(post.run.checkpoints_dir).values())
    return any(date_ns / 1e9 >= attempt.started_at for date_ns in dates_ns)


def started_over(post: Post, attempt: Attempt, watch: TrainingWatch) -> bool:
    """Whether a script did its earlier steps again, though it had a checkpoint."""
    if post.spec.program is None:
        return False
    if attempt.resumed_from_step:
        progress = attempts.read_progress(post.run, attempt.number)
        return (
            progress is not None
            and progress.first_step is not None
            and 2 * progress.first_step < attempt.resumed_from_step
        )
    found = watch.own_checkpoints
    return found is not None and not watch.crew.has_read_checkpoints and found.shows_new_start()


def _finished(post: Post, crew: Crew) -> bool:
    if post.spec.program is None:
        return has_reached_its_end(post)
    if any(rank.code != 0 for rank in crew.ranks):
        return False
    # A script that has joined ignores TERM, so for it only its own word counts.
    told = crew.signalled or crew.ordered_to_end
    return not any(rank.beat.stopping if rank.beat else told for rank in crew.ranks)


def _eviction(post: Post, row: QueueRow | None, attempt: Attempt) -> Ending:
    assert post.here is not None
    down = _nodes_down(post, attempt)
    noticed = {clue.cause for clue in _notices(post, attempt)}
    diagnosis = decision.eviction(row, post.here.restart, noticed, down)
    if diagnosis is None:
        return Ending(cancelled=True)
    if diagnosis.cause == "node_failure":
        succession.avoid(post, down, diagnosis.cause)
    return Ending(evicted=True, diagnosis=diagnosis)


def _notices(post: Post, attempt: Attempt) -> "list[Clue]":
    from jobctl.core.diagnosis import first_cause

    return first_cause.slurms_notices(post.run.attempt_dir(attempt.number) / attempts.SUPERVISOR_LOG)


def _nodes_down(post: Post, attempt: Attempt) -> list[str]:
    if post.here is None:
        return []
    failures = [clue for clue in _notices(post, attempt) if clue.cause == "node_failure"]
    down = set(attempt.nodes) if failures and len(attempt.nodes) == 1 else set()
    with passing_over(SchedulerError):
        down.update(node for clue in failures if clue.node for node in control.host_names(clue.node))
        down.update(control.nodes_down(attempt.nodes))
    return sorted(down.intersection(attempt.nodes))
