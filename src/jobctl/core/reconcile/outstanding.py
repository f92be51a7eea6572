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
from jobctl.core.state.job_state import OVER, WAITING
from jobctl.core.state.run_state import RunState
from jobctl.core.store import backlog, checkpoints, claims, evaluations, groups, jobs
from jobctl.core.store import spec as specs
from jobctl.core.store.evaluations import Setback
from jobctl.core.store.groups import Campaign
from jobctl.core.store.jobs import Submission
from jobctl.core.store.run import Run, current_user
from jobctl.core.store.spec import JobSpec, Options


def reconcile(run: Run, *, in_job: bool = False) -> RunState:
    """Safe to call at any time, from any number of processes."""
    run_state = observe_one(run)
    if run.identity.user != current_user():
        return run_state
    changed = held_up = False
    try:
        if not run_state.facts.damage:
            leftover_copies.deliver(run_state)
            _tend_checkpoints(run_state)
            changed = _cancel_idle_jobs(run_state)
            changed |= dispatch.release_failed_launches(run, run_state.live_jobs)
            changed |= _submit_evaluations(run_state, in_job)
        if (
            run_state.training.needs_new_job
            and _may_submit(run_state, in_job)
            and not run_state.facts.spec.missing_secrets()
        ):
            changed = True
            dispatch.submit_training(run_state)
        if run.group_id and not (in_job and run_state.training.state == "running") and (group := groups.of(run)):
            changed = changed or not run_state.facts.jobs
            advance(group, in_job=in_job)
    except SchedulerError as error:  # the next to come here tries again
        changed, held_up = True, isinstance(error, Unanswered) or submitting.is_silence(str(error))
    return replace(observe_one(run) if changed else run_state, held_up=held_up)


def _tend_checkpoints(run_state: RunState) -> None:
    _point_to_checkpoints(run_state)
    put_best_in_model_folder(run_state)
    _prune(run_state)


def _may_submit(run_state: RunState, in_job: bool) -> bool:
    spec = run_state.facts.spec
    return not run_state.outage and (spec.may_submit or not in_job) and dispatch.reaches(spec)


def advance(group: Campaign, *, in_job: bool) -> None:
    """Starts those of its runs whose turn has come. One that the queue has no room for goes into the backlog."""
    if group.identity.kind == groups.PIPELINE:
        pipelines.advance(group, in_job=in_job)
    else:
        arrays.advance(group, in_job=in_job)


def submit_evaluation(run_state: RunState, step: int, left_gpu_hours: float = math.inf) -> Setback | None:
    """A refusal is recorded with the evaluation and returned, never raised."""
    run, key, amendment = run_state.facts.run, next_evaluation_key(run_state, step), _stored(run_state, step).amendment
    spec = _spec_for(run_state, step)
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
                dispatch.submit(
                    run, run_state.facts.launch, spec, key, step=step, amendment=amendment, options=shortened
                )
            return None
        except Refused as refusal:
            reason = "refused: " + " ".join(refusal.words.replace("sbatch: error: ", "").split())
            temporary = refusal.temporary
    setback = Setback(reason, key, refused=True, temporary=temporary)
    evaluations.write_setback(run, step, setback)
    return setback


def next_evaluation_key(run_state: RunState, step: int) -> str:
    """Only tries that are over count, so that processes which race for one evaluation claim the same key."""
    over, stored = [each.job for each in run_state.job_states.values() if each.phase == OVER], _stored(run_state, step)
    taker_has_ended = any(job.key == stored.taken_by for job in over)
    if stored.job_key and (taker_has_ended or stored.has_given_up):
        return jobs.next_key(over, step, jobs.number_of(stored.job_key) + 1)
    return jobs.next_key(over, step)


def take_waiting(run: Run, job: Submission, most: int) -> dict[int, str]:
    """Gives a job that has started some evaluations which have none. Returns the key of each step's try."""
    run_state, taken = observe_one(run), dict[int, str]()
    for step in run_state.evaluations.unsubmitted:
        key = next_evaluation_key(run_state, step)
        if len(taken) < most and _stored(run_state, step).amendment == job.amendment and claims.take(run, key):
            evaluations.hand_over(run, step, key, job.key)
            taken[step] = key
    return taken


def _stored(run_state: RunState, step: int) -> evaluations.Evaluation:
    return next((each for each in run_state.facts.evaluations if each.step == step), evaluations.Evaluation(step))


def _spec_for(run_state: RunState, step: int) -> JobSpec:
    amendment = _stored(run_state, step).amendment
    return specs.read(run_state.facts.run, run_state.facts.launch, amendment) if amendment else run_state.facts.spec


def _needing_a_job(run_state: RunState) -> list[int]:
    """Less those that a job which is waiting, or one submitted with them, will take when it starts."""
    room, steps = Counter[int](), []
    queued = [each.job.submission for each in run_state.live_jobs if not each.job.stays and not each.job.collects]
    for step in run_state.evaluations.unsubmitted:
        amendment, rule = _stored(run_state, step).amendment, _spec_for(run_state, step).evaluating
        spare = rule.checkpoints_per_job - 1 if rule else 0
        if amendment not in room:
            room[amendment] = spare * sum(job.step is not None and job.amendment == amendment for job in queued)
        if room[amendment] == 0:
            steps.append(step)
        room[amendment] = room[amendment] - 1 if room[amendment] else spare
    return steps


def _submit_evaluations(run_state: RunState, in_job: bool) -> bool:
    """Raises SchedulerError where SLURM's silence keeps one back."""
    run, steps = run_state.facts.run, _needing_a_job(run_state)
    if steps and run_state.outage:
        raise SchedulerError(run_state.outage)
    if steps and not _may_submit(run_state, in_job):
        return False
    if run.identity.origin.get("stage") and any(job.job.collects for job in run_state.live_jobs):
        return False  # the next stage is queued behind those
    spec = run_state.facts.spec
    left = (
        (spec.budget_gpu_hours or math.inf)
        - budget.spent_gpu_hours(run_state)
        - budget.held_by_jobs_gpu_hours(run_state)
    )
    for step in steps:
        # What the user has asked for since is theirs to pay.
        if (
            setback := submit_evaluation(run_state, step, math.inf if _stored(run_state, step).amendment else left)
        ) and setback.temporary:
            backlog.add(run)
            if submitting.is_silence(setback.reason):
                raise SchedulerError(setback.reason)
            return True  # the rest would meet the same limit
        left -= budget.at_its_limit_gpu_hours(spec.eval)
    backlog.remove(run)
    return bool(steps)


def _cancel_idle_jobs(run_state: RunState) -> bool:
    """Evaluations that were replaced, and the rest of a chain once training has ended."""
    waiting = [job for job in run_state.live_jobs if job.phase == WAITING]
    idle = [job for job in waiting if _was_replaced(run_state, job.job)]
    if run_state.has_ended:
        idle += [job for job in waiting if job.job.submission.step is None]
        idle += [job for job in waiting if job.job.collects and not run_state.evaluations.unsubmitted]
    with passing_over(SchedulerError):  # such a job exits at once if it does start
        dispatch.cancel(idle)
    return bool(idle)


def _was_replaced(run_state: RunState, job: jobs.Job) -> bool:
    """SLURM may requeue a preempted evaluation after its supervisor has queued another."""
    step = job.submission.step
    if step is None or job.collects or not job.stays:
        return False
    stored = _stored(run_state, step)
    has_other_steps = any(each.taken_by == job.key and not each.is_done for each in run_state.facts.evaluations)
    return stored.job_key != job.key and not has_other_steps


def _point_to_checkpoints(run_state: RunState) -> None:
    steps = [each.step for each in run_state.facts.checkpoints]
    with passing_over(OSError):  # not every file system has links
        checkpoints.point(run_state.facts.run, "best", run_state.best_step if run_state.best_step in steps else None)
        checkpoints.point(run_state.facts.run, "latest", max(steps, default=None))


def _prune(run_state: RunState) -> None:
    run = run_state.facts.run
    for checkpoint in retention.rotated_out(run_state, checkpoints.latest_resumable(run)):
        if not checkpoint.milestone:
            checkpoints.discard(checkpoints.path(run, checkpoint.step))
        elif checkpoint.resumable:
            checkpoints.keep_weights_only(run, checkpoint)
