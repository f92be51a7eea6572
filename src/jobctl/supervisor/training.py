"""A training job: attempt after attempt, for as long as this allocation is of use."""

import contextlib
import os
import signal
import time

from jobctl.diagnosis.causes import CAUSES, diagnose
from jobctl.errors import SchedulerError
from jobctl.runs import attempts, checkpoints, requests
from jobctl.runs.attempts import Attempt, Diagnosis, Outcome
from jobctl.scheduler import control
from jobctl.scheduler.queries import QueueRow
from jobctl.supervisor import crew as crews
from jobctl.supervisor import decision, fault, lead_time, succession
from jobctl.supervisor.decision import Decision, Ending, Next
from jobctl.supervisor.post import Post
from jobctl.supervisor.watch import TrainingWatch
from jobctl.units import counted

_WORTH_A_START_S = 3 * lead_time.LAST_CALL_S


def supervise(post: Post) -> Decision:
    """What should happen next. If that is the end, the outcome is recorded already."""
    row = post.look()
    verdict = _before_first_attempt(post)
    if verdict is None:
        succession.prepare(post, row)
    while verdict is None or verdict.next is Next.RESTART_HERE:
        if verdict := _allocation_is_ending(post, row):
            break
        verdict, row = _run_attempt(post, row)
    if verdict.next is Next.END:
        _conclude(post, verdict)
    elif verdict.diagnosis:
        post.stay.interrupted_by = verdict.diagnosis.cause
    return verdict


def _before_first_attempt(post: Post) -> Decision | None:
    """Any start of a run that is over must exit at once."""
    run = post.run
    if outcome := attempts.read_outcome(run, post.launch):
        return Decision(Next.END, outcome.state, outcome.diagnosis)
    if post.cancel_requested or succession.predecessor_was_cancelled(post):
        return Decision(Next.END, "cancelled")
    if requests.stop(post.launch) in requests.pending(run):
        return Decision(Next.END, "stopped")
    if missing := post.spec.missing_secrets():
        summary, advice = f"{', '.join(missing)} did not reach the job", "export it, then `jobctl resume`"
        return Decision(Next.END, "failed", diagnose("config_mismatch", summary, advice=advice))
    history = _history(post)
    if history and history[-1].ended_at is None:
        _close_orphan(post, history[-1])
    if _last_checkpoint(post):
        return Decision(Next.END, "completed")
    setbacks = decision.setbacks_since_progress(history)
    if setbacks > post.spec.recovery.max_restarts:
        return Decision(Next.END, "failed", decision.given_up(history[-1].diagnosis or diagnose("unknown"), setbacks))
    return None


def _close_orphan(post: Post, attempt: Attempt) -> None:
    """Its supervisor died with it, so the first node is the likely culprit."""
    down = _nodes_down(post, attempt.nodes)
    succession.avoid(post, down, "node_failure")
    attempt.state, attempt.progressed = "interrupted", _progressed(post, attempt)
    attempt.reports_progress |= attempts.read_progress(post.run, attempt.number) is not None
    attempt.diagnosis = diagnose("unknown", "the job ended without warning")
    if down:
        attempt.diagnosis = diagnose("node_failure", f"{', '.join(down)} went down", node=down[0])
    attempts.write(post.run, attempt)


def _allocation_is_ending(post: Post, row: QueueRow | None) -> Decision | None:
    """Between two steps, preemption signals nobody."""
    if row is None:
        return None
    onward = Next.LEAVE if post.is_guest else Next.MOVE
    if row.preempted:
        return Decision(onward, "interrupted", diagnose("preempted"))
    restarting = post.log_dir is not None
    if restarting and (row.allocation.ended_at or float("inf")) - time.time() < _WORTH_A_START_S:
        return Decision(onward, "interrupted", diagnose("time_limit"))
    return None


def _run_attempt(post: Post, row: QueueRow | None) -> tuple[Decision, QueueRow | None]:
    run = post.run
    attempt, variables = _begin(post)
    log_dir = run.attempt_dir(attempt.number)
    with crews.started(post, log_dir, variables) as crew:
        origin = f"from step {attempt.resumed_from_step}" if attempt.resumed_from_step else "from the beginning"
        post.say(
            f"attempt {attempt.number}: {counted(post.shape.ranks, 'rank')} on {', '.join(attempt.nodes)}, {origin}"
        )

        def record_ranks() -> None:
            attempt.ranks = [{"rank": rank.number, "node": rank.node, "gpu": rank.gpu} for rank in crew.ranks]
            with contextlib.suppress(OSError):
                attempts.write(run, attempt)

        watch = TrainingWatch(post, crew, log_dir, attempt.number, row)
        watch.until_end(record_ranks)
    attempt.ended_at = time.time()
    ending, row = _ending(post, watch, attempt)
    checkpoints.sweep_leftovers(run)  # first, since the disk may be full of them
    attempt.progressed = _progressed(post, attempt)
    attempt.reports_progress |= any(rank.beat and rank.beat.can_save for rank in crew.ranks)
    attempt.silent_s = watch.watchdog.silent_s if watch.hang else 0.0
    history = [*_history(post)[:-1], attempt]
    verdict = decision.decide(ending, history, post.spec.recovery, can_move=bool(post.here) and not post.is_guest)
    attempt.state, attempt.diagnosis = verdict.state, verdict.diagnosis
    _announce(post, attempt, verdict)
    with contextlib.suppress(OSError):
        attempts.write(run, attempt)
        requests.remove(run, requests.make_way(attempt.number))
    return verdict, row


def _begin(post: Post) -> tuple[Attempt, dict[str, str]]:
    run = post.run
    checkpoints.sweep_leftovers(run)
    run.checkpoints_dir.mkdir(parents=True, exist_ok=True)
    checkpoint = checkpoints.latest_resumable(run)
    for newer in checkpoints.read_all(run):
        if newer.resumable and newer.step > (checkpoint.step if checkpoint else 0):
            flaw = checkpoints.damage(checkpoints.path(run, newer.step), newer)
            post.say(f"warning: passing over the checkpoint of step {newer.step}: {flaw}")
    attempt = Attempt(
        number=attempts.next_number(run),
        launch=post.launch,
        job_key=post.submission.key,
        restart=post.stay.restart,
        job_id=post.stay.job_id,
        nodes=post.stay.nodes,
        gpus=post.shape.gpus,
        started_at=time.time(),
        resumed_from_step=checkpoint.step if checkpoint else None,
        reports_progress=post.spec.program is None,
    )
    attempts.write(run, attempt)
    variables = {"JOBCTL_ATTEMPT": str(attempt.number)}
    if checkpoint:
        variables["JOBCTL_RESUME_FROM"] = str(checkpoints.path(run, checkpoint.step))
        variables["JOBCTL_RESUME_STEP"] = str(checkpoint.step)
    elif post.spec.start_from:
        variables["JOBCTL_RESUME_FROM"] = post.spec.start_from
    return attempt, variables


def _ending(post: Post, watch: TrainingWatch, attempt: Attempt) -> tuple[Ending, QueueRow | None]:
    if _finished(post, watch.crew):
        return Ending(finished=True), None
    row = post.look()
    if watch.cancelled or post.cancel_requested:
        return Ending(cancelled=True), row
    if watch.user_stops or requests.stop(post.launch) in requests.pending(post.run):
        return Ending(stopped_by_user=True), row
    if post.here is None and post.terminated_by:
        return Ending(cancelled=True), row
    if post.here and (post.terminated_by or (row and row.state != "RUNNING")):
        return _eviction(post, row, attempt), row
    diagnosis = watch.hang or (diagnose("preempted") if row and row.preempted else watch.interruption)
    if diagnosis is None or (watch.crew.failures and not watch.crew.signalled):
        found = fault.explain(watch.crew, post.run.attempt_dir(attempt.number), attempt.nodes, post.run.storage)
        if diagnosis is None or not CAUSES[found.cause].transient:
            diagnosis = found
    if diagnosis.cause in ("hang", "network", "nccl_timeout", "unknown") and (down := _nodes_down(post, attempt.nodes)):
        diagnosis = diagnose("node_failure", f"{', '.join(down)} stopped answering", node=down[0])
    if post.here and diagnosis.cause in ("node_failure", "gpu_hardware") and diagnosis.node:
        succession.avoid(post, [diagnosis.node], diagnosis.cause)
    return Ending(diagnosis=diagnosis), row


def _eviction(post: Post, row: QueueRow | None, attempt: Attempt) -> Ending:
    assert post.here is not None
    if post.terminated_by in (signal.SIGINT, signal.SIGHUP):
        return Ending(cancelled=True)
    down = _nodes_down(post, attempt.nodes)
    diagnosis = decision.eviction(row, post.here.restart, down)
    if diagnosis is None:
        return Ending(cancelled=True)
    if diagnosis.cause == "node_failure":
        succession.avoid(post, down, diagnosis.cause)
    return Ending(evicted=True, diagnosis=diagnosis)


def _finished(post: Post, crew: crews.Crew) -> bool:
    if post.spec.program is None:
        return _last_checkpoint(post) is not None
    if any(rank.code != 0 for rank in crew.ranks):
        return False
    # A script that has joined ignores TERM, so for it only its own word counts.
    told = crew.signalled or crew.ordered_to_end
    return not any(rank.beat.stopping if rank.beat else told for rank in crew.ranks)


def _last_checkpoint(post: Post) -> checkpoints.Checkpoint | None:
    return next((each for each in checkpoints.read_all(post.run) if each.last and each.launch == post.launch), None)


def _progressed(post: Post, attempt: Attempt) -> bool:
    if checkpoint := checkpoints.latest_resumable(post.run):
        return checkpoint.step > (attempt.resumed_from_step or 0)
    if post.spec.program is None:
        return False
    # A script that keeps its own checkpoints, in the folder that it is given.
    for folder, _, names in os.walk(post.run.checkpoints_dir):
        with contextlib.suppress(OSError):
            if any(os.path.getmtime(os.path.join(folder, name)) >= attempt.started_at for name in names):
                return True
    return False


def _nodes_down(post: Post, nodes: list[str]) -> list[str]:
    try:
        return control.nodes_down(nodes) if post.here else []
    except SchedulerError:
        return []


def _history(post: Post) -> list[Attempt]:
    return [attempt for attempt in attempts.read_all(post.run) if attempt.launch == post.launch]


def _announce(post: Post, attempt: Attempt, verdict: Decision) -> None:
    why: Diagnosis | None = verdict.diagnosis
    if why is None:
        post.say(f"attempt {attempt.number} {verdict.state}")
    elif verdict.state == "interrupted":
        post.say(f"attempt {attempt.number} interrupted: {why.summary}")
    else:
        place = "" if why.rank is None or why.cause == "hang" else f"rank {why.rank} on {why.node}: "
        post.say(f"error [{why.cause}]: {place}{why.summary}")
    if verdict.next is Next.RESTART_HERE:
        post.say("restarting in the same allocation")


def _conclude(post: Post, verdict: Decision) -> None:
    if attempts.read_outcome(post.run, post.launch):
        return
    if verdict.state == "completed" and (last := _last_checkpoint(post)):
        checkpoints.export_model(post.run, last.step)
    attempts.write_outcome(post.run, post.launch, Outcome(verdict.state, time.time(), verdict.diagnosis))
