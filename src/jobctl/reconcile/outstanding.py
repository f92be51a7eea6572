"""reconcile(run): submits missing evaluations, cancels jobs that have no work left, and prunes checkpoints."""

import contextlib

from jobctl.errors import SchedulerError
from jobctl.reconcile import dispatch
from jobctl.reconcile.observe import observe_one
from jobctl.runs import backlog, checkpoints, evaluations, jobs
from jobctl.runs.evaluations import Setback
from jobctl.runs.run import Run, current_user
from jobctl.scheduler.submitting import Refused, Unanswered
from jobctl.state import retention
from jobctl.state.standing import OVER, WAITING
from jobctl.state.training import ACTIVE
from jobctl.state.view import View


def reconcile(run: Run, *, in_job: bool = False) -> View:
    """Safe to call at any time, from any number of processes."""
    view = observe_one(run)
    if run.identity.user != current_user():
        return view
    changed = _submit_evaluations(view, in_job) | _cancel_idle_jobs(view)
    _prune(view)
    return observe_one(run) if changed else view


def submit_evaluation(view: View, step: int) -> Setback | None:
    """A refusal is recorded with the evaluation and returned, never raised."""
    run, spec, key = view.facts.run, view.facts.spec, next_evaluation_key(view, step)
    if missing := spec.missing_secrets():
        reason, temporary = f"it needs {', '.join(missing)}, which is not set here", True
    else:
        try:
            # Unanswered, it counts as waiting until it shows up or its claim is abandoned.
            with contextlib.suppress(Unanswered):
                dispatch.submit(run, view.facts.launch, spec, key, step=step)
            return None
        except Refused as refusal:
            reason = "refused: " + " ".join(refusal.words.replace("sbatch: error: ", "").split())
            temporary = refusal.temporary
    setback = Setback(reason, key, refused=True, temporary=temporary)
    evaluations.write_setback(run, step, setback)
    return setback


def next_evaluation_key(view: View, step: int) -> str:
    """Only jobs that are over count, so that processes which race for one evaluation claim the same key."""
    return jobs.next_key([each.job for each in view.standings.values() if each.phase == OVER], step)


def _submit_evaluations(view: View, in_job: bool) -> bool:
    run, steps = view.facts.run, view.evaluations.unsubmitted
    if view.outage or (in_job and not view.facts.spec.may_submit):
        return False
    for step in steps:
        if (setback := submit_evaluation(view, step)) and setback.temporary:
            backlog.add(run)
            return True  # the rest would meet the same limit
    backlog.remove(run)
    return bool(steps)


def _cancel_idle_jobs(view: View) -> bool:
    """The rest of a chain, once training has ended."""
    if view.training.state in ACTIVE:
        return False
    idle = [job for job in view.live_jobs if job.job.submission.step is None and job.phase == WAITING]
    with contextlib.suppress(SchedulerError):  # such a job exits at once if it does start
        dispatch.cancel(idle)
    return bool(idle)


def _prune(view: View) -> None:
    run = view.facts.run
    resumable = checkpoints.latest_resumable(run)
    needed = {*view.evaluations.outstanding, view.best_step or 0, resumable.step if resumable else 0}
    for checkpoint in retention.surplus(view.facts.checkpoints, view.facts.spec.saving.limit, needed):
        if not checkpoint.milestone:
            if checkpoint.evaluate:  # so that an evaluation which never ran stays on the record
                run.evaluation_dir(checkpoint.step).mkdir(parents=True, exist_ok=True)
            checkpoints.discard(checkpoints.path(run, checkpoint.step))
        elif checkpoint.resumable:
            checkpoints.keep_weights_only(run, checkpoint)
