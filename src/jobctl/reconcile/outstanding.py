"""reconcile(run): submits missing evaluations, cancels jobs that have no work left, and prunes checkpoints."""

import contextlib
import math
from collections import Counter

from jobctl.errors import SchedulerError
from jobctl.reconcile import arrays, dispatch, pipelines
from jobctl.reconcile.best_model import put_best_in_model_folder
from jobctl.reconcile.observe import observe_one
from jobctl.runs import backlog, checkpoints, claims, evaluations, groups, jobs
from jobctl.runs import spec as specs
from jobctl.runs.evaluations import Setback
from jobctl.runs.groups import Campaign
from jobctl.runs.jobs import Submission
from jobctl.runs.run import Run, current_user
from jobctl.runs.spec import JobSpec, Options
from jobctl.scheduler.submitting import Refused, Unanswered
from jobctl.state import budget, retention
from jobctl.state.standing import OVER, WAITING
from jobctl.state.training import ACTIVE
from jobctl.state.view import View


def reconcile(run: Run, *, in_job: bool = False) -> View:
    """Safe to call at any time, from any number of processes."""
    view = observe_one(run)
    if run.identity.user != current_user():
        return view
    changed = _submit_evaluations(view, in_job) | _cancel_idle_jobs(view)
    _point_to_checkpoints(view)
    put_best_in_model_folder(view)
    _prune(view)
    if run.group_id and not (in_job and view.training.state == "running") and (group := groups.of(run)):
        with contextlib.suppress(SchedulerError):  # the next to come here tries again
            advance(group, in_job=in_job)
        changed = changed or not view.facts.jobs
    return observe_one(run) if changed else view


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
        shortened["time"] = str(max(0, int(60 * left_gpu_hours / spec.eval.gpus)))  # in minutes
    if missing := spec.missing_secrets():
        reason, temporary = f"it needs {', '.join(missing)}, which is not set here", True
    elif shortened.get("time") == "0":
        reason, temporary = "the budget has no room for it", False
    else:
        try:
            # Unanswered, it counts as waiting until it shows up or its claim is abandoned.
            with contextlib.suppress(Unanswered):
                dispatch.submit(run, view.facts.launch, spec, key, step=step, amendment=amendment, options=shortened)
            return None
        except Refused as refusal:
            reason = "refused: " + " ".join(refusal.words.replace("sbatch: error: ", "").split())
            temporary = refusal.temporary
    setback = Setback(reason, key, refused=True, temporary=temporary)
    evaluations.write_setback(run, step, setback)
    return setback


def next_evaluation_key(view: View, step: int) -> str:
    """Only jobs that are over count, so that processes which race for one evaluation claim the same key."""
    over, stored = [each.job for each in view.standings.values() if each.phase == OVER], _stored(view, step)
    was_taken = stored.job_key and any(job.key == stored.taken_by for job in over)
    return jobs.next_key(over, step, jobs.number_of(stored.job_key or "") + 1 if was_taken else 1)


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
    run, steps = view.facts.run, _needing_a_job(view)
    if view.outage or (in_job and not view.facts.spec.may_submit):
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
            return True  # the rest would meet the same limit
        left -= budget.at_its_limit_gpu_hours(spec.eval)
    backlog.remove(run)
    return bool(steps)


def _cancel_idle_jobs(view: View) -> bool:
    """The rest of a chain, once training has ended."""
    if view.training.state in ACTIVE:
        return False
    idle = [job for job in view.live_jobs if job.job.submission.step is None and job.phase == WAITING]
    if not view.evaluations.unsubmitted:
        idle += [job for job in view.live_jobs if job.job.collects and job.phase == WAITING]
    with contextlib.suppress(SchedulerError):  # such a job exits at once if it does start
        dispatch.cancel(idle)
    return bool(idle)


def _point_to_checkpoints(view: View) -> None:
    steps = [each.step for each in view.facts.checkpoints]
    with contextlib.suppress(OSError):  # not every file system has links
        checkpoints.point(view.facts.run, "best", view.best_step if view.best_step in steps else None)
        checkpoints.point(view.facts.run, "latest", max(steps, default=None))


def _prune(view: View) -> None:
    run, saved = view.facts.run, view.facts.checkpoints
    resumable = checkpoints.latest_resumable(run)
    needed = {*view.evaluations.outstanding, *filter(None, [view.best_step, resumable.step if resumable else None])}
    limit = view.facts.spec.saving.limit or (saved[-1].limit if saved else None)
    for checkpoint in retention.surplus(saved, limit, needed):
        if not checkpoint.milestone:
            if checkpoint.evaluate:  # so that an evaluation which never ran stays on the record
                run.evaluation_dir(checkpoint.step).mkdir(parents=True, exist_ok=True)
            checkpoints.discard(checkpoints.path(run, checkpoint.step))
        elif checkpoint.resumable:
            checkpoints.keep_weights_only(run, checkpoint)
