"""reconcile(run): submits missing evaluations, cancels jobs that have no work left, and prunes checkpoints."""

import math
from collections import Counter
from dataclasses import replace

from jobctl.core.backends import submitting
from jobctl.core.backends.submitting import Refused, Unanswered
from jobctl.core.debug_log import passing_over
from jobctl.core.errors import SchedulerError
from jobctl.core.reconcile import arrays, dispatch, leftover_copies, pipelines
from jobctl.core.reconcile.best_model import put_best_in_model_folder
from jobctl.core.reconcile.observe import observe_one
from jobctl.core.state import budget, retention
from jobctl.core.state.standing import OVER, WAITING
from jobctl.core.state.view import View
from jobctl.core.store import backlog, checkpoints, claims, evaluations, groups, jobs
from jobctl.core.store import spec as specs
from jobctl.core.store.evaluations import Setback
from jobctl.core.store.groups import Campaign
from jobctl.core.store.jobs import Submission
from jobctl.core.store.run import Run, current_user
from jobctl.core.store.spec import JobSpec, Options


def reconcile(run: Run, *, in_job: bool = False) -> View:
    """Safe to call at any time, from any number of processes."""
    view = observe_one(run)
    if run.identity.user != current_user():
        return view
    changed = held_up = False
    try:
        if not view.facts.damage:
            leftover_copies.deliver(view)
            _tend_checkpoints(view)
            changed = _cancel_idle_jobs(view)
            changed |= dispatch.release_failed_launches(run, view.live_jobs)
            changed |= _submit_evaluations(view, in_job)
        if view.training.needs_new_job and _may_submit(view, in_job) and not view.facts.spec.missing_secrets():
            changed = True
            dispatch.submit_training(view)
        if run.group_id and not (in_job and view.training.state == "running") and (group := groups.of(run)):
            changed = changed or not view.facts.jobs
            advance(group, in_job=in_job)
    except SchedulerError as error:  # the next to come here tries again
        changed, held_up = True, isinstance(error, Unanswered) or submitting.is_silence(str(error))
    return replace(observe_one(run) if changed else view, held_up=held_up)


def _tend_checkpoints(view: View) -> None:
    _point_to_checkpoints(view)
    put_best_in_model_folder(view)
    _prune(view)


def _may_submit(view: View, in_job: bool) -> bool:
    spec = view.facts.spec
    return not view.outage and (spec.may_submit or not in_job) and dispatch.reaches(spec)


def advance(group: Campaign, *, in_job: bool) -> None:
    """Starts those of its runs whose turn has come. One that the queue has no room for goes into the backlog."""
    if group.identity.kind == groups.PIPELINE:
        pipelines.advance(group, in_job=in_job)
    else:
        arrays.advance(group, in_job=in_job)


def submit_evaluation(view: View, step: int, left_gpu_hours: float = math.inf) -> Setback | None:
    """A refusal is recorded with the evaluation and returned, never raised."""
    run, key, amendment = view.facts.run, next_evaluation_key(view, step), _stored(view, step).amendment
    spec = _spec_for(view, step)
    shortened: Options = {}
    if spec.eval and 0 < budget.at_its_limit_gpu_hours(spec.eval) > left_gpu_hours:
        shortened["time"] = str(max(0, int(60 * left_gpu_hours / spec.eval.charged_gpus)))  # in minutes
    if missing := spec.missing_secrets():
        reason, temporary = f"it needs {', '.join(missing)}, which is not set here", True
    elif shortened.get("time") == "0":
        reason, temporary = "the budget has no room for it", False
    else:
        try:
            # Unanswered, it counts as waiting until it shows up or its claim is abandoned.
            with passing_over(Unanswered):
                dispatch.submit(run, view.facts.launch, spec, key, step=step, amendment=amendment, options=shortened)
            return None
        except Refused as refusal:
            reason = "refused: " + " ".join(refusal.words.replace("sbatch: error: ", "").split())
            temporary = refusal.temporary
    setback = Setback(reason, key, refused=True, temporary=temporary)
    evaluations.write_setback(run, step, setback)
    return setback


def next_evaluation_key(view: View, step: int) -> str:
    """Only tries that are over count, so that processes which race for one evaluation claim the same key."""
    over, stored = [each.job for each in view.standings.values() if each.phase == OVER], _stored(view, step)
    taker_has_ended = any(job.key == stored.taken_by for job in over)
    if stored.job_key and (taker_has_ended or stored.has_given_up):
        return jobs.next_key(over, step, jobs.number_of(stored.job_key) + 1)
    return jobs.next_key(over, step)


def take_waiting(run: Run, job: Submission, most: int) -> dict[int, str]:
    """Gives a job that has started some evaluations which have none. Returns the key of each step's try."""
    view, taken = observe_one(run), dict[int, str]()
    for step in view.evaluations.unsubmitted:
        key = next_evaluation_key(view, step)
        if len(taken) < most and _stored(view, step).amendment == job.amendment and claims.take(run, key):
            evaluations.hand_over(run, step, key, job.key)
            taken[step] = key
    return taken


def _stored(view: View, step: int) -> evaluations.Evaluation:
    return next((each for each in view.facts.evaluations if each.step == step), evaluations.Evaluation(step))


def _spec_for(view: View, step: int) -> JobSpec:
    amendment = _stored(view, step).amendment
    return specs.read(view.facts.run, view.facts.launch, amendment) if amendment else view.facts.spec


def _needing_a_job(view: View) -> list[int]:
    """Less those that a job which is waiting, or one submitted with them, will take when it starts."""
    room, steps = Counter[int](), []
    queued = [each.job.submission for each in view.live_jobs if not each.job.stays and not each.job.collects]
    for step in view.evaluations.unsubmitted:
        amendment, rule = _stored(view, step).amendment, _spec_for(view, step).evaluating
        spare = rule.checkpoints_per_job - 1 if rule else 0
        if amendment not in room:
            room[amendment] = spare * sum(job.step is not None and job.amendment == amendment for job in queued)
        if room[amendment] == 0:
            steps.append(step)
        room[amendment] = room[amendment] - 1 if room[amendment] else spare
    return steps


def _submit_evaluations(view: View, in_job: bool) -> bool:
    """Raises SchedulerError where SLURM's silence keeps one back."""
    run, steps = view.facts.run, _needing_a_job(view)
    if steps and view.outage:
        raise SchedulerError(view.outage)
    if steps and not _may_submit(view, in_job):
        return False
    if run.identity.origin.get("stage") and any(job.job.collects for job in view.live_jobs):
        return False  # the next stage is queued behind those
    spec = view.facts.spec
    left = (spec.budget_gpu_hours or math.inf) - budget.spent_gpu_hours(view) - budget.held_by_jobs_gpu_hours(view)
    for step in steps:
        # What the user has asked for since is theirs to pay.
        if (
            setback := submit_evaluation(view, step, math.inf if _stored(view, step).amendment else left)
        ) and setback.temporary:
            backlog.add(run)
            if submitting.is_silence(setback.reason):
                raise SchedulerError(setback.reason)
            return True  # the rest would meet the same limit
        left -= budget.at_its_limit_gpu_hours(spec.eval)
    backlog.remove(run)
    return bool(steps)


def _cancel_idle_jobs(view: View) -> bool:
    """Evaluations that were replaced, and the rest of a chain once training has ended."""
    waiting = [job for job in view.live_jobs if job.phase == WAITING]
    idle = [job for job in waiting if _was_replaced(view, job.job)]
    if view.has_ended:
        idle += [job for job in waiting if job.job.submission.step is None]
        idle += [job for job in waiting if job.job.collects and not view.evaluations.unsubmitted]
    with passing_over(SchedulerError):  # such a job exits at once if it does start
        dispatch.cancel(idle)
    return bool(idle)


def _was_replaced(view: View, job: jobs.Job) -> bool:
    """SLURM may requeue a preempted evaluation after its supervisor has queued another."""
    step = job.submission.step
    if step is None or job.collects or not job.stays:
        return False
    stored = _stored(view, step)
    has_other_steps = any(each.taken_by == job.key and not each.is_done for each in view.facts.evaluations)
    return stored.job_key != job.key and not has_other_steps


def _point_to_checkpoints(view: View) -> None:
    steps = [each.step for each in view.facts.checkpoints]
    with passing_over(OSError):  # not every file system has links
        checkpoints.point(view.facts.run, "best", view.best_step if view.best_step in steps else None)
        checkpoints.point(view.facts.run, "latest", max(steps, default=None))


def _prune(view: View) -> None:
    run = view.facts.run
    for checkpoint in retention.rotated_out(view, checkpoints.latest_resumable(run)):
        if not checkpoint.milestone:
            checkpoints.discard(checkpoints.path(run, checkpoint.step))
        elif checkpoint.resumable:
            checkpoints.keep_weights_only(run, checkpoint)
