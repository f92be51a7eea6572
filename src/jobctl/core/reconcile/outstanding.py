"""reconcile(run): submits missing evaluations, cancels jobs that have no work left, and prunes checkpoints."""

import math
from dataclasses import replace

from jobctl.core.backends import submitting
from jobctl.core.backends.submitting import Refused, Unanswered
from jobctl.core.debug_log import passing_over
from jobctl.core.errors import SchedulerError
from jobctl.core.reconcile import arrays, dispatch, leftover_copies, pipelines
from jobctl.core.reconcile.best_model import put_best_in_model_folder
from jobctl.core.reconcile.observe import observe_one
from jobctl.core.state import budget, retention
from jobctl.core.state.job_state import OVER, WAITING, JobState
from jobctl.core.state.run_state import RunState
from jobctl.core.store import backlog, checkpoints, claims, evaluations, groups, jobs
from jobctl.core.store import spec as specs
from jobctl.core.store.evaluations import Setback
from jobctl.core.store.groups import GroupDir
from jobctl.core.store.jobs import Submission
from jobctl.core.store.run import Run, current_user
from jobctl.core.store.spec import JobSpec, Options


def reconcile(run: Run, *, in_job: bool = False) -> RunState:
    """Does what the run still needs. Safe to call at any time, from any number of processes."""
    run_state = observe_one(run)
    if run.identity.user != current_user():
        return run_state
    try:
        has_changed = _do_outstanding(run_state, in_job)
    except SchedulerError as error:  # the next to come here tries again
        is_held_up = isinstance(error, Unanswered) or submitting.is_silence(str(error))
        return replace(observe_one(run), held_up=is_held_up)
    if has_changed:
        run_state = observe_one(run)
    # The run stays in the backlog until it has a job, so that any job which ends meanwhile tries for it.
    if not _needs_a_job(run_state):
        backlog.remove(run)
    return run_state


def _needs_a_job(run_state: RunState) -> bool:
    """Whether its training or an evaluation has no job to go on in."""
    if run_state.facts.damage:
        return False
    if _steps_needing_a_job(run_state):
        return True
    if any(job_state.is_unanswered for job_state in run_state.live_jobs):  # sbatch may yet refuse it
        return True
    if run_state.has_ended:
        return False
    return not any(_will_train(job_state) for job_state in run_state.live_jobs)


def _will_train(job_state: JobState) -> bool:
    if not job_state.job.is_training:
        return False
    return job_state.phase == WAITING or not job_state.job.supervisor_has_ended


def _do_outstanding(run_state: RunState, in_job: bool) -> bool:
    """Returns whether the run's jobs may have changed."""
    facts = run_state.facts
    has_changed = False
    if not facts.damage:
        leftover_copies.deliver(run_state)
        _tend_checkpoints(run_state)
        has_changed |= _cancel_idle_jobs(run_state)
        has_changed |= dispatch.release_failed_launches(facts.run, run_state.live_jobs)
        has_changed |= _submit_evaluations(run_state, in_job)
    if run_state.training.needs_new_job and _may_submit(run_state, in_job) and not facts.spec.missing_secrets():
        dispatch.submit_training(run_state)
        has_changed = True
    if in_job and run_state.training.state == "running":
        return has_changed  # it has made no room for another run of its group
    group = groups.group_of(facts.run)
    if group:
        advance(group, in_job=in_job)
        has_changed |= not facts.jobs  # its turn may have come
    return has_changed


def _tend_checkpoints(run_state: RunState) -> None:
    _point_to_checkpoints(run_state)
    put_best_in_model_folder(run_state)
    _prune(run_state)


def _may_submit(run_state: RunState, in_job: bool) -> bool:
    spec = run_state.facts.spec
    if run_state.outage or (in_job and not spec.may_submit):
        return False
    return dispatch.reaches(spec)


def advance(group: GroupDir, *, in_job: bool) -> None:
    """Starts those of its runs whose turn has come. One that the queue has no room for goes into the backlog."""
    if group.identity.kind == groups.PIPELINE:
        pipelines.advance(group, in_job=in_job)
    else:
        arrays.advance(group, in_job=in_job)


def submit_evaluation(run_state: RunState, step: int, left_gpu_hours: float = math.inf) -> Setback | None:
    """Queues a job for the step. A refusal is recorded with the evaluation and returned, never raised."""
    key = next_evaluation_key(run_state, step)
    setback = _try_to_submit(run_state, step, key, left_gpu_hours)
    if setback:
        evaluations.write_setback(run_state.facts.run, step, setback)
    return setback


def _try_to_submit(run_state: RunState, step: int, key: str, left_gpu_hours: float) -> Setback | None:
    facts = run_state.facts
    spec = _spec_for(run_state, step)
    missing_secrets = spec.missing_secrets()
    if missing_secrets:
        reason = f"it needs {', '.join(missing_secrets)}, which is not set here"
        return Setback(reason, key, refused=True, temporary=True)
    options: Options = {}
    minutes = _minutes_within_budget(spec, left_gpu_hours)
    if minutes == 0:
        return Setback("the budget has no room for it", key, refused=True, temporary=False)
    if minutes is not None:
        options["time"] = str(minutes)
    amendment = facts.evaluation_at(step).amendment
    try:
        # Unanswered, it counts as waiting until it shows up or its claim is abandoned.
        with passing_over(Unanswered):
            dispatch.submit(facts.run, facts.launch, spec, key, step=step, amendment=amendment, options=options)
    except Refused as refusal:
        words = refusal.words.replace("sbatch: error: ", "").split()
        return Setback(f"refused: {' '.join(words)}", key, refused=True, temporary=refusal.temporary)
    return None


def _minutes_within_budget(spec: JobSpec, left_gpu_hours: float) -> int | None:
    """A shorter time limit for an evaluation job. None if the budget has room for the whole one."""
    most_gpu_hours = budget.at_its_limit_gpu_hours(spec.eval)
    if spec.eval is None or most_gpu_hours == 0 or most_gpu_hours <= left_gpu_hours:
        return None
    return max(0, int(60 * left_gpu_hours / spec.eval.charged_gpus))


def next_evaluation_key(run_state: RunState, step: int) -> str:
    """Only tries that are over count, so that processes which race for one evaluation claim the same key."""
    ended_jobs = [job_state.job for job_state in run_state.job_states.values() if job_state.phase == OVER]
    stored = run_state.facts.evaluation_at(step)
    taker_has_ended = any(job.key == stored.taken_by for job in ended_jobs)
    if stored.job_key and (taker_has_ended or stored.has_given_up):
        return jobs.next_key(ended_jobs, step, at_least=jobs.number_of(stored.job_key) + 1)
    return jobs.next_key(ended_jobs, step)


def take_waiting(run: Run, job: Submission, most: int) -> dict[int, str]:
    """Gives a job that has started some evaluations which have none. Returns the key of each step's try."""
    run_state = observe_one(run)
    key_by_step: dict[int, str] = {}
    for step in run_state.evaluations.unsubmitted:
        if len(key_by_step) >= most:
            break
        if run_state.facts.evaluation_at(step).amendment != job.amendment:
            continue
        key = next_evaluation_key(run_state, step)
        if claims.take(run, key):
            evaluations.hand_over(run, step, key, job.key)
            key_by_step[step] = key
    return key_by_step


def _spec_for(run_state: RunState, step: int) -> JobSpec:
    facts = run_state.facts
    amendment = facts.evaluation_at(step).amendment
    if amendment:
        return specs.read(facts.run, facts.launch, amendment)
    return facts.spec


def _steps_needing_a_job(run_state: RunState) -> list[int]:
    """The unsubmitted steps, less those that a waiting job, or one submitted with them, will take when it starts."""
    free_places: dict[int, int] = {}  # by amendment
    steps = []
    for step in run_state.evaluations.unsubmitted:
        amendment = run_state.facts.evaluation_at(step).amendment
        evaluating = _spec_for(run_state, step).evaluating
        extra_places_per_job = 0
        if evaluating:
            extra_places_per_job = evaluating.checkpoints_per_job - 1
        if amendment not in free_places:
            free_places[amendment] = extra_places_per_job * _count_unstarted_jobs(run_state, amendment)
        if free_places[amendment]:
            free_places[amendment] -= 1
        else:
            steps.append(step)
            free_places[amendment] = extra_places_per_job
    return steps


def _count_unstarted_jobs(run_state: RunState, amendment: int) -> int:
    """Of the jobs that were queued for one step of this amendment."""
    count = 0
    for job_state in run_state.live_jobs:
        job = job_state.job
        is_for_one_step = not job.is_training and not job.collects
        if is_for_one_step and not job.clocks and job.submission.amendment == amendment:
            count += 1
    return count


def _submit_evaluations(run_state: RunState, in_job: bool) -> bool:
    """Returns whether it tried any. Raises SchedulerError where SLURM's silence keeps one back."""
    run = run_state.facts.run
    steps = _steps_needing_a_job(run_state)
    if steps and run_state.outage:
        raise SchedulerError(run_state.outage)
    if steps and not _may_submit(run_state, in_job):
        return False
    if run.identity.origin.get("stage") and any(job_state.job.collects for job_state in run_state.live_jobs):
        return False  # the next stage is queued behind those
    left_gpu_hours = budget.left_for_new_jobs_gpu_hours(run_state)
    for step in steps:
        if run_state.facts.evaluation_at(step).amendment:  # what the user has asked for since is theirs to pay
            setback = submit_evaluation(run_state, step)
        else:
            setback = submit_evaluation(run_state, step, left_gpu_hours)
        if setback and setback.temporary:
            backlog.add(run)
            if submitting.is_silence(setback.reason):
                raise SchedulerError(setback.reason)
            return True  # the rest would meet the same limit
        left_gpu_hours -= budget.at_its_limit_gpu_hours(run_state.facts.spec.eval)
    return bool(steps)


def _cancel_idle_jobs(run_state: RunState) -> bool:
    """Cancels replaced evaluations, and the rest of a chain once training has ended. True if there were any."""
    waiting = [job for job in run_state.live_jobs if job.phase == WAITING]
    idle = [job for job in waiting if _was_replaced(run_state, job.job)]
    if run_state.has_ended:
        idle += [job for job in waiting if job.job.is_training]
        idle += [job for job in waiting if job.job.collects and not run_state.evaluations.unsubmitted]
    with passing_over(SchedulerError):  # such a job exits at once if it does start
        dispatch.cancel(idle)
    return bool(idle)


def _was_replaced(run_state: RunState, job: jobs.Job) -> bool:
    """SLURM may requeue a preempted evaluation after its supervisor has queued another."""
    step = job.submission.step
    if step is None or job.collects or not job.clocks:
        return False
    facts = run_state.facts
    has_other_steps = any(other.taken_by == job.key and not other.is_done for other in facts.evaluations)
    return facts.evaluation_at(step).job_key != job.key and not has_other_steps


def _point_to_checkpoints(run_state: RunState) -> None:
    steps = [checkpoint.step for checkpoint in checkpoints.with_model(run_state.facts.checkpoints)]
    best_step = run_state.best_step
    if best_step not in steps:
        best_step = None
    with passing_over(OSError):  # not every file system has links
        checkpoints.point_to_best(run_state.facts.run, best_step)
        checkpoints.point_to_latest(run_state.facts.run, max(steps, default=None))


def _prune(run_state: RunState) -> None:
    run = run_state.facts.run
    for checkpoint in retention.rotated_out(run_state, checkpoints.latest_resumable(run)):
        if not checkpoint.milestone:
            checkpoints.discard(checkpoints.path(run, checkpoint.step))
        elif checkpoint.resumable:
            checkpoints.keep_weights_only(run, checkpoint)
