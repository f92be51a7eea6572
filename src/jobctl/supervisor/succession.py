"""Getting a run its next allocation: by requeueing where that is allowed, else by a job that follows."""

from jobctl.core.backends import control, submitting
from jobctl.core.backends.queries import QueueRow
from jobctl.core.backends.submitting import Refused
from jobctl.core.diagnosis.causes import diagnose
from jobctl.core.errors import SchedulerError
from jobctl.core.reconcile import dispatch
from jobctl.core.state.standing import OVER, Standing
from jobctl.core.store import backlog, bad_nodes, claims, jobs
from jobctl.core.store.attempts import Diagnosis
from jobctl.core.units import parse_duration_s
from jobctl.supervisor.post import GLANCE_S, Post


def prepare(post: Post, row: QueueRow | None) -> None:
    """Without requeueing, only a job that is already queued can take over when this node dies."""
    if row and not row.requeueable and not post.is_guest and not post.spec.mode:
        _ensure_successor(post)


def go_on(post: Post, why: Diagnosis, *, is_evicted: bool) -> bool:
    """Secures the next allocation, without asking sacct. False while SLURM's silence prevents that."""
    if post.here is None or post.is_guest:
        return True
    row = post.look(GLANCE_S)
    if row and row.restarts > post.here.restart:  # SLURM has requeued it
        return True
    if is_evicted or post.terminated_by or (row and row.state != "RUNNING"):
        was_cut_off = why.cause == "preempted" or (row is not None and row.reason == "TimeLimit")
        is_cancelled = row is not None and row.state == "CANCELLED"
        return _ensure_successor(post) if was_cut_off and not is_cancelled else True
    try:
        if _requeue(post, why, row or post.last_row):
            return True
    except SchedulerError as error:
        post.say(f"could not requeue: {error}")
        if submitting.is_silence(str(error)):
            return False
        row = post.look(GLANCE_S)
        if post.terminated_by or (row and row.state != "RUNNING"):
            return go_on(post, why, is_evicted=True)
    return _ensure_successor(post)


def _requeue(post: Post, why: Diagnosis, row: QueueRow | None) -> bool:
    """False where a new job must follow in its place."""
    assert post.here is not None
    if row is None or not row.requeueable or _was_cut_short(post, row):
        return False
    if why.cause == "preempted" and post.spec.may_submit and control.counts_preemptions():
        control.forbid_requeueing(post.here.job_id)
        return False
    post.say("requeueing the job")
    control.requeue(post.here.job_id, dispatch.excluded_nodes(post.run, post.shape))
    return True


def avoid(post: Post, nodes: list[str], cause: str) -> None:
    for node in nodes:
        post.say(f"later jobs will keep off {node}")
        bad_nodes.record(post.run, node, cause)


def pass_on_exclusions(post: Post, *, requeued: bool) -> None:
    """To this job if SLURM has requeued it, and to the jobs that follow it. SLURM would not."""
    if post.here and not post.is_guest and (nodes := dispatch.excluded_nodes(post.run, post.shape)):
        followers = [each.job_id for each in _other_training_jobs(post) if each.phase != OVER and each.row]
        for job_id in filter(None, [post.here.job_id if requeued else None, *followers]):
            control.keep_away(job_id, nodes)


def landed_on_bad_node(post: Post, row: QueueRow | None) -> Diagnosis | None:
    """A job that was already queued can start before it is told. Once for each node, so that it cannot loop."""
    if post.is_guest or row is None or not (row.requeueable or post.spec.may_submit):
        return None
    for fact in bad_nodes.own(post.run):
        avoidable = fact.node in post.stay.nodes and fact.node in dispatch.excluded_nodes(post.run, post.shape)
        if avoidable and claims.take(post.run, f"leave-{fact.node}"):
            post.say(f"{fact.node} failed this run before; leaving it")
            return diagnose(fact.cause, node=fact.node)
    return None


def predecessor_was_cancelled(post: Post) -> bool:
    """A job that follows another starts whatever became of it, and scancel must never restart a run."""
    if post.is_guest or post.here is None:
        return False
    if not any(_precedes(job, post) for job in jobs.read_all(post.run)):
        return False
    earlier = [each for each in _other_training_jobs(post, with_accounts=True) if _precedes(each.job, post)]
    return any(each.was_cancelled or (each.slurm_state is None and not each.job.stays) for each in earlier)


def _was_cut_short(post: Post, row: QueueRow) -> bool:
    """A job that took a gap under time_min keeps that gap's length as its limit, however often it is requeued."""
    asked, stay = post.shape.sbatch.get("time"), row.allocation
    if not ("time-min" in post.shape.sbatch and post.spec.may_submit and stay.started_at and stay.ended_at):
        return False
    return not row.preempted and stay.ended_at - stay.started_at < parse_duration_s(str(asked or "1000-0")) - 60


def _precedes(job: jobs.Job, post: Post) -> bool:
    other = job.submission
    return other.step is None and other.launch == post.launch and other.submitted_at < post.submission.submitted_at


def _follows(job: jobs.Job, post: Post) -> bool:
    other = job.submission
    return other.step is None and other.launch == post.launch and other.submitted_at > post.submission.submitted_at


def _other_training_jobs(post: Post, *, with_accounts: bool = False) -> list[Standing]:
    from jobctl.core.reconcile.observe import observe

    (view,) = observe([post.run], with_accounts=with_accounts)
    return [view.standings[job.key] for job in view.facts.training_jobs if job.key != post.submission.key]


def _ensure_successor(post: Post) -> bool:
    """False while SLURM's silence prevents it."""
    assert post.here is not None
    later = [job for job in jobs.read_all(post.run) if _follows(job, post)]
    if later and any(each.phase != OVER and _follows(each.job, post) for each in _other_training_jobs(post)):
        return True
    if not post.spec.may_submit:
        post.say("this is the last job of the chain; after it, `jobctl resume` queues another")
        return True
    key = jobs.next_key(jobs.read_all(post.run), None)
    try:
        if successor := dispatch.submit(post.run, post.launch, post.spec, key, after=[post.here.job_id]):
            post.say(f"job {successor.job_id} is queued to follow this one")
    except SchedulerError as error:
        post.say(f"could not queue a job to follow this one: {error}")
        if isinstance(error, Refused) and error.is_about_count:  # whichever job of the user's ends next will try
            backlog.add(post.run)
        return not submitting.is_silence(str(error))
    return True
