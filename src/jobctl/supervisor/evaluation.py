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
from jobctl.supervisor import crew as crews
from jobctl.supervisor import decision, fault, inputs, succession
from jobctl.supervisor.decision import Decision, Next
from jobctl.supervisor.post import Post
from jobctl.supervisor.watch import Watch

_MARGIN = 1.5


def await_turn(post: Post) -> None:
    """Local evaluations share one machine, so they run one after another."""
    earlier = [job.submission for job in jobs.read_all(post.run) if job.submission.step is not None]
    earlier = [each for each in earlier if each.submitted_at < post.submission.submitted_at]
    while any(local.is_alive(each) for each in earlier) and not post.terminated_by:
        time.sleep(0.25)


def take_on(post: Post, step: int) -> dict[int, str]:
    """The steps of this job, with the key of each one's try."""
    own_key, rule = post.submission.key, post.spec.evaluating
    # Those that it took before it was requeued, or its supervisor was killed.
    tries = {each.step: str(each.job_key) for each in evaluations.read_all(post.run) if each.taken_by == own_key}
    if step == jobs.ANY_STEP:
        return tries
    tries = {step: own_key} | tries
    if rule and rule.checkpoints_per_job > len(tries) and not post.terminated_by:
        tries |= take_waiting(post.run, post.submission, rule.checkpoints_per_job - len(tries))
    return tries


def supervise(post: Post, tries: dict[int, str]) -> bool:
    """Whether each has a result."""
    done = [_evaluate(post, each, key) for each, key in tries.items()]
    return all(done) and (post.submission.step != jobs.ANY_STEP or _collect(post))


def in_place_of_training(post: Post) -> Decision:
    """For `evaluation.only`: the model becomes the checkpoint of step 0."""
    run = post.run
    checkpoints.link_weights(Path(post.spec.model["name"]), checkpoints.partial_path(run, 0))
    marker = Checkpoint(0, post.launch, post.shape.ranks, resumable=False, evaluate=True, last=True)
    files.write_json(checkpoints.partial_path(run, 0) / checkpoints.MARKER, marker)
    checkpoints.discard(checkpoints.path(run, 0))
    checkpoints.partial_path(run, 0).rename(checkpoints.path(run, 0))
    key = f"eval-0-{jobs.number_of(evaluations.read(run, 0).job_key or 'eval-0-0') + 1}"
    evaluations.hand_over(run, 0, key, post.submission.key)
    if _evaluate(post, 0, key):
        return Decision(Next.END, "completed")
    if post.terminated_by or post.cancel_requested:
        return Decision(Next.LEAVE, "interrupted")
    if post.stay.interrupted_by:
        return Decision(Next.LEAVE if post.is_guest else Next.MOVE, "interrupted", diagnose(post.stay.interrupted_by))
    setback = evaluations.read(run, 0).setback
    why = diagnose("unknown", setback.reason if setback else None, advice=f"read `jobctl logs {run.id} --eval 0`")
    return Decision(Next.END, "failed", why)


def _collect(post: Post) -> bool:
    """Takes one at a time, and leaves to the next job what would not end within the limit."""
    row, longest_s, succeeded = post.look(), 0.0, True
    ends_at = (row and row.allocation.ended_at) or math.inf
    while ends_at - time.time() > _MARGIN * longest_s:
        if post.terminated_by or post.cancel_requested or post.stay.interrupted_by:
            break
        began = time.monotonic()
        if not (taken := take_waiting(post.run, post.submission, 1)):
            break
        succeeded &= _evaluate(post, *taken.popitem())
        longest_s = max(longest_s, time.monotonic() - began)
    return succeeded


def _evaluate(post: Post, step: int, key: str) -> bool:
    """Whether the step has its result. A passing fault is met with another try: here, or else by a new job."""
    run, faults = post.run, 0
    while _is_wanted(post, step, key):
        if post.terminated_by or post.stay.interrupted_by:
            why = _interruption(post, evaluations.job_dir(run, step, key))
        else:
            why = _try(post, step, key)
        if why is None:
            break
        post.say(f"error [{why.cause}]: {why.summary}")
        faults += 1
        following = decision.after_evaluation(why, faults, jobs.number_of(key), post.spec.recovery)
        if following is Next.RESTART_HERE and not post.terminated_by:
            post.pause(decision.pause_s(why, faults))
            post.await_controller()
            continue
        goes_on = following is not Next.END
        if goes_on:
            post.stay.interrupted_by = why.cause
            if why.node and why.cause != "preempted":
                succession.avoid(post, [why.node], why.cause)
        evaluations.write_setback(run, step, Setback(why.summary, key, temporary=goes_on))
        break
    return evaluations.read(run, step).is_done


def _is_wanted(post: Post, step: int, key: str) -> bool:
    """The try's folder is gone if training went back to before this step."""
    stored = evaluations.read(post.run, step)
    return stored.job_key == key and not (stored.is_done or stored.has_given_up or post.cancel_requested)


def _try(post: Post, step: int, key: str) -> Diagnosis | None:
    """What went wrong, if anything did."""
    log_dir = evaluations.job_dir(post.run, step, key)
    if changed := inputs.why_not_to_evaluate(post):
        return changed
    variables = {"JOBCTL_EVAL_STEP": str(step), "JOBCTL_AMENDMENT": str(post.submission.amendment)}
    with crews.started(post, log_dir, variables) as crew:
        post.say(f"evaluating step {step} on {', '.join(post.stay.nodes)}")
        watch = Watch(post, crew, log_dir)
        watch.until_end()
    if not _is_wanted(post, step, key):
        return None
    row = post.look()
    if post.terminated_by or (row and (row.preempted or row.state != "RUNNING")):
        return _interruption(post, log_dir)
    return watch.hang or fault.explain(crew, log_dir, post.stay.nodes, post.run.dir)


def _interruption(post: Post, log_dir: Path) -> Diagnosis | None:
    """Why this job cannot go on. None if it was cancelled, or if SLURM has requeued it."""
    row = post.look()
    if post.here is None or (row and row.restarts > post.here.restart):
        return None
    if row and row.state == "RUNNING" and not post.terminated_by:
        return diagnose("preempted" if row.preempted else post.stay.interrupted_by or "unknown")
    noticed = {clue.cause for clue in first_cause.slurms_notices(log_dir / attempts.SUPERVISOR_LOG)}
    return decision.eviction(row, post.here.restart, noticed, [])
