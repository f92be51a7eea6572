"""An evaluation job: one start of the ranks for each of its checkpoints."""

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

_MARGIN = 1.5


def await_turn(context: JobContext) -> None:
    """Local evaluations share one machine, so they run one after another."""
    earlier = [job.submission for job in jobs.read_all(context.run) if job.submission.step is not None]
    earlier = [each for each in earlier if each.submitted_at < context.submission.submitted_at]
    while any(local.is_alive(each) for each in earlier) and not context.terminated_by:
        time.sleep(0.25)


def claim_steps(context: JobContext, step: int) -> dict[int, str]:
    """The steps of this job, with the key of each one's try."""
    own_key, rule = context.submission.key, context.spec.evaluating
    # Those that it took before it was requeued, or its supervisor was killed.
    tries = {each.step: str(each.job_key) for each in evaluations.read_all(context.run) if each.taken_by == own_key}
    if step == jobs.ANY_STEP:
        return tries
    tries = {step: own_key} | tries
    if rule and rule.checkpoints_per_job > len(tries) and not context.terminated_by:
        tries |= take_waiting(context.run, context.submission, rule.checkpoints_per_job - len(tries))
    return tries


def supervise(context: JobContext, tries: dict[int, str]) -> bool:
    """Whether each has a result."""
    done = [_evaluate(context, each, key) for each, key in tries.items()]
    return all(done) and (context.submission.step != jobs.ANY_STEP or _collect(context))


def in_place_of_training(context: JobContext) -> Decision:
    """For `evaluation.only`: the model becomes the checkpoint of step 0."""
    run = context.run
    checkpoints.link_weights(Path(context.spec.model["name"]), checkpoints.partial_path(run, 0))
    marker = Checkpoint(0, context.launch, context.shape.ranks, resumable=False, evaluate=True, last=True)
    files.write_json(checkpoints.partial_path(run, 0) / checkpoints.MARKER, marker)
    checkpoints.discard(checkpoints.path(run, 0))
    checkpoints.partial_path(run, 0).rename(checkpoints.path(run, 0))
    key = f"eval-0-{jobs.number_of(evaluations.read(run, 0).job_key or 'eval-0-0') + 1}"
    evaluations.hand_over(run, 0, key, context.submission.key)
    if _evaluate(context, 0, key):
        return Decision(Next.END, "completed")
    if context.terminated_by or context.cancel_requested:
        return Decision(Next.LEAVE, "interrupted")
    if context.stay.interrupted_by:
        return Decision(
            Next.LEAVE if context.in_users_allocation else Next.MOVE,
            "interrupted",
            diagnose(context.stay.interrupted_by),
        )
    setback = evaluations.read(run, 0).setback
    why = diagnose("unknown", setback.reason if setback else None, advice=f"read `jobctl logs {run.id} --eval 0`")
    return Decision(Next.END, "failed", why)


def _collect(context: JobContext) -> bool:
    """Takes one at a time, and leaves to the next job what would not end within the limit."""
    row, longest_s, succeeded = context.ask_queue(), 0.0, True
    ends_at = (row and row.allocation.ended_at) or math.inf
    while ends_at - time.time() > _MARGIN * longest_s:
        if context.terminated_by or context.cancel_requested or context.stay.interrupted_by:
            break
        began = time.monotonic()
        if not (taken := take_waiting(context.run, context.submission, 1)):
            break
        succeeded &= _evaluate(context, *taken.popitem())
        longest_s = max(longest_s, time.monotonic() - began)
    return succeeded


def _evaluate(context: JobContext, step: int, key: str) -> bool:
    """Whether the step has its result. A passing fault is met with another try: here, or else by a new job."""
    run, faults = context.run, 0
    while _is_wanted(context, step, key):
        if context.terminated_by or context.stay.interrupted_by:
            why = _interruption(context, evaluations.job_dir(run, step, key))
        else:
            why = _try(context, step, key)
        if why is None:
            break
        context.say(f"error [{why.cause}]: {why.summary}")
        faults += 1
        following = decision.after_evaluation(why, faults, jobs.number_of(key), context.spec.recovery)
        if following is Next.RESTART_HERE and not context.terminated_by:
            context.pause(decision.pause_s(why, faults))
            context.await_controller()
            continue
        goes_on = following is not Next.END
        if goes_on:
            context.stay.interrupted_by = why.cause
            if why.node and why.cause != "preempted":
                requeueing.record_bad_nodes(context, [why.node], why.cause)
        evaluations.write_setback(run, step, Setback(why.summary, key, temporary=goes_on))
        break
    return evaluations.read(run, step).is_done


def _is_wanted(context: JobContext, step: int, key: str) -> bool:
    """The try's folder is gone if training went back to before this step."""
    stored = evaluations.read(context.run, step)
    return stored.job_key == key and not (stored.is_done or stored.has_given_up or context.cancel_requested)


def _try(context: JobContext, step: int, key: str) -> Diagnosis | None:
    """What went wrong, if anything did."""
    log_dir = evaluations.job_dir(context.run, step, key)
    if changed := inputs.why_not_to_evaluate(context):
        return changed
    variables = {"JOBCTL_EVAL_STEP": str(step), "JOBCTL_AMENDMENT": str(context.submission.amendment)}
    with rank_reports.started(context, log_dir, variables) as reports:
        context.say(f"evaluating step {step} on {', '.join(context.stay.nodes)}")
        watch = Watch(context, reports, log_dir)
        watch.until_end()
    if not _is_wanted(context, step, key):
        return None
    row = context.ask_queue()
    if context.terminated_by or (row and (row.preempted or row.state != "RUNNING")):
        return _interruption(context, log_dir)
    return watch.hang or fault.explain(reports, log_dir, context.stay.nodes, context.run.dir)


def _interruption(context: JobContext, log_dir: Path) -> Diagnosis | None:
    """Why this job cannot go on. None if it was cancelled, or if SLURM has requeued it."""
    row = context.ask_queue()
    if context.here is None or (row and row.restarts > context.here.restart):
        return None
    if row and row.state == "RUNNING" and not context.terminated_by:
        return diagnose("preempted" if row.preempted else context.stay.interrupted_by or "unknown")
    noticed = {clue.cause for clue in first_cause.slurms_notices(log_dir / attempts.SUPERVISOR_LOG)}
    return decision.eviction(row, context.here.restart, noticed, [])
