"""reconcile(run): submits missing evaluations, cancels jobs that have no work left, and prunes checkpoints."""

import contextlib
import os

from jobctl.errors import SchedulerError
from jobctl.reconcile import dispatch
from jobctl.reconcile.observe import observe_one
from jobctl.runs import checkpoints, evaluations, jobs
from jobctl.runs.evaluations import Setback
from jobctl.runs.run import Run, current_user
from jobctl.scheduler.submitting import Refused, Unanswered
from jobctl.state import retention
from jobctl.state.standing import WAITING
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


def submit_evaluation(view: View, step: int) -> bool:
    """Whether there is a job for it now. A refusal is recorded with the evaluation, never raised."""
    run, spec = view.facts.run, view.facts.spec
    if missing := spec.missing_secrets():
        reason = f"{', '.join(missing)} must be set where `jobctl eval` submits it"
        evaluations.write_setback(run, step, Setback(reason, temporary=view.training.state in ACTIVE))
        return False
    try:
        submitted = dispatch.submit(run, view.facts.launch, spec, jobs.next_key(view.facts.jobs, step), step=step)
    except Refused as refusal:
        reason = " ".join(refusal.words.replace("sbatch: error: ", "").split())
        evaluations.write_setback(run, step, Setback(f"refused: {reason}", temporary=refusal.temporary))
        return False
    except Unanswered:  # it counts as waiting, until it shows up or its claim is abandoned
        submitted = None
    else:
        if submitted is None:
            return True
    evaluations.clear_setback(run, step)
    return True


def _submit_evaluations(view: View, in_job: bool) -> bool:
    steps = view.evaluations.unsubmitted
    if view.outage or not steps or (in_job and not view.facts.spec.may_submit and "SLURM_JOB_ID" in os.environ):
        return False
    for step in steps:
        if not submit_evaluation(view, step):
            setback = evaluations.read(view.facts.run, step).setback
            if setback and setback.temporary:  # the rest would meet the same limit
                break
    return True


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
    # The newest that this view knows stays too: a newer one may be the first of another history.
    known = [each.step for each in view.facts.checkpoints if each.resumable][-1:]
    needed = {*view.evaluations.outstanding, *known, view.best_step or 0, resumable.step if resumable else 0}
    for checkpoint in retention.surplus(view.facts.checkpoints, view.facts.spec.saving.limit, needed):
        if not checkpoint.milestone:
            if checkpoint.evaluate:  # so that an evaluation which never ran stays on the record
                run.evaluation_dir(checkpoint.step).mkdir(parents=True, exist_ok=True)
            checkpoints.discard(checkpoints.path(run, checkpoint.step))
        elif checkpoint.resumable:
            checkpoints.keep_weights_only(run, checkpoint)
