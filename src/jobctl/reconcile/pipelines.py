"""A stage starts once those before it have completed and been evaluated, and is cancelled if one of them fails.

SLURM's dependencies cannot say that: a stage is any number of jobs, most of which do not exist yet.
"""

import contextlib
import shutil
import time
from pathlib import Path

from jobctl.catalog import input_key
from jobctl.diagnosis.causes import diagnose
from jobctl.errors import SchedulerError
from jobctl.reconcile import dispatch
from jobctl.reconcile.best_model import put_best_in_model_folder
from jobctl.reconcile.observe import observe
from jobctl.records.locating import files_named
from jobctl.runs import attempts, backlog, checkpoints, files, groups, jobs, unsettled
from jobctl.runs import spec as specs
from jobctl.runs.attempts import Diagnosis, Outcome
from jobctl.runs.groups import Campaign
from jobctl.runs.run import Run
from jobctl.scheduler.submitting import Refused, Unanswered
from jobctl.state.view import View

INHERITED = "inherited.json"
_BROKEN = ("failed", "cancelled", "stopped")


def advance(group: Campaign, *, in_job: bool) -> None:
    views = {view.facts.run.id: view for view in observe(group.runs())}  # each after those that it follows
    if any(view.outage for view in views.values()):
        return
    states = {run_id: view.training.state for run_id, view in views.items()}
    for run_id, view in views.items():
        run, earlier = view.facts.run, view.facts.run.identity.origin.get("after", [])
        if states[run_id] != "pending" or view.facts.attempts:
            continue
        if broken := next((each for each in earlier if states.get(each, "cancelled") in _BROKEN), None):
            states[run_id] = _end(view, "cancelled", _because_of(run, broken, states.get(broken, "deleted")))
            with contextlib.suppress(SchedulerError):  # such a job exits at once if it does start
                dispatch.cancel(view.live_jobs)
        elif all(is_done(views[each]) for each in earlier) and not view.facts.training_jobs:
            states[run_id] = _release(view, in_job)


def is_done(view: View) -> bool:
    return view.training.state == "completed" and not view.evaluations.outstanding


def take_inputs(run: Run, launch: int) -> Outcome | None:
    """Finds what the earlier stages have made. An outcome says why this one cannot start."""
    origin = run.identity.origin
    if not origin.get("after") or attempts.read_all(run):
        return None
    folders = [run.dir.with_name(each) for each in origin["after"]]
    views = {view.facts.run.id: view for view in observe([Run.open(each) for each in folders if each.exists()])}
    for each in origin["after"]:
        if each not in views or not is_done(views[each]):
            state = views[each].training.state.replace("completed", "not yet evaluated") if each in views else "deleted"
            return Outcome("cancelled", time.time(), _because_of(run, each, state))
        put_best_in_model_folder(views[each])  # its own job may not have got there yet
    needs = origin.get("needs")
    why = (needs and _inherit(run, views[needs["run"]], needs["which"], needs["as"])) or _list_data(run, launch)
    return Outcome("failed", time.time(), why) if why else None


def step_named(view: View, which: str, *, with_optimizer: bool) -> tuple[int | None, list[int]]:
    """The step of `best`, `latest` or a number, and all the steps that could be used."""
    run, saved = view.facts.run, [each for each in view.facts.checkpoints if each.resumable or not with_optimizer]
    steps = [each.step for each in saved if not checkpoints.damage(checkpoints.path(run, each.step), each)]
    step = {"best": view.best_step, "latest": max(steps, default=None)}.get(
        which, int(which) if which.isdecimal() else None
    )
    return step if step in steps else None, steps


def link_inheritance(folder: Path, run: Run, *, with_optimizer: bool) -> None:
    """Our own links to its files, which the other run may prune while we wait."""
    if with_optimizer:
        checkpoints.link_tree(folder, run.storage / "start", skipped=(checkpoints.FEED, checkpoints.MERGED))
    else:
        checkpoints.link_weights(folder, run.storage / "base")


def awaited_by(run: Run) -> str | None:
    """The name of an earlier stage that has yet to complete, if this one has never started."""
    origin = run.identity.origin
    if attempts.read_all(run) or not (group := groups.of(run)):
        return None
    earlier = zip(origin.get("after_stages", []), map(group.run, origin.get("after", [])), strict=True)
    return next((name for name, other in earlier if not (other and is_done(observe([other])[0]))), None)


def revive_after(run: Run) -> list[str]:
    """Each later stage that was cancelled before it started gets a new launch, like its last. Returns their names."""
    group, going_on, names = groups.of(run), {run.id}, []
    for view in observe(group.runs()) if group and group.identity.kind == groups.PIPELINE else []:
        later, launch = view.facts.run, view.facts.launch
        if (
            going_on.intersection(later.identity.origin["after"])
            and view.training.state == "cancelled"
            and not view.facts.attempts
        ):
            draft = files.aside(later.launch_dir(launch + 1))
            shutil.copytree(later.launch_dir(launch), draft, ignore=shutil.ignore_patterns("outcome.json"))
            draft.rename(later.launch_dir(launch + 1))
            unsettled.mark(later)
            going_on.add(later.id)
            names.append(later.identity.origin["stage"])
    return names


def _release(view: View, in_job: bool) -> str:
    """Returns the stage's state."""
    run, launch, spec = view.facts.run, view.facts.launch, view.facts.spec
    if (in_job and not spec.may_submit) or spec.missing_secrets():
        return "pending"
    if outcome := take_inputs(run, launch):  # here, so that nobody waits in the queue to learn of it
        return _end(view, outcome.state, outcome.diagnosis)
    try:
        with contextlib.suppress(Unanswered):
            dispatch.submit(run, launch, spec, jobs.next_key(view.facts.jobs, None))
    except Refused as refusal:
        if not refusal.temporary:
            return _end(view, "failed", diagnose("config_mismatch", f"SLURM refused it: {refusal.words}"))
        backlog.add(run)
    return "pending"


def _end(view: View, state: str, why: Diagnosis | None) -> str:
    attempts.write_outcome(view.facts.run, view.facts.launch, Outcome(state, time.time(), why))
    return state


def _because_of(run: Run, earlier: str, state: str) -> Diagnosis:
    origin = run.identity.origin
    stage = origin["after_stages"][origin["after"].index(earlier)]
    summary = f"the stage before it, {stage}, {state if state == 'failed' else f'was {state}'}"
    return Diagnosis("stage", summary, f"`jobctl resume {run.group_id}` carries the pipeline on")


def _inherit(run: Run, parent: View, which: str, key: str) -> Diagnosis | None:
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
    spec, found = specs.read(run, launch), {}
    for source in specs.late_sources(spec):
        found[source.name] = [
            specs.DataFile.at(path)
            for path in files_named(source.name, bool(spec.program or source.options.get("format")))
        ]
        if not found[source.name]:
            advice = f"resume with data.{input_key(spec.task)}=PATH"
            return diagnose("bad_data", f"no earlier stage has written {source.name}", advice=advice)
    if found:
        files.write_json(run.dir / specs.LATE_DATA, found)
    return None
