"""A new run that begins where another got to.

`start_from: RUN[@best|@latest|@STEP]` takes its weights and optimizer, and `model.name: run:RUN[@…]` its weights.
"""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from jobctl.core.locations import RUN_PREFIX
from jobctl.core.reconcile import pipelines
from jobctl.core.store.files import Json
from jobctl.core.store.run import Run
from jobctl.core.store.spec import DataFile, JobSpec
from jobctl.login.config.validation import Invalid
from jobctl.login.jobspec import deepspeed
from jobctl.login.submit import parents
from jobctl.login.submit.prepare import PreparedRun
from jobctl.login.submit.reload import commits_of, original_of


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
    facts = named.run_state.facts
    run_id = facts.run.id
    if not named.run_state.settled and not named.which.isdecimal():
        loaded.findings.notes.append(
            f"{run_id} has not ended; its {named.which} checkpoint so far is step {named.step}"
        )
    origin = {"run": run_id, "step": named.step}
    if loaded.experiment.start_from is None:
        if not any(named.folder.glob("*config.json")):
            cause = f"the checkpoint of {run_id} is not one that from_pretrained opens"
            raise parents.refusal(loaded, cause, "name another model")
        return Parent(named.folder, {"model": origin}, None, {}, files_under_adapter(facts.spec))
    flaw = why_not_to_start_from(facts.spec, prepared.spec)
    if flaw:
        raise parents.refusal(loaded, f"{run_id} {flaw.cause}", flaw.remedy)
    return Parent(named.folder, {"start_from": origin}, facts.spec.model, commits_of(facts), facts.spec.model_files)


def files_under_adapter(spec: JobSpec) -> list[DataFile]:
    if spec.model.get("lora") is None:
        return []
    return spec.model_files


def why_not_to_start_from(theirs: JobSpec, ours: JobSpec) -> Invalid | None:
    if theirs.program or ours.model["name"] not in (None, theirs.model["name"]):
        return Invalid(f"did not train {ours.model['name'] or 'a built-in task'}", "remove model.name, or start_from")
    if optimizer_layout(theirs) != optimizer_layout(ours):
        remedy = f"use the same, or take only its weights with model.name: {RUN_PREFIX}NAME@STEP"
        return Invalid("used another ZeRO stage, optimizer or adapter", remedy)
    return None


def adopt(parent: Parent, run: Run, spec: JobSpec) -> JobSpec:
    pipelines.link_inheritance(parent.folder, run, with_optimizer=parent.model is not None)
    return pointed_at_inheritance(spec, run, parent)


def pointed_at_inheritance(spec: JobSpec, run: Run, parent: Parent) -> JobSpec:
    of_models = {key: commit for key, commit in parent.commits.items() if not key.startswith("dataset:")}
    model_files = parent.model_files or spec.model_files
    spec = dataclasses.replace(spec, commits=spec.commits | of_models, model_files=model_files)
    if parent.model is None:
        return dataclasses.replace(spec, model=spec.model | {"name": str(run.base_dir)})
    model = spec.model
    if not model["name"]:  # an adapter and a reference model still need the original
        model = model | original_of(parent.model)
    return dataclasses.replace(spec, start_from=str(run.start_dir), model=model)


class OptimizerLayout(NamedTuple):
    """What must stay the same for a checkpoint's optimizer to load."""

    zero_stage: int | None
    deepspeeds_optimizer: str | None
    deepspeeds_scheduler: str | None
    optim: str | None
    is_fsdp: bool
    lora: Json | None


def optimizer_layout(spec: JobSpec) -> OptimizerLayout:
    config = spec.deepspeed or {}
    return OptimizerLayout(
        zero_stage=None if spec.deepspeed is None else deepspeed.stage_of(config),
        deepspeeds_optimizer=config.get("optimizer", {}).get("type"),
        deepspeeds_scheduler=config.get("scheduler", {}).get("type"),
        optim=spec.training.get("optim"),
        is_fsdp=(spec.accelerate or {}).get("distributed_type") == "FSDP",
        lora=spec.model.get("lora"),
    )
