"""Going on with a run that has ended."""

import dataclasses
import time
from collections.abc import Sequence

from jobctl.api.locating import Reference, find_group, locate_own
from jobctl.api.submit import Submitted, equivalent_command
from jobctl.core.errors import SchedulerError, refuse
from jobctl.core.reconcile import pipelines
from jobctl.core.reconcile.observe import observe, observe_one
from jobctl.core.reconcile.outstanding import reconcile
from jobctl.core.state import budget
from jobctl.core.state.job_state import RUNNING
from jobctl.core.state.run_state import RunState
from jobctl.core.state.training import ACTIVE
from jobctl.core.store import generations, groups, turns
from jobctl.core.store.checkpoints import Checkpoint
from jobctl.core.store.groups import Campaign
from jobctl.core.store.run import Run
from jobctl.core.units import counted
from jobctl.login.submit import grants
from jobctl.login.submit.prepare import PreparedRun
from jobctl.login.submit.resume import prepare_resume, relaunch

_WINDING_UP_S = 60


def resume(
    run: Reference | None = None,
    overrides: Sequence[str] = (),
    *,
    from_step: int | None = None,
    new_code: bool = False,
    check: bool = True,
    cluster: str | None = None,
    command: Sequence[str] | None = None,
    force: bool = False,
) -> list[Submitted]:
    """Goes on with a run that has ended, from its last checkpoint and with its own snapshot unless told.

    The stages that it had held up follow again. Given a pipeline, it goes on with those where that broke off.
    """
    group = find_group(run, cluster)
    is_pipeline = group is not None and group.identity.kind == groups.PIPELINE
    named = _broken_stages(group) if group and is_pipeline else [locate_own(run, cluster)]
    options = {"from_step": from_step, "new_code": new_code, "cluster": cluster, "force": force}
    submitted = []
    for found in named:
        argv = command or equivalent_command("resume", found.id, overrides, **options)
        with turns.at_checkpoints(locate_own(found.dir, cluster)):
            run_state = _once_it_has_ended(found)
            prepared, checkpoint = prepare_resume(
                run_state, overrides, from_step=from_step, new_code=new_code, check=check, cluster=cluster, force=force
            )
            _check_means(run_state, prepared, force)
            submission = relaunch(run_state, prepared, checkpoint, argv, anew=from_step == 0)
        following = pipelines.revive_after(found)
        reconcile(found)
        notes = [_describe_start(found, prepared, checkpoint), *prepared.notes]
        notes += [f"{' and '.join(following)} will follow it"] if following else []
        submitted.append(Submitted(found.id, found.identity.name, str(found.dir), submission.job_id, notes))
    return submitted


def _describe_start(run: Run, prepared: PreparedRun, checkpoint: Checkpoint | None) -> str:
    if prepared.spec.merged_step:
        return f"merging the adapter of step {prepared.spec.merged_step} into model/; nothing is trained"
    if checkpoint:
        return f"going on from step {checkpoint.step}"
    rows_done = len(generations.rows_done(run))
    return f"going on, with {counted(rows_done, 'row')} answered" if rows_done else "starting from the beginning"


def _broken_stages(group: Campaign) -> list[Run]:
    broken = [
        run_state for run_state in observe(group.runs()) if run_state.training.state not in (*ACTIVE, "completed")
    ]
    if not (
        first := [run_state.facts.run for run_state in broken if pipelines.awaited_by(run_state.facts.run) is None]
    ):
        raise refuse(f"no stage of {group.id} has broken off", f"see `jobctl status {group.id}`")
    return first


def _check_means(run_state: RunState, prepared: PreparedRun, force: bool) -> None:
    allowed, spent = prepared.spec.budget_gpu_hours, budget.spent_gpu_hours(run_state)
    if allowed is not None and spent >= allowed:
        raise refuse(
            f"{run_state.facts.run.id} has used {spent:.4g} GPU-hours of its {allowed:g}",
            "add budget.gpu_hours=… with more",
        )
    if stage := pipelines.awaited_by(run_state.facts.run):
        raise refuse(
            f"the stage before it, {stage}, has not completed",
            f"`jobctl resume {run_state.facts.run.group_id}` carries the pipeline on",
        )
    grants.check([dataclasses.replace(prepared, estimate=None)], force=force)  # the estimate is of the whole run


def _once_it_has_ended(found: Run) -> RunState:
    run_state, deadline = observe_one(found).require_whole(), time.monotonic() + _WINDING_UP_S
    # A cancelled job may still be writing a checkpoint.
    while run_state.has_ended and not run_state.outage:
        if not any(job.phase == RUNNING and job.job.submission.step is None for job in run_state.live_jobs):
            break
        if time.monotonic() > deadline:
            raise SchedulerError(f"the last job of {found.id} is still ending; try again shortly")
        time.sleep(1)
        run_state = observe_one(found)
    if run_state.outage:
        raise SchedulerError(f"{run_state.outage}\n  cannot tell whether {found.id} still runs; try again later")
    if not (run_state.has_ended or run_state.training.needs_new_job):
        raise refuse(
            f"{found.id} is still {run_state.training.state}", f"stop it first with `jobctl save {found.id} --stop`"
        )
    return run_state
