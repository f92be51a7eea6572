"""Getting a run its next allocation: by requeueing where that is allowed, else by a job that follows."""

from jobctl.core.backends import control, submitting
from jobctl.core.backends.queries import QueueRow
from jobctl.core.backends.submitting import Refused
from jobctl.core.diagnosis.causes import diagnose
from jobctl.core.errors import SchedulerError
from jobctl.core.reconcile import dispatch
from jobctl.core.state.job_state import OVER, JobState
from jobctl.core.store import backlog, bad_nodes, claims, jobs
from jobctl.core.store.attempts import Diagnosis
from jobctl.core.units import parse_duration_s
from jobctl.supervisor.context import QUICK_ANSWER_S, JobContext


def queue_successor_early(context: JobContext, row: QueueRow | None) -> None:
    """Without requeueing, only a job that is already queued can take over when this node dies."""
    if row and not row.requeueable and not context.in_users_allocation and not context.spec.mode:
        _ensure_successor(context)


def secure_next_allocation(context: JobContext, why: Diagnosis, *, is_evicted: bool) -> bool:
    """Secures the next allocation, without asking sacct. False while SLURM's silence prevents that."""
    if context.here is None or context.in_users_allocation:
        return True
    row = context.ask_queue(QUICK_ANSWER_S)
    if row and row.restarts > context.here.restart:  # SLURM has requeued it
        return True
    if is_evicted or context.terminated_by or (row and row.state != "RUNNING"):
        was_cut_off = why.cause == "preempted" or (row is not None and row.reason == "TimeLimit")
        is_cancelled = row is not None and row.state == "CANCELLED"
        return _ensure_successor(context) if was_cut_off and not is_cancelled else True
    try:
        if _requeue(context, why, row or context.last_row):
            return True
    except SchedulerError as error:
        context.say(f"could not requeue: {error}")
        if submitting.is_silence(str(error)):
            return False
        row = context.ask_queue(QUICK_ANSWER_S)
        if context.terminated_by or (row and row.state != "RUNNING"):
            return secure_next_allocation(context, why, is_evicted=True)
    return _ensure_successor(context)


def _requeue(context: JobContext, why: Diagnosis, row: QueueRow | None) -> bool:
    """False where a new job must follow in its place."""
    assert context.here is not None
    if row is None or not row.requeueable or _was_cut_short(context, row):
        return False
    if why.cause == "preempted" and context.spec.may_submit and control.counts_preemptions():
        control.forbid_requeueing(context.here.job_id)
        return False
    context.say("requeueing the job")
    control.requeue(context.here.job_id, dispatch.excluded_nodes(context.run, context.shape))
    return True


def record_bad_nodes(context: JobContext, nodes: list[str], cause: str) -> None:
    for node in nodes:
        context.say(f"later jobs will keep off {node}")
        bad_nodes.record(context.run, node, cause)


def pass_on_exclusions(context: JobContext, *, requeued: bool) -> None:
    """To this job if SLURM has requeued it, and to the jobs that follow it. SLURM would not."""
    if (
        context.here
        and not context.in_users_allocation
        and (nodes := dispatch.excluded_nodes(context.run, context.shape))
    ):
        followers = [each.job_id for each in _other_training_jobs(context) if each.phase != OVER and each.row]
        for job_id in filter(None, [context.here.job_id if requeued else None, *followers]):
            control.keep_away(job_id, nodes)


def landed_on_bad_node(context: JobContext, row: QueueRow | None) -> Diagnosis | None:
    """A job that was already queued can start before it is told. Once for each node, so that it cannot loop."""
    if context.in_users_allocation or row is None or not (row.requeueable or context.spec.may_submit):
        return None
    for fact in bad_nodes.own(context.run):
        avoidable = fact.node in context.stay.nodes and fact.node in dispatch.excluded_nodes(context.run, context.shape)
        if avoidable and claims.take(context.run, f"leave-{fact.node}"):
            context.say(f"{fact.node} failed this run before; leaving it")
            return diagnose(fact.cause, node=fact.node)
    return None


def predecessor_was_cancelled(context: JobContext) -> bool:
    """A job that follows another starts whatever became of it, and scancel must never restart a run."""
    if context.in_users_allocation or context.here is None:
        return False
    if not any(_precedes(job, context) for job in jobs.read_all(context.run)):
        return False
    earlier = [each for each in _other_training_jobs(context, with_accounts=True) if _precedes(each.job, context)]
    return any(each.was_cancelled or (each.slurm_state is None and not each.job.stays) for each in earlier)


def _was_cut_short(context: JobContext, row: QueueRow) -> bool:
    """A job that took a gap under time_min keeps that gap's length as its limit, however often it is requeued."""
    asked, stay = context.shape.sbatch.get("time"), row.allocation
    if not ("time-min" in context.shape.sbatch and context.spec.may_submit and stay.started_at and stay.ended_at):
        return False
    return not row.preempted and stay.ended_at - stay.started_at < parse_duration_s(str(asked or "1000-0")) - 60


def _precedes(job: jobs.Job, context: JobContext) -> bool:
    other = job.submission
    return (
        other.step is None and other.launch == context.launch and other.submitted_at < context.submission.submitted_at
    )


def _follows(job: jobs.Job, context: JobContext) -> bool:
    other = job.submission
    return (
        other.step is None and other.launch == context.launch and other.submitted_at > context.submission.submitted_at
    )


def _other_training_jobs(context: JobContext, *, with_accounts: bool = False) -> list[JobState]:
    from jobctl.core.reconcile.observe import observe

    (run_state,) = observe([context.run], with_accounts=with_accounts)
    return [run_state.job_states[job.key] for job in run_state.facts.training_jobs if job.key != context.submission.key]


def _ensure_successor(context: JobContext) -> bool:
    """False while SLURM's silence prevents it."""
    assert context.here is not None
    later = [job for job in jobs.read_all(context.run) if _follows(job, context)]
    if later and any(each.phase != OVER and _follows(each.job, context) for each in _other_training_jobs(context)):
        return True
    if not context.spec.may_submit:
        context.say("this is the last job of the chain; after it, `jobctl resume` queues another")
        return True
    key = jobs.next_key(jobs.read_all(context.run), None)
    try:
        if successor := dispatch.submit(context.run, context.launch, context.spec, key, after=[context.here.job_id]):
            context.say(f"job {successor.job_id} is queued to follow this one")
    except SchedulerError as error:
        context.say(f"could not queue a job to follow this one: {error}")
        if isinstance(error, Refused) and error.is_about_count:  # whichever job of the user's ends next will try
            backlog.add(context.run)
        return not submitting.is_silence(str(error))
    return True
