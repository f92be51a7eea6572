"""Getting a run its next allocation: by requeueing where that is allowed, else by a job that follows."""

from jobctl.core.backends import control, submitting
from jobctl.core.backends.queries import QueueRow
from jobctl.core.backends.submitting import Refused
from jobctl.core.diagnosis.causes import diagnose
from jobctl.core.errors import SchedulerError
from jobctl.core.reconcile import dispatch
from jobctl.core.state.job_state import OVER, JobState
from jobctl.core.store import attempts, backlog, bad_nodes, claims, jobs
from jobctl.core.store.attempts import Diagnosis
from jobctl.core.store.spec import Options
from jobctl.core.units import parse_duration_s
from jobctl.supervisor import fitting
from jobctl.supervisor.context import QUICK_ANSWER_S, JobContext


def queue_successor_early(context: JobContext, row: QueueRow | None) -> None:
    """Without requeueing, only a job that is already queued can take over when this node dies."""
    if row is None or row.requeueable:
        return
    if not context.in_users_allocation and not context.spec.mode:
        _ensure_successor(context)


def secure_next_allocation(context: JobContext, why: Diagnosis, *, is_evicted: bool) -> bool:
    """Secures the next allocation, without asking sacct. False while SLURM's silence prevents that."""
    if context.allocation is None or context.in_users_allocation:
        return True
    row = context.ask_queue(QUICK_ANSWER_S)
    if row and row.restarts > context.allocation.restart:  # SLURM has requeued it
        return True
    if is_evicted or _slurm_is_ending_job(context, row):
        if _was_cut_off(why, row):
            return _ensure_successor(context)
        return True
    try:
        if _requeue(context, why, row or context.last_row):
            return True
    except SchedulerError as error:
        context.say(f"could not requeue: {error}")
        if submitting.is_silence(str(error)):
            return False
        row = context.ask_queue(QUICK_ANSWER_S)
        if _slurm_is_ending_job(context, row):
            return secure_next_allocation(context, why, is_evicted=True)
    return _ensure_successor(context)


def _slurm_is_ending_job(context: JobContext, row: QueueRow | None) -> bool:
    if context.terminated_by:
        return True
    return row is not None and row.state != "RUNNING"


def _was_cut_off(why: Diagnosis, row: QueueRow | None) -> bool:
    """Whether preemption or the time limit has ended the job, and not scancel."""
    if row and row.state == "CANCELLED":
        return False
    if row and row.reason == "TimeLimit":
        return True
    return why.cause == "preempted"


def _requeue(context: JobContext, why: Diagnosis, row: QueueRow | None) -> bool:
    """Requeues this job. False where a new job must follow in its place."""
    assert context.allocation is not None
    if row is None or not row.requeueable or _has_shortened_limit(context, row):
        return False
    if why.cause == "preempted" and context.spec.may_submit and control.counts_preemptions():
        control.forbid_requeueing(context.allocation.job_id)
        return False
    context.say("requeueing the job")
    control.requeue(
        context.allocation.job_id, dispatch.excluded_nodes(context.run, context.shape), _memory_wanted_mb(context)
    )
    return True


def _memory_wanted_mb(context: JobContext) -> int | None:
    history = [attempt for attempt in attempts.read_all(context.run) if attempt.launch == context.launch]
    return fitting.memory_wanted_mb(history)


def record_bad_nodes(context: JobContext, nodes: list[str], cause: str) -> None:
    for node in nodes:
        context.say(f"later jobs will keep off {node}")
        bad_nodes.record(context.run, node, cause)


def pass_on_exclusions(context: JobContext, *, requeued: bool) -> None:
    """Gives the bad nodes and any larger memory to the jobs that follow, and to this one if SLURM has requeued it."""
    if context.allocation is None or context.in_users_allocation:
        return
    nodes = dispatch.excluded_nodes(context.run, context.shape)
    memory_mb = _memory_wanted_mb(context)
    if not nodes and not memory_mb:
        return
    job_ids = []
    if requeued:
        job_ids.append(context.allocation.job_id)
    for other in _other_training_jobs(context):
        if other.phase != OVER and other.row and other.job_id:
            job_ids.append(other.job_id)
    for job_id in job_ids:
        control.keep_away(job_id, nodes)
        control.raise_memory(job_id, memory_mb)


def landed_on_bad_node(context: JobContext, row: QueueRow | None) -> Diagnosis | None:
    """The reason to leave this allocation at once. A job that was already queued can start before it is told."""
    if context.in_users_allocation or row is None:
        return None
    can_move = row.requeueable or context.spec.may_submit
    if not can_move:
        return None
    for bad in bad_nodes.own(context.run):
        avoidable = bad.node in context.clock.nodes and bad.node in dispatch.excluded_nodes(context.run, context.shape)
        # Once for each node, so that the run cannot loop.
        if avoidable and claims.take(context.run, f"leave-{bad.node}"):
            context.say(f"{bad.node} failed this run before; leaving it")
            return diagnose(bad.cause, node=bad.node)
    return None


def predecessor_was_cancelled(context: JobContext) -> bool:
    """A job that follows another starts whatever became of it, and scancel must never restart a run."""
    if not context.is_own_slurm_job:
        return False
    if not any(_precedes(job, context) for job in jobs.read_all(context.run)):
        return False
    for other in _other_training_jobs(context, with_accounts=True):
        vanished_before_it_started = other.slurm_state is None and not other.job.clocks
        if _precedes(other.job, context) and (other.was_cancelled or vanished_before_it_started):
            return True
    return False


def _has_shortened_limit(context: JobContext, row: QueueRow) -> bool:
    """A job that took a gap under time_min keeps that gap's length as its limit, however often it is requeued."""
    if "time-min" not in context.shape.sbatch or not context.spec.may_submit or row.preempted:
        return False
    allocation = row.allocation
    if not allocation.started_at or not allocation.ended_at:
        return False
    granted_s = allocation.ended_at - allocation.started_at
    asked_s = parse_duration_s(str(context.shape.sbatch.get("time") or "1000-0"))
    return granted_s < asked_s - 60


def _trains_same_launch(job: jobs.Job, context: JobContext) -> bool:
    return job.submission.step is None and job.submission.launch == context.launch


def _precedes(job: jobs.Job, context: JobContext) -> bool:
    return _trains_same_launch(job, context) and job.submission.submitted_at < context.submission.submitted_at


def _follows(job: jobs.Job, context: JobContext) -> bool:
    return _trains_same_launch(job, context) and job.submission.submitted_at > context.submission.submitted_at


def _other_training_jobs(context: JobContext, *, with_accounts: bool = False) -> list[JobState]:
    from jobctl.core.reconcile.observe import observe  # slow to import

    (run_state,) = observe([context.run], with_accounts=with_accounts)
    return [run_state.job_states[job.key] for job in run_state.facts.training_jobs if job.key != context.submission.key]


def _has_live_successor(context: JobContext) -> bool:
    if not any(_follows(job, context) for job in jobs.read_all(context.run)):  # no need to ask SLURM
        return False
    return any(other.phase != OVER and _follows(other.job, context) for other in _other_training_jobs(context))


def _ensure_successor(context: JobContext) -> bool:
    """Queues a job to follow this one, unless there is one. False while SLURM's silence prevents it."""
    assert context.allocation is not None
    if _has_live_successor(context):
        return True
    if not context.spec.may_submit:
        context.say("this is the last job of the chain; after it, `jobctl resume` queues another")
        return True
    key = jobs.next_key(jobs.read_all(context.run), None)
    options: Options = {}
    memory_mb = _memory_wanted_mb(context)
    if memory_mb:
        options["mem"] = f"{memory_mb}M"
    try:
        successor = dispatch.submit(
            context.run, context.launch, context.spec, key, after=[context.allocation.job_id], options=options
        )
        if successor:
            context.say(f"job {successor.job_id} is queued to follow this one")
    except SchedulerError as error:
        context.say(f"could not queue a job to follow this one: {error}")
        if isinstance(error, Refused) and error.is_about_count:  # whichever job of the user's ends next will try
            backlog.add(context.run)
        return not submitting.is_silence(str(error))
    return True
