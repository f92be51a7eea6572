"""Going on with a run that has ended."""

import dataclasses
import time
from collections.abc import Sequence

from jobctl.api.locating import Reference, find_group, locate_own
from jobctl.api.recorded_command import equivalent_command
from jobctl.api.submit import Submitted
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
from jobctl.core.store.groups import GroupDir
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
    if group and group.identity.kind == groups.PIPELINE:
        runs = _broken_stages(group)
    else:
        runs = [locate_own(run, cluster)]
    options = {"from_step": from_step, "new_code": new_code, "cluster": cluster, "force": force}
    submitted = []
    for ended in runs:
        argv = command or equivalent_command("resume", ended.id, overrides, **options)
        with turns.at_checkpoints(locate_own(ended.dir, cluster)):
            run_state = _once_it_has_ended(ended)
            prepared, checkpoint = prepare_resume(
                run_state, overrides, from_step=from_step, new_code=new_code, check=check, cluster=cluster, force=force
            )
            _require_free_to_go_on(run_state, prepared, force)
            submission = relaunch(run_state, prepared, checkpoint, argv, anew=from_step == 0)
        following = pipelines.revive_after(ended)
        reconcile(ended)
        notes = [_describe_start(ended, prepared, checkpoint), *prepared.notes]
        if following:
            notes.append(f"{' and '.join(following)} will follow it")
        submitted.append(Submitted(ended.id, ended.identity.name, str(ended.dir), submission.job_id, notes))
    return submitted


def _describe_start(run: Run, prepared: PreparedRun, checkpoint: Checkpoint | None) -> str:
    if prepared.spec.merged_step:
        return f"merging the adapter of step {prepared.spec.merged_step} into model/; nothing is trained"
    if checkpoint:
        return f"going on from step {checkpoint.step}"
    rows_done = len(generations.rows_done(run))
    if rows_done:
        return f"going on, with {counted(rows_done, 'row')} answered"
    return "starting from the beginning"


def _broken_stages(group: GroupDir) -> list[Run]:
    """Those that have not completed, and that wait for no other."""
    run_states = observe(group.runs())
    broken = [stage.facts.run for stage in run_states if stage.training.state not in (*ACTIVE, "completed")]
    first = [run for run in broken if pipelines.awaited_by(run) is None]
    if not first:
        raise refuse(f"no stage of {group.id} has broken off", f"see `jobctl status {group.id}`")
    return first


def _require_free_to_go_on(run_state: RunState, prepared: PreparedRun, force: bool) -> None:
    run = run_state.facts.run
    allowed = prepared.spec.budget_gpu_hours
    spent = budget.spent_gpu_hours(run_state)
    if allowed is not None and spent >= allowed:
        raise refuse(f"{run.id} has used {spent:.4g} GPU-hours of its {allowed:g}", "add budget.gpu_hours=… with more")
    stage = pipelines.awaited_by(run)
    if stage:
        cause = f"the stage before it, {stage}, has not completed"
        raise refuse(cause, f"`jobctl resume {run.group_id}` carries the pipeline on")
    grants.check([dataclasses.replace(prepared, estimate=None)], force=force)  # the estimate is of the whole run


def _once_it_has_ended(run: Run) -> RunState:
    run_state = observe_one(run).require_whole()
    deadline = time.monotonic() + _WINDING_UP_S
    # A cancelled job may still be writing a checkpoint.
    while run_state.has_ended and not run_state.outage and _has_running_training_job(run_state):
        if time.monotonic() > deadline:
            raise SchedulerError(f"the last job of {run.id} is still ending; try again shortly")
        time.sleep(1)
        run_state = observe_one(run)
    if run_state.outage:
        raise SchedulerError(f"{run_state.outage}\n  cannot tell whether {run.id} still runs; try again later")
    if not (run_state.has_ended or run_state.training.needs_new_job):
        raise refuse(
            f"{run.id} is still {run_state.training.state}", f"stop it first with `jobctl save {run.id} --stop`"
        )
    return run_state


def _has_running_training_job(run_state: RunState) -> bool:
    return any(live.phase == RUNNING and live.job.submission.step is None for live in run_state.live_jobs)
