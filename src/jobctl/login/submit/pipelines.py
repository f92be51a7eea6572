"""Preparing and submitting the stages of a pipeline. All are checked and recorded before the first is queued."""

import dataclasses
import time
from collections.abc import Sequence
from typing import NamedTuple

from jobctl.core.backends.submitting import Refused
from jobctl.core.errors import InputError, Interrupted, Problem
from jobctl.core.reconcile import dispatch
from jobctl.core.reconcile.observe import observe
from jobctl.core.store import checkpoints, generations, groups, homes, jobs, turns
from jobctl.core.store.files import Json
from jobctl.core.store.groups import GroupDir, Member, Roster
from jobctl.core.store.run import Run, current_user, new_ids
from jobctl.login.config import compose, stages
from jobctl.login.config.compose import Override
from jobctl.login.config.document import Node, Origin
from jobctl.login.config.inputs import Inputs
from jobctl.login.config.load import LoadedExperiment, Loader
from jobctl.login.config.sources import ANYWHERE
from jobctl.login.config.stages import Inheritance, Stage
from jobctl.login.config.written import WrittenExperiment
from jobctl.login.estimate.stages import EarlierStage
from jobctl.login.submit import inherit, record, start
from jobctl.login.submit.prepare import PreparedRun, prepare
from jobctl.login.submit.shared import SharedWork


class PreparedStage(NamedTuple):
    name: str
    prepared: PreparedRun
    run: Run  # where it will be
    origin: Json
    follows_a_script: bool


class PreparedPipeline(NamedTuple):
    id: str
    name: str
    stages: list[PreparedStage]


def prepare_pipeline(
    written: WrittenExperiment, overrides: Sequence[Override], cluster: str | None, *, check: bool, force: bool
) -> PreparedPipeline:
    ordered = stages.expand(written, overrides)
    group_id, *run_ids = new_ids(1 + len(ordered))
    loader = Loader(cluster)
    shared = SharedWork()
    done: dict[str, PreparedStage] = {}
    for stage, run_id in zip(ordered, run_ids, strict=True):
        before = [done[name] for name in stage.after]
        origin: Json = {"group": group_id, "group_name": written.group_name, "stage": stage.name}
        origin |= {"after": [earlier.run.id for earlier in before], "after_stages": stage.after}
        parent = None
        if stage.inherits:
            parent = done[stage.inherits.checkpoint.run]
            origin["needs"] = _link_to_parent(stage.inherits, parent)
        follows_a_script = any(earlier.follows_a_script or earlier.prepared.spec.program for earlier in before)
        loaded = _load(stage, loader, done, follows_a_script)
        inherited = parent.prepared.inspection.trained_model if parent else None
        prepared = prepare(loaded, check=check, force=force, shared=shared, inherited=inherited)
        if any(earlier.prepared.home != prepared.home for earlier in done.values()):
            raise loaded.findings.error_at(
                ("cluster",), "the stages must share one home", "give their profiles the same"
            )
        run = record.place_of(prepared, run_id, origin)
        if parent:
            prepared = _inheriting(prepared, run, parent)
        shared.checks.stages.append(EarlierStage(run, prepared.spec, prepared.inspection.model_config))
        done[stage.name] = PreparedStage(stage.name, prepared, run, origin, follows_a_script)
    return PreparedPipeline(group_id, written.group_name, list(done.values()))


def _load(stage: Stage, loader: Loader, done: dict[str, PreparedStage], follows_a_script: bool) -> LoadedExperiment:
    """A script may write anywhere, and a built-in task only in its own folders."""
    made_later = []
    if follows_a_script:
        made_later.append(ANYWHERE)
    for earlier in done.values():
        made_later += [str(earlier.run.dir), str(earlier.run.storage)]
    root = stage.written.root
    places = {name: _places_of(earlier.run, root.origin) for name, earlier in done.items()}
    root.entries["stages"] = Node(places, root.origin)
    return loader.load(stage.written, Inputs(made_later=tuple(made_later)))


def _places_of(run: Run, origin: Origin) -> Node:
    """What ${stages.NAME.…} gives."""
    places = {
        "id": run.id,
        "dir": run.dir,
        "checkpoints": run.checkpoints_dir,
        "model": run.model_dir,
        "best": run.best_link,
        "latest": run.latest_link,
        "output": generations.output_path(run),
    }
    return Node({key: compose.literal(str(place), origin) for key, place in places.items()}, origin)


def _link_to_parent(inherits: Inheritance, parent: PreparedStage) -> Json:
    """What the stage needs of its parent. Its experiment is left naming the parent's run, for the record."""
    which = inherits.checkpoint.which
    where = inherits.node.origin.where
    if which not in ("best", "latest") and not which.isdecimal():
        raise InputError(Problem(where, f"a stage has no checkpoint named {which}", "write @best, @latest or a step"))
    if parent.prepared.spec.generating:
        cause = f"stage {parent.name} generates, and leaves no model"
        raise InputError(Problem(where, cause, f"its answers are ${{stages.{parent.name}.output}}"))
    if which == "best" and parent.prepared.spec.evaluating is None:
        cause = f"stage {parent.name} evaluates nothing, so it will have no best checkpoint"
        raise InputError(Problem(where, cause, "give it data.eval, or write @latest"))
    checkpoint = inherits.checkpoint._replace(run=parent.run.id)
    if inherits.with_optimizer:
        inherits.node.value = checkpoint.as_start_from
        return {"run": parent.run.id, "which": which, "as": "start_from"}
    inherits.node.value = checkpoint.as_model_name
    return {"run": parent.run.id, "which": which, "as": "model"}


def _inheriting(prepared: PreparedRun, run: Run, parent: PreparedStage) -> PreparedRun:
    theirs = parent.prepared.spec
    findings = prepared.loaded.findings
    with_optimizer = prepared.loaded.experiment.start_from is not None
    flaw = with_optimizer and inherit.why_not_to_start_from(theirs, prepared.spec)
    if flaw:
        raise findings.error_at(("start_from",), f"stage {parent.name} {flaw.cause}", flaw.remedy)
    if prepared.spec.program:
        remedy = f"pass ${{stages.{parent.name}.best}} or ${{stages.{parent.name}.model}} in args"
        raise findings.error_at(("model", "name"), "a script does not use model.name", remedy)
    if with_optimizer:
        source = inherit.Parent(parent.run.storage, {}, theirs.model, theirs.commits, theirs.model_files)
    else:
        source = inherit.Parent(parent.run.storage, {}, None, {}, inherit.files_under_adapter(theirs))
    return dataclasses.replace(prepared, spec=inherit.pointed_at_inheritance(prepared.spec, run, source))


def submit_pipeline(pipeline: PreparedPipeline, argv: Sequence[str]) -> tuple[GroupDir, list[Run]]:
    first = pipeline.stages[0].prepared
    file = str(first.loaded.file)
    homes.make(first.home)
    with turns.at_group(first.home, file):
        identity = groups.Group(pipeline.id, pipeline.name, groups.PIPELINE, current_user(), time.time(), file)
        group = groups.create(first.home, identity)
        runs: dict[str, Run] = {}
        try:
            group.add(Roster([Member(stage.run.id, stage.name) for stage in pipeline.stages]))
            for stage in pipeline.stages:
                runs[stage.run.id] = start.create(stage.prepared, argv, stage.origin, stage.run.id)
            for stage in pipeline.stages:
                _queue(stage, runs)
        except (Refused, InputError, OSError):
            _withdraw(group, list(runs.values()))
            raise
        except KeyboardInterrupt:
            _withdraw(group, list(runs.values()))
            raise Interrupted("Interrupted. The pipeline was withdrawn, and any job of it is cancelled.") from None
    return group, list(runs.values())


def _queue(stage: PreparedStage, runs: dict[str, Run]) -> None:
    """Where no job may submit the next stage, it waits behind all the jobs of those before it."""
    before = stage.origin["after"]
    if before and stage.prepared.spec.may_submit:
        return
    behind = []
    for run_id in before:
        behind += [str(job.job_id) for job in jobs.read_all(runs[run_id])]
    start.submit_launch(runs[stage.run.id], 1, stage.prepared, behind)


def _withdraw(group: GroupDir, runs: list[Run]) -> None:
    live_jobs = []
    for run_state in observe(runs):
        live_jobs += run_state.live_jobs
    dispatch.cancel(live_jobs)
    for run in runs:
        record.remove(run)
    checkpoints.discard(group.dir)
