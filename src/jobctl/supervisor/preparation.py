"""A job without GPUs that prepares a run's data. Its training job waits behind it in the queue."""

import dataclasses
import math
import time

from jobctl.core.backends import control
from jobctl.core.backends.queries import QueueRow
from jobctl.core.diagnosis.causes import diagnose
from jobctl.core.errors import SchedulerError
from jobctl.core.reconcile import dispatch, pipelines, preparing
from jobctl.core.store import attempts, checkpoints, requests, shelf
from jobctl.core.store.attempts import Diagnosis, Outcome
from jobctl.supervisor import decision, fault, inputs, lead_time, rank_reports, requeueing
from jobctl.supervisor.context import JobContext
from jobctl.supervisor.decision import Next
from jobctl.supervisor.rank_reports import RankReports
from jobctl.supervisor.watch import Watch


class _PreparationWatch(Watch):
    """A watch that ends the ranks before the time limit. They need no warning, since each finished part is kept."""

    def __init__(self, context: JobContext, reports: RankReports, row: QueueRow | None) -> None:
        super().__init__(context, reports, context.run.preparation_dir(context.launch))
        self.is_out_of_time = False
        self._ends_at = math.inf
        if row and row.allocation.ended_at:
            self._ends_at = row.allocation.ended_at - lead_time.LAST_CALL_S

    def _read_files(self) -> None:
        self.is_out_of_time = time.time() >= self._ends_at
        self.cancelled = self.is_out_of_time or _is_unwanted(self.context)


def supervise(context: JobContext) -> bool:
    """Returns whether the data is ready. If it cannot be prepared, the run fails before it has held a GPU."""
    if _is_unwanted(context):
        return False
    outcome = pipelines.take_inputs(context.run, context.launch)
    if outcome:
        attempts.write_outcome(context.run, context.launch, outcome)
        return False
    faults = 0
    while True:
        why = inputs.why_not_to_train(context) or _run_ranks(context)
        if why is None:
            context.say("the data is ready")
            return True
        if _is_unwanted(context) or context.terminated_by:  # what follows is up to the user, or to SLURM
            return False
        if why.cause in ("time_limit", "preempted"):
            _go_on_elsewhere(context, why)
            return False
        context.say(f"error [{why.cause}]: {why.summary}")
        faults += 1
        following = decision.after_evaluation(why, faults, context.clock.restart + 1, context.spec.recovery)
        if following is Next.END:
            _fail(context, why)
            return False
        if following is Next.MOVE:
            _go_on_elsewhere(context, why)
            return False
        context.pause(decision.pause_s(why, faults))
        context.await_controller()


def _is_unwanted(context: JobContext) -> bool:
    if context.cancel_requested or attempts.has_outcome(context.run):
        return True
    return requests.is_stopping(context.launch, requests.pending(context.run))


def _run_ranks(context: JobContext) -> Diagnosis | None:
    """Starts the ranks once. Returns what has kept them from finishing, if anything has."""
    log_dir = context.run.preparation_dir(context.launch)
    shelf.forget_progress(log_dir)
    variables = dataclasses.replace(context.rank_variables, preparing=1, resume_from=_tokenizers_checkpoint(context))
    row = context.ask_queue()
    with rank_reports.started(context, log_dir, variables, service_variables={}) as reports:
        context.say(f"preparing the data on {', '.join(context.clock.nodes)}, without GPUs")
        watch = _PreparationWatch(context, reports, row)
        watch.until_end()
    if all(rank.code == 0 for rank in reports.ranks):
        return None
    if watch.is_out_of_time:
        return diagnose("time_limit")
    row = context.ask_queue()
    if row and (row.preempted or row.state != "RUNNING"):
        return diagnose("preempted")
    return watch.hang or fault.explain(context, reports, log_dir, context.clock.nodes, context.run.storage)


def _tokenizers_checkpoint(context: JobContext) -> str | None:
    """The one that training will go on from, and so take its tokenizer from."""
    checkpoint = checkpoints.latest_resumable(context.run)
    if checkpoint:
        return str(checkpoints.path(context.run, checkpoint.step))
    return context.spec.start_from


def _go_on_elsewhere(context: JobContext, why: Diagnosis) -> None:
    """Requeues the job, which training then goes on waiting for. Where that cannot help, training does the rest."""
    assert context.allocation is not None
    row = context.ask_queue() or context.last_row
    if row and row.state != "RUNNING":  # SLURM is ending it
        return
    if why.node and why.cause != "preempted":
        requeueing.record_bad_nodes(context, [why.node], why.cause)
    is_stuck = why.cause == "time_limit" and not shelf.has_progressed(context.run.preparation_dir(context.launch))
    if is_stuck:
        context.say("warning: no part was finished within prepare_resources.time, so the training job does the rest")
        return
    if row is None or not row.requeueable:
        context.say(f"warning: {why.summary}, and this job cannot be requeued, so the training job does the rest")
        return
    context.say(f"{why.summary}; requeueing the job, which goes on from the finished parts")
    context.clock.interrupted_by = why.cause
    context.clock.ended = True
    context.write_clock()
    try:
        control.requeue(context.allocation.job_id, dispatch.excluded_nodes(context.run, context.shape))
    except SchedulerError as error:
        context.say(f"warning: could not requeue, so the training job does the rest: {error}")


def _fail(context: JobContext, why: Diagnosis) -> None:
    advice = why.advice
    if "resources." in advice:  # a plain `resume` would take the profile as it was
        advice = advice.replace("resources.", "prepare_resources.")
        advice += f"; that is in the profile, so then `jobctl resume {context.run.id} --cluster PROFILE`"
    why = dataclasses.replace(why, summary=f"while its data was prepared: {why.summary}", advice=advice, rank=None)
    context.copy.deliver()
    attempts.write_outcome(context.run, context.launch, Outcome("failed", time.time(), why))
    if context.launch == 1:
        preparing.fail_those_served(context.run, why)
