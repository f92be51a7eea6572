"""A training job: attempt after attempt, for as long as this allocation is of use."""

import dataclasses
import signal
import subprocess
import time

from jobctl.core.backends import terminal
from jobctl.core.backends.queries import QueueRow
from jobctl.core.debug_log import passing_over
from jobctl.core.diagnosis.causes import CAUSES, diagnose
from jobctl.core.errors import SchedulerError
from jobctl.core.store import attempts, checkpoints, fault_history, generations, model_folder, requests, superseding
from jobctl.core.store.attempts import Attempt, Diagnosis, Outcome
from jobctl.core.store.fault_history import Exposure
from jobctl.core.store.rank_variables import RankVariables
from jobctl.core.units import counted
from jobctl.supervisor import (
    budgeting,
    decision,
    ending,
    fitting,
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
from jobctl.supervisor.timeouts import Timeouts
from jobctl.supervisor.watch import TrainingWatch

_WORTH_A_START_S = 3 * lead_time.LAST_CALL_S


def supervise(context: JobContext) -> Decision:
    """Runs this allocation's attempts, and returns what should follow. If that is the end, the outcome is recorded."""
    row = context.ask_queue()
    verdict = _before_first_attempt(context) or _leave_bad_node(context, row)
    if verdict is None:
        requeueing.queue_successor_early(context, row)
        verdict = _run_attempts(context, row)
    if verdict.next is Next.END:
        _conclude(context, verdict)
    elif verdict.diagnosis:
        context.clock.interrupted_by = verdict.diagnosis.cause
    return verdict


def _run_attempts(context: JobContext, row: QueueRow | None) -> Decision:
    while True:
        if row is None:  # srun needs the controller too
            context.await_controller()
            row = context.ask_queue()
        verdict = _leave_ending_allocation(context, row)
        if verdict:
            return verdict
        if budgeting.halt_if_spent(context):
            return Decision(Next.END, "stopped")
        if context.spec.mode == "debug":
            return _run_at_terminal(context)

        verdict, row = _run_attempt(context, row)
        if verdict.next is not Next.RESTART_HERE:
            return verdict
        setbacks = decision.setbacks_since_progress(_history(context))
        pause_s = decision.pause_s(verdict.diagnosis, setbacks)
        if pause_s:
            context.pause(pause_s)
            row = context.ask_queue()


def _leave_bad_node(context: JobContext, row: QueueRow | None) -> Decision | None:
    why = requeueing.landed_on_bad_node(context, row)
    if why is None:
        return None
    return Decision(Next.MOVE, "interrupted", why)


def _before_first_attempt(context: JobContext) -> Decision | None:
    """The decision of a job that starts no attempt. Any start of a run that is over must exit at once."""
    run = context.run
    outcome = attempts.read_outcome(run, context.launch)
    if outcome:
        return Decision(Next.END, outcome.state, outcome.diagnosis)
    if context.cancel_requested or requeueing.predecessor_was_cancelled(context):
        return Decision(Next.END, "cancelled")
    if requests.is_stopping(context.launch, requests.pending(run)):
        return Decision(Next.END, "stopped")
    if run.identity.origin.get("after"):
        from jobctl.core.reconcile import pipelines  # slow to import

        outcome = pipelines.take_inputs(run, context.launch)
        if outcome:
            return Decision(Next.END, outcome.state, outcome.diagnosis)
    missing_secrets = context.spec.missing_secrets()
    if missing_secrets:
        summary = f"{', '.join(missing_secrets)} did not reach the job"
        advice = "export it, then `jobctl resume`"
        return Decision(Next.END, "failed", diagnose("config_mismatch", summary, advice=advice))
    if context.spec.evaluating and context.spec.evaluating.only:
        from jobctl.supervisor import evaluation  # slow to import

        return evaluation.in_place_of_training(context)
    return _after_earlier_jobs(context)


def _after_earlier_jobs(context: JobContext) -> Decision | None:
    """The end of the run, if earlier jobs have finished the work or used up the restarts without recording that."""
    history = _history(context)
    if history and history[-1].ended_at is None:
        ending.close_orphan(context, history[-1])
    if ending.has_reached_its_end(context) and context.spec.program is None:  # a script has more to do after training
        return Decision(Next.END, "completed")
    setbacks = decision.setbacks_since_progress(history)
    if setbacks > context.spec.recovery.max_restarts:
        last_cause = history[-1].diagnosis or diagnose("unknown")
        return Decision(Next.END, "failed", decision.given_up(last_cause, setbacks))
    return None


def _leave_ending_allocation(context: JobContext, row: QueueRow | None) -> Decision | None:
    """None if the allocation has room for an attempt."""
    if row is None:
        return None
    onward = Next.LEAVE if context.in_users_allocation else Next.MOVE
    if row.preempted:  # between two of srun's steps, preemption signals nobody
        return Decision(onward, "interrupted", diagnose("preempted"))
    is_restart = context.log_dir is not None
    ends_at = row.allocation.ended_at
    if is_restart and ends_at and ends_at - time.time() < _WORTH_A_START_S:
        return Decision(onward, "interrupted", diagnose("time_limit"))
    return None


def _run_attempt(context: JobContext, row: QueueRow | None) -> tuple[Decision, QueueRow | None]:
    """The decision after one attempt, and SLURM's latest word on the job."""
    run = context.run
    changed_input = inputs.why_not_to_train(context)
    if changed_input:
        context.say(f"error [{changed_input.cause}]: {changed_input.summary}")
        return Decision(Next.END, "failed", changed_input), row

    attempt, variables = _begin_attempt(context)
    watch = None
    with services.started(context, run.attempt_dir(attempt.number)) as running_services:
        service_fault = running_services.await_health(context)
        if service_fault is None:
            watch = _run_ranks(context, attempt, variables, row, running_services)
    attempt.ended_at = time.time()

    if watch:
        ended, row = ending.find_ending(context, watch, attempt)
        _note_what_was_watched(context, attempt, watch, ended)
        _keep_or_drop_backup(context, attempt, watch.script_checkpoints)
    else:
        row = context.ask_queue()
        ended = _ending_without_ranks(context, attempt, row, service_fault)
    checkpoints.sweep_leftovers(run)  # first, since the disk may be full of them
    attempt.progressed = not attempt.started_over and ending.progressed(context, attempt)

    history = [*_history(context)[:-1], attempt]
    if watch and ended.diagnosis and not ended.evicted:
        has_more_room = fitting.make_room(context, history, ended.diagnosis, watch.reports.failures)
        ended = dataclasses.replace(ended, has_more_room=has_more_room)
    verdict = decision.decide(ended, history, context.spec.recovery, can_move=context.is_own_slurm_job)
    if verdict.state == "failed" and watch and _is_smoke_tests_pause(context, attempt, watch):
        verdict = Decision(Next.RESTART_HERE, "interrupted")
    attempt.state = verdict.state
    attempt.diagnosis = verdict.diagnosis
    _announce_end(context, attempt, verdict)
    _leave_lessons(context, history)
    with passing_over(OSError):
        attempts.write(run, attempt)
        requests.remove(run, requests.make_way(attempt.number))
    return verdict, row


def _leave_lessons(context: JobContext, history: list[Attempt]) -> None:
    """What later runs can learn from the attempt that has just ended."""
    attempt = history[-1]
    cause = attempt.diagnosis.cause if attempt.diagnosis else None
    if attempt.progressed and cause != "gpu_oom":
        fitting.remember_what_fitted(context, history)
    if context.allocation is None or attempt.ended_at is None:
        return
    progress = attempts.read_progress(context.run, attempt.number)
    saved = checkpoints.latest_resumable(context.run)
    has_unsaved_steps = progress is not None and progress.step > (saved.step if saved else 0)
    came_from_outside = cause is not None and cause != "time_limit" and CAUSES[cause].transient
    node_s = len(attempt.nodes) * (attempt.ended_at - attempt.started_at)
    fault_history.record(context.run, Exposure(_place(context), node_s, came_from_outside and has_unsaved_steps))


def _place(context: JobContext) -> str:
    return f"{context.spec.cluster}/{context.clock.partition}"


def _note_what_was_watched(context: JobContext, attempt: Attempt, watch: TrainingWatch, ended: Ending) -> None:
    if any(rank.has_reported_steps for rank in watch.reports.ranks):
        attempt.reports_progress = True
    attempt.silent_s = 0.0
    if watch.hang:
        attempt.silent_s = watch.watchdog.silent_s
    attempt.started_over = not ended.finished and ending.started_over(context, attempt, watch)
    attempt.warning = None
    attempt.longest_silences_s = watch.watchdog.timeouts.longest_silences_s


def _ending_without_ranks(
    context: JobContext, attempt: Attempt, row: QueueRow | None, service_fault: Diagnosis | None
) -> Ending:
    imposed = ending.from_outside(context, row, attempt)
    if imposed:
        return imposed
    if row and row.preempted:
        return Ending(diagnosis=diagnose("preempted"))
    return Ending(diagnosis=service_fault)


def _is_smoke_tests_pause(context: JobContext, attempt: Attempt, watch: TrainingWatch) -> bool:
    """A smoke test saves and exits in its first attempt, to show that it can resume."""
    if context.spec.mode != "smoke" or attempt.number != 1:
        return False
    return attempt.progressed and all(rank.code == 0 for rank in watch.reports.ranks)


def _run_ranks(
    context: JobContext,
    attempt: Attempt,
    variables: RankVariables,
    row: QueueRow | None,
    running_services: services.Services,
) -> TrainingWatch:
    script_checkpoints = None
    if context.spec.program and attempt.resumed_from_step is None:
        script_checkpoints = ScriptCheckpoints(context.run, attempt.number)
        if script_checkpoints.were_there and not _has_resumed_before(context):
            script_checkpoints.back_up()

    log_dir = context.run.attempt_dir(attempt.number)
    with rank_reports.started(context, log_dir, variables, running_services.variables) as reports:
        _announce_start(context, attempt)

        def record_ranks() -> None:
            attempt.ranks = [{"rank": rank.number, "node": rank.node, "gpu": rank.gpu} for rank in reports.ranks]
            with passing_over(OSError):
                attempts.write(context.run, attempt)

        timeouts = Timeouts(context.spec.recovery, _history(context), resumes=bool(attempt.resumed_from_step))
        watch = TrainingWatch(context, reports, attempt, row, running_services, script_checkpoints, timeouts)
        watch.until_end(on_all_started=record_ranks)
    return watch


def _announce_start(context: JobContext, attempt: Attempt) -> None:
    origin = "from the beginning"
    if attempt.resumed_from_step:
        origin = f"from step {attempt.resumed_from_step}"
    ranks = counted(context.shape.ranks, "rank")
    if context.runs_batch_script:
        ranks = "the batch script"
    context.say(f"attempt {attempt.number}: {ranks} on {', '.join(attempt.nodes)}, {origin}")


def _has_resumed_before(context: JobContext) -> bool:
    progressed = [attempt for attempt in _history(context) if attempt.progressed]
    return len(progressed) > 1


def _keep_or_drop_backup(context: JobContext, attempt: Attempt, script_checkpoints: ScriptCheckpoints | None) -> None:
    if script_checkpoints is None:
        return
    if attempt.started_over and script_checkpoints.backup.exists():
        context.say(f"the script started over; what it had saved before is kept in {script_checkpoints.backup}")
    else:
        script_checkpoints.drop_backup()


def _run_at_terminal(context: JobContext) -> Decision:
    """One rank that has the user's terminal, Ctrl-C included. Nothing watches or restarts it."""
    attempt, variables = _begin_attempt(context)
    variables = dataclasses.replace(variables, local_rank=0)
    signal.signal(signal.SIGINT, lambda *_: None)
    log_dir = context.run.attempt_dir(attempt.number)
    with staging.staged(context, log_dir, variables, service_variables={}) as stage:
        command = stage.command("rank")
        if stage.needs_srun:
            command = [*terminal.srun_beside(), *command]
        code = subprocess.call(command, env=stage.env)

    if code == 0 and (context.spec.program or ending.has_reached_its_end(context)):
        attempt.state = "completed"
    else:
        attempt.state = "failed"
        summary = f"the program ended with code {code}"
        attempt.diagnosis = diagnose("user_code", summary, advice="its output went to the terminal")
    attempt.ended_at = time.time()
    attempts.write(context.run, attempt)
    return Decision(Next.END, attempt.state, attempt.diagnosis)


def _begin_attempt(context: JobContext) -> tuple[Attempt, RankVariables]:
    """Records a new attempt. The variables tell its ranks where to go on from."""
    run = context.run
    checkpoints.sweep_leftovers(run)
    run.checkpoints_dir.mkdir(parents=True, exist_ok=True)
    checkpoint = checkpoints.latest_resumable(run)
    resumed_step = None
    resume_from = context.spec.start_from or None
    if checkpoint:
        resumed_step = checkpoint.step
        resume_from = str(checkpoints.path(run, checkpoint.step))
    _warn_of_damaged_checkpoints(context, after_step=resumed_step or 0)

    number = attempts.next_number(run)
    only_merges = context.spec.merged_step or checkpoints.step_awaiting_merge(run, context.launch, context.spec.model)
    if not only_merges:
        _supersede_later_steps(context, resumed_step or 0, number)
    if context.spec.generating:  # whose steps are rows
        resumed_step = len(generations.rows_done(run)) or None
    economy = fitting.economy_to_start_with(context, _history(context))
    attempt = Attempt(
        number=number,
        launch=context.launch,
        job_key=context.submission.key,
        restart=context.clock.restart,
        job_id=context.clock.job_id,
        nodes=context.clock.nodes,
        gpus=context.shape.gpus,
        started_at=time.time(),
        resumed_from_step=resumed_step,
        reports_progress=context.spec.program is None,
        micro_batch=economy.micro_batch,
        recomputes=economy.recomputes,
    )
    attempts.write(run, attempt)
    between_faults_s = fault_history.time_between_faults_s(run, _place(context), len(attempt.nodes))
    variables = dataclasses.replace(
        context.rank_variables,
        attempt=number,
        resume_step=resumed_step,
        resume_from=resume_from,
        micro_batch=economy.micro_batch,
        recomputes=int(economy.recomputes) or None,
        time_between_faults_s=round(between_faults_s or 0) or None,
    )
    return attempt, variables


def _warn_of_damaged_checkpoints(context: JobContext, after_step: int) -> None:
    for saved in checkpoints.read_all(context.run):
        if saved.resumable and saved.step > after_step:
            flaw = checkpoints.damage(checkpoints.path(context.run, saved.step), saved)
            context.say(f"warning: passing over the checkpoint of step {saved.step}: {flaw}")


def _supersede_later_steps(context: JobContext, step: int, attempt: int) -> None:
    """Sets later steps aside. They will be trained again, and their scores would not be those of the new weights."""
    moves = superseding.set_aside(context.run, f"before-attempt-{attempt}", lambda other: other > step)
    if not moves:
        return
    from jobctl.core.reconcile import dispatch  # slow to import
    from jobctl.core.reconcile.observe import observe_one

    context.say(f"what came after step {step} is kept in {moves[0].kept.parent}")
    with passing_over(SchedulerError):  # such a job finds its folder gone, and records nothing
        live_jobs = observe_one(context.run).live_jobs
        dispatch.cancel([live for live in live_jobs if (live.job.submission.step or 0) > step])


def _history(context: JobContext) -> list[Attempt]:
    return [attempt for attempt in attempts.read_all(context.run) if attempt.launch == context.launch]


def _announce_end(context: JobContext, attempt: Attempt, verdict: Decision) -> None:
    why = verdict.diagnosis
    if why is None:
        context.say(f"attempt {attempt.number} {verdict.state}")
    elif verdict.state == "interrupted":
        context.say(f"attempt {attempt.number} interrupted: {why.summary}")
    elif why.rank is None or why.cause == "hang":  # whose summary names the rank
        context.say(f"error [{why.cause}]: {why.summary}")
    else:
        context.say(f"error [{why.cause}]: rank {why.rank} on {why.node}: {why.summary}")
    if verdict.next is Next.RESTART_HERE:
        context.say("restarting in the same allocation")


def _conclude(context: JobContext, verdict: Decision) -> None:
    context.copy.deliver()  # before the outcome, which releases the next stage
    if attempts.read_outcome(context.run, context.launch):
        return
    if verdict.state == "completed":
        _fill_model_folder(context)
    why = verdict.diagnosis
    if why is None and verdict.state == "stopped":
        why = requests.reason_to_halt(context.run, context.launch)
    attempts.write_outcome(context.run, context.launch, Outcome(verdict.state, time.time(), why))
    if verdict.state == "completed" and context.spec.generating:
        checkpoints.discard(generations.batches_dir(context.run))


def _fill_model_folder(context: JobContext) -> None:
    """Puts the last weights there. The best take their place when the evaluations end, if the user asked for that."""
    if context.spec.program and model_folder.is_programs_own(context.run):
        return
    saved = checkpoints.read_all(context.run)
    if context.spec.merged_step:
        saved = [checkpoint for checkpoint in saved if checkpoint.step == context.spec.merged_step]
    else:
        saved = [checkpoint for checkpoint in saved if checkpoint.last]
    if saved:
        model_folder.fill(context.run, saved[-1])
