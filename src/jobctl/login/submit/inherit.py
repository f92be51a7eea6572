"""A new run that begins where another got to.

`start_from: RUN[@best|@latest|@STEP]` takes its weights and optimizer, and `model.name: run:RUN[@…]` its weights.
"""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path

from jobctl.core.store.files import Json
from jobctl.core.store.run import Run
from jobctl.core.store.spec import DataFile, JobSpec
from jobctl.login.config.inputs import RUN_PREFIX
from jobctl.login.submit import parents
from jobctl.login.submit.prepare import PreparedRun


@dataclass(frozen=True)
class Parent:
    folder: Path
    origin: Json
    model: Json | None  # what it was built from, if its optimizer comes along
    commits: dict[str, str] = field(default_factory=dict)
    model_files: list[DataFile] = field(default_factory=list)  # of the local model that its adapter needs


def find(prepared: PreparedRun) -> Parent | None:
    loaded = prepared.loaded
    named = prepared.shared.parent_of(loaded, prepared.home)
    if named is None:
        return None
    run, theirs = named.run_state.facts.run, named.run_state.facts.spec
    if not named.run_state.settled and not named.which.isdecimal():
        loaded.findings.notes.append(
            f"{run.id} has not ended; its {named.which} checkpoint so far is step {named.step}"
        )
    origin = {"run": run.id, "step": named.step}
    if loaded.experiment.start_from is None:
        if not any(named.folder.glob("*config.json")):
            cause = f"the checkpoint of {run.id} is not one that from_pretrained opens"
            raise parents.problem(loaded, named.key, cause, "name another model")
        return Parent(named.folder, {"model": origin}, None, {}, files_under_adapter(theirs))
    if flaw := why_not_to_start_from(theirs, prepared.spec):
        raise parents.problem(loaded, named.key, f"{run.id} {flaw[0]}", flaw[1])
    from jobctl.login.submit.reload import commits_of  # most submissions can do without

    commits = commits_of(named.run_state.facts)
    return Parent(named.folder, {"start_from": origin}, theirs.model, commits, theirs.model_files)


def files_under_adapter(spec: JobSpec) -> list[DataFile]:
    return spec.model_files if spec.model.get("lora") is not None else []


def why_not_to_start_from(theirs: JobSpec, ours: JobSpec) -> tuple[str, str] | None:
    if theirs.program or ours.model["name"] not in (None, theirs.model["name"]):
        return f"did not train {ours.model['name'] or 'a built-in task'}", "remove model.name, or start_from"
    if optimizer_layout(theirs) != optimizer_layout(ours):
        remedy = f"use the same, or take only its weights with model.name: {RUN_PREFIX}NAME@STEP"
        return "used another ZeRO stage, optimizer or adapter", remedy
    return None


def adopt(parent: Parent, run: Run, spec: JobSpec) -> JobSpec:
    from jobctl.core.reconcile import pipelines

    pipelines.link_inheritance(parent.folder, run, with_optimizer=parent.model is not None)
    return pointed_at_inheritance(spec, run, parent)


def pointed_at_inheritance(spec: JobSpec, run: Run, parent: Parent) -> JobSpec:
    their_model = parent.model
    of_models = {key: commit for key, commit in parent.commits.items() if not key.startswith("dataset:")}
    spec = dataclasses.replace(
        spec, commits=spec.commits | of_models, model_files=parent.model_files or spec.model_files
    )
    if their_model is None:
        return dataclasses.replace(spec, model=spec.model | {"name": str(run.storage / "base")})
    # An adapter and a reference model still need the original.
    original = {} if spec.model["name"] else {key: their_model.get(key) for key in ("name", "revision", "from_scratch")}
    return dataclasses.replace(spec, start_from=str(run.storage / "start"), model=spec.model | original)


def optimizer_layout(spec: JobSpec) -> tuple[object, ...]:
    """What must stay the same for a checkpoint's optimizer to load."""
    config = spec.deepspeed
    stage = None if config is None else (config.get("zero_optimization") or {}).get("stage", 0)
    own = [(config or {}).get(section, {}).get("type") for section in ("optimizer", "scheduler")]
    sharding = (spec.accelerate or {}).get("distributed_type") == "FSDP"
    return stage, *own, spec.training.get("optim"), sharding, spec.model.get("lora")
