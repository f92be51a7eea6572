"""A stage starts once those before it have completed and been evaluated, and is cancelled if one of them fails.

SLURM's dependencies cannot say that: a stage is any number of jobs, most of which do not exist yet.
"""

import shutil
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
from jobctl.core.reconcile.observe import observe, observe_one
from jobctl.core.state import stages
from jobctl.core.state.run_state import RunState
from jobctl.core.store import attempts, checkpoints, files, groups, unsettled
from jobctl.core.store import spec as specs
from jobctl.core.store.attempts import Diagnosis, Outcome
from jobctl.core.store.groups import Campaign
from jobctl.core.store.in_place import EarlierStages
from jobctl.core.store.run import Run

INHERITED = "inherited.json"


def advance(group: Campaign, *, in_job: bool) -> None:
    """Raises SchedulerError while SLURM's silence keeps a stage from starting."""
    run_states = {
        run_state.facts.run.id: run_state for run_state in observe(group.runs())
    }  # each after those that it follows
    outage = next(filter(None, (run_state.outage for run_state in run_states.values())), None)
    if outage:
        if any(run_state.training.awaits_first_job for run_state in run_states.values()):
            raise SchedulerError(outage)
        return
    for run_id in run_states:
        run_state = run_states[run_id]
        if stages.awaits_stages(run_state):  # one before it may have failed just now
            run_state = run_states[run_id] = stages.in_light_of(run_state, run_states)
        why, earlier = run_state.training.diagnosis, run_state.facts.run.identity.origin.get("after", [])
        if why and why.cause == stages.HELD_UP and run_state.facts.outcome is None:
            _end(run_state, "cancelled", why)
            with passing_over(SchedulerError):  # such a job exits at once if it does start
                dispatch.cancel(run_state.live_jobs)
        elif (
            run_state.training.awaits_first_job
            and not run_state.facts.attempts
            and all(run_states[each].is_done for each in earlier)
        ):
            _release(run_state, in_job)
            run_states[run_id] = observe_one(run_state.facts.run)
    if any(job.is_unanswered for run_state in run_states.values() for job in run_state.live_jobs):
        raise Unanswered("sbatch has not answered for a stage")


def take_inputs(run: Run, launch: int) -> Outcome | None:
    """Finds what the earlier stages have made. An outcome says why this one cannot start."""
    origin = run.identity.origin
    if not origin.get("after") or attempts.read_all(run):
        return None
    folders = [run.dir.with_name(each) for each in origin["after"]]
    run_states = {
        run_state.facts.run.id: run_state
        for run_state in observe([Run.open(each) for each in folders if each.exists()])
    }
    for each in origin["after"]:
        if each not in run_states or not run_states[each].is_done:
            state = (
                run_states[each].training.state.replace("completed", "not yet evaluated")
                if each in run_states
                else "deleted"
            )
            return Outcome("cancelled", time.time(), stages.held_up_by(run, each, state))
        put_best_in_model_folder(run_states[each])  # its own job may not have got there yet
    needs = origin.get("needs")
    why = (needs and _inherit(run, run_states[needs["run"]], needs["which"], needs["as"])) or _list_data(run, launch)
    return Outcome("failed", time.time(), why) if why else None


def step_named(run_state: RunState, which: str, *, with_optimizer: bool) -> tuple[int | None, list[int]]:
    """The step of `best`, `latest` or a number, and all the steps that could be used."""
    run, saved = (
        run_state.facts.run,
        [each for each in run_state.facts.checkpoints if each.resumable or not with_optimizer],
    )
    steps = [each.step for each in saved if not checkpoints.damage(checkpoints.path(run, each.step), each)]
    step = {"best": run_state.best_step, "latest": max(steps, default=None)}.get(
        which, int(which) if which.isdecimal() else None
    )
    return step if step in steps else None, steps


def link_inheritance(folder: Path, run: Run, *, with_optimizer: bool) -> None:
    """Our own links to its files, which the other run may prune while we wait."""
    before = checkpoints.read(folder)
    if with_optimizer:
        checkpoints.link_tree(folder, run.storage / "start", skipped=(checkpoints.FEED, checkpoints.MERGED))
    else:
        checkpoints.link_weights(folder, run.storage / "base")
    if checkpoints.read(folder) != before or (with_optimizer and before and not before.resumable):
        raise refuse(f"{folder} was pruned or cleaned just now", "name another checkpoint")


def awaited_by(run: Run) -> str | None:
    """The name of an earlier stage that has yet to complete, if this one has never started."""
    origin = run.identity.origin
    if attempts.read_all(run) or not (group := groups.of(run)):
        return None
    earlier = zip(origin.get("after_stages", []), map(group.run, origin.get("after", [])), strict=True)
    return next((name for name, other in earlier if not (other and observe_one(other).is_done)), None)


def revive_after(run: Run) -> list[str]:
    """Each later stage that was cancelled before it started gets a new launch, like its last. Returns their names."""
    group, going_on, names = groups.of(run), {run.id}, []
    for run_state in observe(group.runs()) if group and group.identity.kind == groups.PIPELINE else []:
        later, launch = run_state.facts.run, run_state.facts.launch
        if run_state.facts.attempts or not going_on.intersection(later.identity.origin.get("after", [])):
            continue
        if run_state.training.state == "cancelled":
            draft = files.aside(later.launch_dir(launch + 1))
            shutil.copytree(later.launch_dir(launch), draft, ignore=shutil.ignore_patterns(attempts.OUTCOME))
            attempts.set_room_aside(draft)
            draft.rename(later.launch_dir(launch + 1))
            unsettled.mark(later)
        going_on.add(later.id)
        names.append(later.identity.origin["stage"])
    return names


def _release(run_state: RunState, in_job: bool) -> None:
    run, launch, spec = run_state.facts.run, run_state.facts.launch, run_state.facts.spec
    if (in_job and not spec.may_submit) or spec.missing_secrets() or not dispatch.reaches(spec):
        return
    if outcome := take_inputs(run, launch):  # here, so that nobody waits in the queue to learn of it
        _end(run_state, outcome.state, outcome.diagnosis)
        return
    dispatch.submit_training(run_state)


def _end(run_state: RunState, state: str, why: Diagnosis | None) -> None:
    attempts.write_outcome(run_state.facts.run, run_state.facts.launch, Outcome(state, time.time(), why))


def _inherit(run: Run, parent: RunState, which: str, key: str) -> Diagnosis | None:
    other = parent.facts.run
    step, steps = step_named(parent, which, with_optimizer=key == "start_from")
    if step is None:
        advice = f"see `jobctl show {other.id}`; after `jobctl eval {other.id}`, resume this run"
        return Diagnosis("bad_checkpoint", f"{other.identity.name} has no checkpoint at {which}, only {steps}", advice)
    if files.read_json(run.dir / INHERITED) != (record := {key: {"run": other.id, "step": step}}):
        link_inheritance(checkpoints.path(other, step), run, with_optimizer=key == "start_from")
        files.write_json(run.dir / INHERITED, record)
    return None


def _list_data(run: Run, launch: int) -> Diagnosis | None:
    """That which the earlier stages have written. An older file of the same name may have been there before."""
    spec, earlier, found = specs.read(run, launch), EarlierStages(run), {}
    for source in specs.all_sources(spec.train_data, spec.eval_data):
        if not (source.options.get("late") or source.files):
            continue
        paths = files_named(source.name, bool(spec.program or source.options.get("format")))
        if source.options.get("late") and not paths:
            advice = f"resume with data.{input_key(spec.task)}=PATH"
            return diagnose("bad_data", f"no earlier stage has written {source.name}", advice=advice)
        if not source.options.get("late") and source.split:  # one split of a saved dataset
            paths = [file.path for file in source.files]
        if source.options.get("late") or any(map(earlier.have_written, paths)):
            found[source.name] = list(map(specs.DataFile.at, paths))
    if found:
        files.write_json(run.dir / specs.LATE_DATA, found)
    return None
