"""A stage starts once those before it have completed and been evaluated, and is cancelled if one of them fails.

SLURM's dependencies cannot say that: a stage is any number of jobs, most of which do not exist yet.
"""

import time
from pathlib import Path

from jobctl.core.backends.submitting import Unanswered
from jobctl.core.catalog import input_key
from jobctl.core.data.locating import files_named
from jobctl.core.debug_log import passing_over
from jobctl.core.diagnosis.causes import diagnose
from jobctl.core.errors import SchedulerError, refuse
from jobctl.core.reconcile import dispatch
from jobctl.core.reconcile.best_model import put_best_in_model_folder
from jobctl.core.reconcile.observe import first_outage, observe, observe_one
from jobctl.core.state import stages
from jobctl.core.state.run_state import RunState
from jobctl.core.store import attempts, checkpoints, files, groups, unsettled
from jobctl.core.store import spec as specs
from jobctl.core.store.attempts import Diagnosis, Outcome
from jobctl.core.store.groups import GroupDir
from jobctl.core.store.in_place import EarlierStages
from jobctl.core.store.run import Run
from jobctl.core.store.spec import DataFile, DataSource, JobSpec


def advance(group: GroupDir, *, in_job: bool) -> None:
    """Starts or cancels the stages that wait. Raises SchedulerError while SLURM's silence keeps one from starting."""
    run_states = _states_by_id(group.runs())  # each comes after those that it follows
    outage = first_outage(run_states.values())
    if outage:
        if any(run_state.training.awaits_first_job for run_state in run_states.values()):
            raise SchedulerError(outage)
        return
    for run_id in run_states:
        run_states[run_id] = _advance_stage(run_states[run_id], run_states, in_job)
    for run_state in run_states.values():
        if any(job.is_unanswered for job in run_state.live_jobs):
            raise Unanswered("sbatch has not answered for a stage")


def _advance_stage(run_state: RunState, run_states: dict[str, RunState], in_job: bool) -> RunState:
    """Returns the stage's new state."""
    if stages.awaits_stages(run_state):  # one before it may have failed just now
        run_state = stages.cancelled_if_held_up(run_state, run_states)
    facts = run_state.facts
    why = run_state.training.diagnosis
    if why and why.cause == stages.HELD_UP and facts.outcome is None:
        _end(run_state, "cancelled", why)
        with passing_over(SchedulerError):  # such a job exits at once if it does start
            dispatch.cancel(run_state.live_jobs)
        return run_state
    has_never_started = run_state.training.awaits_first_job and not facts.attempts
    if has_never_started and all(run_states[earlier_id].is_done for earlier_id in facts.run.earlier_stage_ids):
        _release(run_state, in_job)
        return observe_one(facts.run)
    return run_state


def _states_by_id(runs: list[Run]) -> dict[str, RunState]:
    return {run_state.facts.run.id: run_state for run_state in observe(runs)}


def take_inputs(run: Run, launch: int) -> Outcome | None:
    """Finds what the earlier stages have made. An outcome says why this one cannot start."""
    if not run.earlier_stage_ids or attempts.read_all(run):
        return None
    run_states = _states_by_id(run.earlier_stages())
    for earlier_id in run.earlier_stage_ids:
        why = stages.why_not_ready(run, earlier_id, run_states.get(earlier_id))
        if why:
            return Outcome("cancelled", time.time(), why)
        put_best_in_model_folder(run_states[earlier_id])  # its own job may not have got there yet
    why = None
    needs = run.identity.origin.get("needs")
    if needs:
        why = _inherit(run, run_states[needs["run"]], needs["which"], needs["as"])
    if why is None:
        why = _list_late_data(run, launch)
    if why is None:
        return None
    return Outcome("failed", time.time(), why)


def step_named(run_state: RunState, which: str, *, with_optimizer: bool) -> tuple[int | None, list[int]]:
    """The step of `best`, `latest` or a number if that can be used, and all the steps that can."""
    saved = checkpoints.with_model(run_state.facts.checkpoints)
    if with_optimizer:
        saved = [checkpoint for checkpoint in saved if checkpoint.resumable]
    usable_steps = [checkpoint.step for checkpoint in saved if checkpoints.is_intact(run_state.facts.run, checkpoint)]
    step = None
    if which == "best":
        step = run_state.best_step
    elif which == "latest":
        step = max(usable_steps, default=None)
    elif which.isdecimal():
        step = int(which)
    if step not in usable_steps:
        return None, usable_steps
    return step, usable_steps


def link_inheritance(folder: Path, run: Run, *, with_optimizer: bool) -> None:
    """Gives the run its own links to a checkpoint's files, which the other run may prune meanwhile."""
    before = checkpoints.read(folder)
    if with_optimizer:
        checkpoints.link_tree(folder, run.start_dir, skipped=(checkpoints.FEED, checkpoints.MERGED))
    else:
        checkpoints.link_weights(folder, run.base_dir)
    has_lost_optimizer = with_optimizer and before is not None and not before.resumable
    if checkpoints.read(folder) != before or has_lost_optimizer:
        raise refuse(f"{folder} was pruned or cleaned just now", "name another checkpoint")


def awaited_by(run: Run) -> str | None:
    """The name of an earlier stage that has yet to complete, if this one has never started."""
    if attempts.read_all(run):
        return None
    group = groups.group_of(run)
    if group is None:
        return None
    for name, earlier_id in zip(run.earlier_stage_names, run.earlier_stage_ids, strict=True):
        earlier = group.run(earlier_id)
        if earlier is None or not observe_one(earlier).is_done:
            return name
    return None


def revive_after(run: Run) -> list[str]:
    """Each later stage that was cancelled before it started gets a new launch, like its last. Returns their names."""
    group = groups.group_of(run)
    if group is None or group.identity.kind != groups.PIPELINE:
        return []
    ids_going_on = {run.id}
    names = []
    for run_state in observe(group.runs()):
        later = run_state.facts.run
        if run_state.facts.attempts or ids_going_on.isdisjoint(later.earlier_stage_ids):
            continue
        if run_state.training.state == "cancelled":
            attempts.repeat_launch(later, run_state.facts.launch)
            unsettled.mark(later)
        ids_going_on.add(later.id)
        names.append(later.identity.origin["stage"])
    return names


def _release(run_state: RunState, in_job: bool) -> None:
    spec = run_state.facts.spec
    if (in_job and not spec.may_submit) or spec.missing_secrets() or not dispatch.reaches(spec):
        return
    # The inputs are taken here, so that nobody waits in the queue to learn that one is missing.
    outcome = take_inputs(run_state.facts.run, run_state.facts.launch)
    if outcome:
        _end(run_state, outcome.state, outcome.diagnosis)
    else:
        dispatch.submit_training(run_state)


def _end(run_state: RunState, state: str, why: Diagnosis | None) -> None:
    attempts.write_outcome(run_state.facts.run, run_state.facts.launch, Outcome(state, time.time(), why))


def _inherit(run: Run, parent: RunState, which: str, key: str) -> Diagnosis | None:
    """Takes the parent's checkpoint as the experiment's `key`. A diagnosis says why it cannot."""
    other = parent.facts.run
    with_optimizer = key == "start_from"
    step, steps = step_named(parent, which, with_optimizer=with_optimizer)
    if step is None:
        advice = f"see `jobctl show {other.id}`; after `jobctl eval {other.id}`, resume this run"
        return Diagnosis("bad_checkpoint", f"{other.identity.name} has no checkpoint at {which}, only {steps}", advice)
    record = {key: {"run": other.id, "step": step}}
    if files.read_json(run.inherited_file) != record:
        link_inheritance(checkpoints.path(other, step), run, with_optimizer=with_optimizer)
        files.write_json(run.inherited_file, record)
    return None


def _list_late_data(run: Run, launch: int) -> Diagnosis | None:
    """Records the data files that the earlier stages have written. A diagnosis names a source that none wrote."""
    spec = specs.read(run, launch)
    earlier_stages = EarlierStages(run)
    files_by_source = {}
    for source in specs.all_sources(spec.train_data, spec.eval_data):
        if source.options.get("late"):
            paths = _paths_named(spec, source)
            if not paths:
                advice = f"resume with data.{input_key(spec.task)}=PATH"
                return diagnose("bad_data", f"no earlier stage has written {source.name}", advice=advice)
        else:
            paths = _paths_if_rewritten(spec, source, earlier_stages)
        if paths:
            files_by_source[source.name] = [DataFile.at(path) for path in paths]
    if files_by_source:
        specs.write_late_data(run, files_by_source)
    return None


def _paths_if_rewritten(spec: JobSpec, source: DataSource, earlier_stages: EarlierStages) -> list[str]:
    """For a source that was there at submission. Empty unless an earlier stage has written one of its files anew."""
    if not source.files:
        return []
    if source.split:  # one split of a saved dataset
        paths = [file.path for file in source.files]
    else:
        paths = _paths_named(spec, source)
    if any(earlier_stages.have_written(path) for path in paths):
        return paths
    return []


def _paths_named(spec: JobSpec, source: DataSource) -> list[str]:
    return files_named(source.name, any_format=bool(spec.program or source.options.get("format")))
