"""A training job: attempt after attempt, for as long as this allocation is of use."""

import signal
import subprocess
import time

from jobctl.core.backends import terminal
from jobctl.core.backends.queries import QueueRow
from jobctl.core.debug_log import passing_over
from jobctl.core.diagnosis.causes import diagnose
from jobctl.core.errors import SchedulerError
from jobctl.core.store import attempts, checkpoints, generations, model_folder, requests, superseding
from jobctl.core.store.attempts import Attempt, Diagnosis, Outcome
from jobctl.core.units import counted
from jobctl.supervisor import (
    budgeting,
    decision,
    ending,
    inputs,
    lead_time,
    rank_reports,
    requeueing,
    services,
    staging,
)
from jobctl.supervisor.context import JobContext
from jobctl.supervisor.decision import Decision, Ending, Next
from jobctl.supervisor.script_checkpoints import ScriptCheckpoints
from jobctl.supervisor.watch import TrainingWatch

_WORTH_A_START_S = 3 * lead_time.LAST_CALL_S


def supervise(context: JobContext) -> Decision:
    """What should happen next. If that is the end, the outcome is recorded already."""
    row = context.ask_queue()
    verdict = _before_first_attempt(context)
    if verdict is None and (why := requeueing.landed_on_bad_node(context, row)):
        verdict = Decision(Next.MOVE, "interrupted", why)
    if verdict is None:
        requeueing.queue_successor_early(context, row)
    while verdict is None or verdict.next is Next.RESTART_HERE:
        if verdict and (
            pause_s := decision.pause_s(verdict.diagnosis, decision.setbacks_since_progress(_history(context)))
        ):
            context.pause(pause_s)
            row = context.ask_queue()
        if row is None:  # srun needs the controller too
            context.await_controller()
            row = context.ask_queue()
        if verdict := _allocation_is_ending(context, row):
            break
        if budgeting.halt_if_spent(context):
            verdict = Decision(Next.END, "stopped")
            break
        verdict, row = (_run_at_terminal(context), row) if context.spec.mode == "debug" else _run_attempt(context, row)
    if verdict.next is Next.END:
        _conclude(context, verdict)
    elif verdict.diagnosis:
        context.stay.interrupted_by = verdict.diagnosis.cause
    return verdict


def _before_first_attempt(context: JobContext) -> Decision | None:
    """Any start of a run that is over must exit at once."""
    run = context.run
    if outcome := attempts.read_outcome(run, context.launch):
        return Decision(Next.END, outcome.state, outcome.diagnosis)
    if context.cancel_requested or requeueing.predecessor_was_cancelled(context):
        return Decision(Next.END, "cancelled")
    if requests.is_stopping(context.launch, requests.pending(run)):
        return Decision(Next.END, "stopped")
    if run.identity.origin.get("after"):
        from jobctl.core.reconcile import pipelines

        if outcome := pipelines.take_inputs(run, context.launch):
            return Decision(Next.END, outcome.state, outcome.diagnosis)
    if missing := context.spec.missing_secrets():
        summary, advice = f"{', '.join(missing)} did not reach the job", "export it, then `jobctl resume`"
        return Decision(Next.END, "failed", diagnose("config_mismatch", summary, advice=advice))
    if context.spec.evaluating and context.spec.evaluating.only:
        from jobctl.supervisor import evaluation

        return evaluation.in_place_of_training(context)
    history = _history(context)
    if history and history[-1].ended_at is None:
        ending.close_orphan(context, history[-1])
    if ending.has_reached_its_end(context) and context.spec.program is None:  # a script has more to do after training
        return Decision(Next.END, "completed")
    setbacks = decision.setbacks_since_progress(history)
    if setbacks > context.spec.recovery.max_restarts:
        return Decision(Next.END, "failed", decision.given_up(history[-1].diagnosis or diagnose("unknown"), setbacks))
    return None


def _allocation_is_ending(context: JobContext, row: QueueRow | None) -> Decision | None:
    """Between two steps, preemption signals nobody."""
    if row is None:
        return None
    onward = Next.LEAVE if context.in_users_allocation else Next.MOVE
    if row.preempted:
        return Decision(onward, "interrupted", diagnose("preempted"))
    restarting = context.log_dir is not None
    if restarting and (row.allocation.ended_at or float("inf")) - time.time() < _WORTH_A_START_S:
        return Decision(onward, "interrupted", diagnose("time_limit"))
    return None


def _run_attempt(context: JobContext, row: QueueRow | None) -> tuple[Decision, QueueRow | None]:
    run = context.run
    if changed := inputs.why_not_to_train(context):
        context.say(f"error [{changed.cause}]: {changed.summary}")
        return Decision(Next.END, "failed", changed), row
    attempt, variables = _begin(context)
    with services.started(context, run.attempt_dir(attempt.number)) as served:
        unhealthy = served.await_health(context)
        watch = None if unhealthy else _run_ranks(context, attempt, variables | served.variables, row, served)
    attempt.ended_at = time.time()
    if watch:
        ended, row = ending.find_ending(context, watch, attempt)
        attempt.reports_progress |= any(rank.beat and rank.beat.can_save for rank in watch.reports.ranks)
        attempt.silent_s = watch.watchdog.silent_s if watch.hang else 0.0
        attempt.started_over = not ended.finished and ending.started_over(context, attempt, watch)
        attempt.warning = None
        _settle_backup(context, attempt, watch.script_checkpoints)
    else:
        row = context.ask_queue()
        why = diagnose("preempted") if row and row.preempted else unhealthy
        ended = ending.from_outside(context, row, attempt) or Ending(diagnosis=why)
    checkpoints.sweep_leftovers(run)  # first, since the disk may be full of them
    attempt.progressed = not attempt.started_over and ending.progressed(context, attempt)
    history = [*_history(context)[:-1], attempt]
    verdict = decision.decide(
        ended, history, context.spec.recovery, can_move=bool(context.here) and not context.in_users_allocation
    )
    paused = context.spec.mode == "smoke" and attempt.number == 1 and attempt.progressed and verdict.state == "failed"
    if paused and watch and all(rank.code == 0 for rank in watch.reports.ranks):
        verdict = Decision(Next.RESTART_HERE, "interrupted")
    attempt.state, attempt.diagnosis = verdict.state, verdict.diagnosis
    _announce(context, attempt, verdict)
    with passing_over(OSError):
        attempts.write(run, attempt)
        requests.remove(run, requests.make_way(attempt.number))
    return verdict, row


def _run_ranks(
    context: JobContext, attempt: Attempt, variables: dict[str, str], row: QueueRow | None, served: services.Services
) -> TrainingWatch:
    log_dir, own = context.run.attempt_dir(attempt.number), None
    if context.spec.program and attempt.resumed_from_step is None:
        own = ScriptCheckpoints(context.run, attempt.number)
        if own.were_there and not _has_resumed_before(context):
            own.back_up()
    with rank_reports.started(context, log_dir, variables) as reports:
        origin = f"from step {attempt.resumed_from_step}" if attempt.resumed_from_step else "from the beginning"
        context.say(
            f"attempt {attempt.number}: {counted(context.shape.ranks, 'rank')} on {', '.join(attempt.nodes)}, {origin}"
        )

        def record_ranks() -> None:
            attempt.ranks = [{"rank": rank.number, "node": rank.node, "gpu": rank.gpu} for rank in reports.ranks]
            with passing_over(OSError):
                attempts.write(context.run, attempt)

        watch = TrainingWatch(context, reports, attempt, row, served, own)
        watch.until_end(record_ranks)
    return watch


def _has_resumed_before(context: JobContext) -> bool:
    return sum(attempt.progressed for attempt in _history(context)) > 1


def _settle_backup(context: JobContext, attempt: Attempt, own: ScriptCheckpoints | None) -> None:
    if own and attempt.started_over and own.backup.exists():
        context.say(f"the script started over; what it had saved before is kept in {own.backup}")
    elif own:
        own.drop_backup()


def _run_at_terminal(context: JobContext) -> Decision:
    """One rank that has the user's terminal, Ctrl-C included. Nothing watches or restarts it."""
    attempt, variables = _begin(context)
    signal.signal(signal.SIGINT, lambda *_: None)
    with staging.staged(
        context, context.run.attempt_dir(attempt.number), variables | {"JOBCTL_LOCAL_RANK": "0"}
    ) as stage:
        command = [*(terminal.srun_beside() if stage.needs_srun else []), *stage.command("rank")]
        code = subprocess.call(command, env=stage.env)
    done = code == 0 and (context.spec.program or ending.has_reached_its_end(context))
    why = (
        None
        if done
        else diagnose("user_code", f"the program ended with code {code}", advice="its output went to the terminal")
    )
    attempt.ended_at, attempt.state, attempt.diagnosis = time.time(), "completed" if done else "failed", why
    attempts.write(context.run, attempt)
    return Decision(Next.END, attempt.state, why)


def _begin(context: JobContext) -> tuple[Attempt, dict[str, str]]:
    run = context.run
    checkpoints.sweep_leftovers(run)
    run.checkpoints_dir.mkdir(parents=True, exist_ok=True)
    checkpoint = checkpoints.latest_resumable(run)
    for newer in checkpoints.read_all(run):
        if newer.resumable and newer.step > (checkpoint.step if checkpoint else 0):
            flaw = checkpoints.damage(checkpoints.path(run, newer.step), newer)
            context.say(f"warning: passing over the checkpoint of step {newer.step}: {flaw}")
    number = attempts.next_number(run)
    resumed_step = checkpoint.step if checkpoint else None
    if not (context.spec.merged_step or checkpoints.step_awaiting_merge(run, context.launch, context.spec.model)):
        _supersede_later_steps(context, resumed_step or 0, number)
    if context.spec.generating:  # whose steps are rows
        resumed_step = len(generations.rows_done(run)) or None
    attempt = Attempt(
        number=number,
        launch=context.launch,
        job_key=context.submission.key,
        restart=context.stay.restart,
        job_id=context.stay.job_id,
        nodes=context.stay.nodes,
        gpus=context.shape.gpus,
        started_at=time.time(),
        resumed_from_step=resumed_step,
        reports_progress=context.spec.program is None,
    )
    attempts.write(run, attempt)
    variables = {"JOBCTL_ATTEMPT": str(attempt.number)}
    if resumed_step is not None:
        variables["JOBCTL_RESUME_STEP"] = str(resumed_step)
    if checkpoint:
        variables["JOBCTL_RESUME_FROM"] = str(checkpoints.path(run, checkpoint.step))
    elif context.spec.start_from:
        variables["JOBCTL_RESUME_FROM"] = context.spec.start_from
    return attempt, variables


def _supersede_later_steps(context: JobContext, step: int, attempt: int) -> None:
    """They will be trained again, and their scores would not be those of the new weights."""
    moves = superseding.set_aside(context.run, f"before-attempt-{attempt}", lambda each: each > step)
    if not moves:
        return
    from jobctl.core.reconcile import dispatch
    from jobctl.core.reconcile.observe import observe_one

    context.say(f"what came after step {step} is kept in {moves[0].kept.parent}")
    with passing_over(SchedulerError):  # such a job finds its folder gone, and records nothing
        dispatch.cancel([job for job in observe_one(context.run).live_jobs if (job.job.submission.step or 0) > step])


def _history(context: JobContext) -> list[Attempt]:
    return [attempt for attempt in attempts.read_all(context.run) if attempt.launch == context.launch]


def _announce(context: JobContext, attempt: Attempt, verdict: Decision) -> None:
    why: Diagnosis | None = verdict.diagnosis
    if why is None:
        context.say(f"attempt {attempt.number} {verdict.state}")
    elif verdict.state == "interrupted":
        context.say(f"attempt {attempt.number} interrupted: {why.summary}")
    else:
        place = "" if why.rank is None or why.cause == "hang" else f"rank {why.rank} on {why.node}: "
        context.say(f"error [{why.cause}]: {place}{why.summary}")
    if verdict.next is Next.RESTART_HERE:
        context.say("restarting in the same allocation")


def _conclude(context: JobContext, verdict: Decision) -> None:
    context.copy.deliver()  # before the outcome, which releases the next stage
    if attempts.read_outcome(context.run, context.launch):
        return
    if verdict.state == "completed":
        _fill_model_folder(context)
    why = verdict.diagnosis or (
        requests.reason_to_halt(context.run, context.launch) if verdict.state == "stopped" else None
    )
    attempts.write_outcome(context.run, context.launch, Outcome(verdict.state, time.time(), why))
    if verdict.state == "completed" and context.spec.generating:
        checkpoints.discard(generations.batches_dir(context.run))


def _fill_model_folder(context: JobContext) -> None:
    """With the last weights. The best take their place when the evaluations end, if the user has asked for that."""
    if context.spec.program and model_folder.is_programs_own(context.run):
        return
    saved = checkpoints.read_all(context.run)
    if context.spec.merged_step:
        saved = [each for each in saved if each.step == context.spec.merged_step]
    else:
        saved = [each for each in saved if each.last]
    if saved:
        model_folder.fill(context.run, saved[-1])
