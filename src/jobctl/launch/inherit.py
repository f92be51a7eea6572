"""`start_from: RUN[@best|@latest|@STEP]`: a new run with another's weights and optimizer."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from jobctl.errors import InputError, Problem
from jobctl.launch.prepare import Prepared
from jobctl.runs import checkpoints, homes
from jobctl.runs.files import Json
from jobctl.runs.run import Run
from jobctl.runs.spec import JobSpec


@dataclass(frozen=True)
class Parent:
    folder: Path
    origin: Json


def find(prepared: Prepared) -> Parent | None:
    reference = prepared.loaded.experiment.start_from
    if reference is None:
        return None
    from jobctl.reconcile.observe import observe_one  # most submissions can do without

    def problem(cause: str, remedy: str) -> InputError:
        return InputError(Problem(prepared.loaded.findings.where(("start_from",)), f"start_from: {cause}", remedy))

    name, at, which = reference.removeprefix("run:").rpartition("@")
    name, which = (name, which) if at else (which, "latest")
    try:
        view = observe_one(homes.find([prepared.home, *homes.known_homes()], name))
    except InputError as error:
        raise problem(*error.problems[0][1:]) from None
    run, theirs, ours = view.facts.run, view.facts.spec, prepared.spec
    steps = [each.step for each in view.facts.checkpoints if each.resumable]
    step = {"best": view.best_step, "latest": max(steps, default=None)}.get(
        which, int(which) if which.isdecimal() else None
    )
    if step is None or step not in steps:
        raise problem(f"{run.id} has no checkpoint with an optimizer at {which}", f"it has steps: {steps or 'none'}")
    if theirs.program or ours.model["name"] not in (None, theirs.model["name"]):
        raise problem(
            f"{run.id} did not train {ours.model['name'] or 'a built-in task'}", "remove model.name, or start_from"
        )
    if optimizer_layout(theirs) != optimizer_layout(ours):
        raise problem(
            f"{run.id} used another ZeRO stage or optimizer", "use the same, or set model.name to its folder instead"
        )
    return Parent(checkpoints.path(run, step), {"start_from": {"run": run.id, "step": step}})


def adopt(parent: Parent, run: Run, spec: JobSpec) -> JobSpec:
    """Our own links to its files, which the other run may prune while we wait."""
    target = run.storage / "start"
    checkpoints.link_tree(parent.folder, target)
    return dataclasses.replace(spec, start_from=str(target))


def optimizer_layout(spec: JobSpec) -> tuple[object, ...]:
    """What must stay the same for a checkpoint's optimizer to load."""
    config = spec.deepspeed
    stage = None if config is None else (config.get("zero_optimization") or {}).get("stage", 0)
    own = [(config or {}).get(section, {}).get("type") for section in ("optimizer", "scheduler")]
    return stage, *own, spec.training.get("optim")
