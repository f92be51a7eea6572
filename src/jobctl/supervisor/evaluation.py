"""An evaluation job: one start of the ranks for each of its checkpoints."""

import dataclasses
import math
import time
from pathlib import Path

from jobctl.core.backends import local
from jobctl.core.diagnosis import first_cause
from jobctl.core.diagnosis.causes import diagnose
from jobctl.core.reconcile.outstanding import take_waiting
from jobctl.core.store import attempts, checkpoints, evaluations, files, jobs
from jobctl.core.store.attempts import Diagnosis
from jobctl.core.store.checkpoints import Checkpoint
from jobctl.core.store.evaluations import Setback
from jobctl.supervisor import decision, fault, inputs, rank_reports, requeueing
from jobctl.supervisor.context import JobContext
from jobctl.supervisor.decision import Decision, Next
from jobctl.supervisor.watch import Watch

_MARGIN = 1.5  # times the longest evaluation so far, which must fit in before the time limit


def await_turn(context: JobContext) -> None:
    """Waits for the earlier local evaluations, since all share one machine."""
    earlier = []
    for job in jobs.read_all(context.run):
        is_evaluation = job.submission.step is not None
        if is_evaluation and job.submission.submitted_at < context.submission.submitted_at:
            earlier.append(job.submission)
    while any(local.is_alive(submission) for submission in earlier) and not context.terminated_by:
        time.sleep(0.25)


def claim_steps(context: JobContext, step: int) -> dict[int, str]:
    """The steps of this job, with the key of each one's try."""
    own_key = context.submission.key
    # It may have taken some before it was requeued, or its supervisor was killed.
    tries = {}
    for evaluation in evaluations.read_all(context.run):
        if evaluation.taken_by == own_key:
            tries[evaluation.step] = str(evaluation.job_key)
    if step == jobs.ANY_STEP:
        return tries
    tries = {step: own_key} | tries
    rule = context.spec.evaluating
    if rule and rule.checkpoints_per_job > len(tries) and not context.terminated_by:
        tries |= take_waiting(context.run, context.submission, rule.checkpoints_per_job - len(tries))
    return tries


def supervise(context: JobContext, tries: dict[int, str]) -> bool:
    """Evaluates the job's steps. Returns whether each has a result."""
    have_results = [_evaluate(context, step, key) for step, key in tries.items()]
    if not all(have_results):
        return False
    if context.submission.step == jobs.ANY_STEP:
        return _evaluate_waiting_steps(context)
    return True


def in_place_of_training(context: JobContext) -> Decision:
    """The whole job of a run with `evaluation.only`."""
    run = context.run
    _link_model_as_step_0(context)
    last_key = evaluations.read(run, 0).job_key or "eval-0-0"
    key = f"eval-0-{jobs.number_of(last_key) + 1}"
    evaluations.hand_over(run, 0, key, context.submission.key)
    if _evaluate(context, 0, key):
        return Decision(Next.END, "completed")
    if context.terminated_by or context.cancel_requested:
        return Decision(Next.LEAVE, "interrupted")
    if context.clock.interrupted_by:
        onward = Next.LEAVE if context.in_users_allocation else Next.MOVE
        return Decision(onward, "interrupted", diagnose(context.clock.interrupted_by))
    setback = evaluations.read(run, 0).setback
    summary = setback.reason if setback else None
    return Decision(Next.END, "failed", diagnose("unknown", summary, advice=f"read `jobctl logs {run.id} --eval 0`"))


def _link_model_as_step_0(context: JobContext) -> None:
    draft = checkpoints.partial_path(context.run, 0)
    target = checkpoints.path(context.run, 0)
    checkpoints.link_weights(Path(context.spec.model["name"]), draft)
    marker = Checkpoint(0, context.launch, context.shape.ranks, resumable=False, evaluate=True, last=True)
    files.write_json(draft / checkpoints.MARKER, marker)
    checkpoints.discard(target)
    draft.rename(target)


def _evaluate_waiting_steps(context: JobContext) -> bool:
    """Takes one step at a time, and leaves to the next job what would not end within the limit."""
    row = context.ask_queue()
    ends_at = math.inf
    if row and row.allocation.ended_at:
        ends_at = row.allocation.ended_at
    longest_s = 0.0
    all_have_results = True
    while ends_at - time.time() > _MARGIN * longest_s:
        if context.is_interrupted or context.cancel_requested:
            break
        began = time.monotonic()
        taken = take_waiting(context.run, context.submission, 1)
        if not taken:
            break
        step, key = taken.popitem()
        if not _evaluate(context, step, key):
            all_have_results = False
        longest_s = max(longest_s, time.monotonic() - began)
    return all_have_results


def _evaluate(context: JobContext, step: int, key: str) -> bool:
    """Whether the step has its result. A passing fault is met with another try: here, or else by a new job."""
    faults = 0
    while _is_wanted(context, step, key):
        if context.is_interrupted:
            why = _interruption(context, evaluations.job_dir(context.run, step, key))
        else:
            why = _run_ranks(context, step, key)
        if why is None:
            break
        context.say(f"error [{why.cause}]: {why.summary}")
        faults += 1
        following = decision.after_evaluation(why, faults, jobs.number_of(key), context.spec.recovery)
        if following is not Next.RESTART_HERE or context.terminated_by:
            _record_setback(context, step, key, why, is_temporary=following is not Next.END)
            break
        context.pause(decision.pause_s(why, faults))
        context.await_controller()
    return evaluations.read(context.run, step).is_done


def _record_setback(context: JobContext, step: int, key: str, why: Diagnosis, *, is_temporary: bool) -> None:
    if is_temporary:
        context.clock.interrupted_by = why.cause
        if why.node and why.cause != "preempted":
            requeueing.record_bad_nodes(context, [why.node], why.cause)
    evaluations.write_setback(context.run, step, Setback(why.summary, key, temporary=is_temporary))


def _is_wanted(context: JobContext, step: int, key: str) -> bool:
    stored = evaluations.read(context.run, step)
    if stored.job_key != key:  # the try's folder is gone if training went back to before this step
        return False
    return not (stored.is_done or stored.has_given_up or context.cancel_requested)


def _run_ranks(context: JobContext, step: int, key: str) -> Diagnosis | None:
    """Starts the ranks once. Returns what went wrong, if anything did."""
    log_dir = evaluations.job_dir(context.run, step, key)
    changed_input = inputs.why_not_to_evaluate(context)
    if changed_input:
        return changed_input
    variables = dataclasses.replace(context.rank_variables, eval_step=step, amendment=context.submission.amendment)
    with rank_reports.started(context, log_dir, variables, service_variables={}) as reports:
        context.say(f"evaluating step {step} on {', '.join(context.clock.nodes)}")
        watch = Watch(context, reports, log_dir)
        watch.until_end()
    if not _is_wanted(context, step, key):
        return None
    row = context.ask_queue()
    slurm_is_ending_job = row is not None and (row.preempted or row.state != "RUNNING")
    if context.terminated_by or slurm_is_ending_job:
        return _interruption(context, log_dir)
    return watch.hang or fault.explain(context, reports, log_dir, context.clock.nodes, context.run.dir)


def _interruption(context: JobContext, log_dir: Path) -> Diagnosis | None:
    """Why this job cannot go on. None if it was cancelled, or if SLURM has requeued it."""
    row = context.ask_queue()
    if context.allocation is None or (row and row.restarts > context.allocation.restart):
        return None
    if row and row.state == "RUNNING" and not context.terminated_by:
        if row.preempted:
            return diagnose("preempted")
        return diagnose(context.clock.interrupted_by or "unknown")
    logged_causes = {clue.cause for clue in first_cause.slurms_notices(log_dir / attempts.SUPERVISOR_LOG)}
    return decision.eviction(row, context.allocation.restart, logged_causes, [])
