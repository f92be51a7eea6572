"""Preparing and submitting the stages of a pipeline. All are checked and recorded before the first is queued."""

import dataclasses
import time
from collections.abc import Sequence
from dataclasses import dataclass

from jobctl.core.backends.submitting import Refused
from jobctl.core.errors import InputError, Interrupted, Problem
from jobctl.core.reconcile import dispatch
from jobctl.core.reconcile.observe import observe
from jobctl.core.store import checkpoints, generations, groups, homes, jobs, turns
from jobctl.core.store.files import Json
from jobctl.core.store.groups import Campaign, Member, Roster
from jobctl.core.store.run import Run, current_user, new_ids
from jobctl.login.config import stages
from jobctl.login.config.document import Node
from jobctl.login.config.inputs import RUN_PREFIX
from jobctl.login.config.load import WrittenExperiment, settle
from jobctl.login.config.stages import Stage
from jobctl.login.submit import inherit, record, start
from jobctl.login.submit.prepare import PreparedRun, prepare
from jobctl.login.submit.shared import Shared


@dataclass(frozen=True)
class PreparedStage:
    name: str
    prepared: PreparedRun
    run: Run  # where it will be
    origin: Json
    follows_a_script: bool


@dataclass(frozen=True)
class PreparedPipeline:
    id: str
    name: str
    stages: list[PreparedStage]


def prepare_pipeline(
    written: WrittenExperiment, overrides: Sequence[str], cluster: str | None, *, check: bool, force: bool
) -> PreparedPipeline:
    title = written.section("name")
    name = str(title.value) if title and "${" not in str(title.value) else written.file.stem
    found = stages.expand(written, overrides)
    shared = Shared()
    done: dict[str, PreparedStage] = {}
    group_id, *run_ids = new_ids(1 + len(found))
    for stage, run_id in zip(found, run_ids, strict=True):
        earlier = [done[each] for each in stage.after]
        origin: Json = {"group": group_id, "group_name": name, "stage": stage.name}
        origin |= {"after": [each.run.id for each in earlier], "after_stages": stage.after}
        parent = done[stage.inherits[1]] if stage.inherits else None
        if stage.inherits and parent:
            origin["needs"] = _need(stage, parent)
        # A script may write anywhere, and a built-in task only in its own folders.
        follows_a_script = any(each.follows_a_script or each.prepared.spec.program for each in earlier)
        folders = tuple(str(folder) for each in done.values() for folder in (each.run.dir, each.run.storage))
        assert isinstance(stage.written.root.value, dict)
        stage.written.root.value["stages"] = _places(done, stage.written.root)
        loaded = settle(stage.written, cluster, made_later=("/", *folders) if follows_a_script else folders)
        known = parent.prepared.inspection.trained_model if parent else None
        prepared = prepare(loaded, check=check, force=force, shared=shared, inherited=known)
        run = record.place_of(prepared, run_id, origin)
        if any(each.prepared.home != prepared.home for each in done.values()):
            raise InputError(
                Problem(
                    loaded.findings.where(("cluster",)),
                    "the stages must share one home",
                    "give their profiles the same",
                )
            )
        prepared = _inheriting(prepared, run, parent) if parent else prepared
        done[stage.name] = PreparedStage(stage.name, prepared, run, origin, follows_a_script)
    return PreparedPipeline(group_id, name, list(done.values()))


def submit_pipeline(pipeline: PreparedPipeline, argv: Sequence[str]) -> tuple[Campaign, list[Run]]:
    first = pipeline.stages[0].prepared
    homes.make(first.home)
    with turns.at_group(first.home, str(first.loaded.file)):
        return _submit(pipeline, argv)


def _submit(pipeline: PreparedPipeline, argv: Sequence[str]) -> tuple[Campaign, list[Run]]:
    first, runs = pipeline.stages[0].prepared, dict[str, Run]()
    identity = groups.Group(
        pipeline.id, pipeline.name, groups.PIPELINE, current_user(), time.time(), str(first.loaded.file)
    )
    group = groups.create(first.home, identity)
    try:
        group.add(Roster([Member(each.run.id, each.name) for each in pipeline.stages]))
        for stage in pipeline.stages:
            runs[stage.run.id] = start.create(stage.prepared, argv, stage.origin, stage.run.id)
        for stage in pipeline.stages:
            earlier = [runs[each] for each in stage.origin["after"]]
            # Where no job may submit the next stage, it waits behind all the jobs of those before it.
            if not (earlier and stage.prepared.spec.may_submit):
                behind = [str(job.job_id) for run in earlier for job in jobs.read_all(run)]
                start.submit_launch(runs[stage.run.id], 1, stage.prepared, behind)
    except (Refused, InputError, OSError, KeyboardInterrupt) as error:
        dispatch.cancel([job for run_state in observe(list(runs.values())) for job in run_state.live_jobs])
        for run in runs.values():
            record.remove(run)
        checkpoints.discard(group.dir)
        if isinstance(error, KeyboardInterrupt):
            raise Interrupted("Interrupted. The pipeline was withdrawn, and any job of it is cancelled.") from None
        raise
    return group, list(runs.values())


def _need(stage: Stage, parent: PreparedStage) -> Json:
    """Also writes the run's id in place of the stage's name, for the record."""
    assert stage.inherits is not None
    node, _, which = stage.inherits
    if which not in ("best", "latest") and not which.isdecimal():
        raise InputError(
            Problem(node.origin.where, f"a stage has no checkpoint named {which}", "write @best, @latest or a step")
        )
    if parent.prepared.spec.generating:
        cause = f"stage {parent.name} generates, and leaves no model"
        raise InputError(Problem(node.origin.where, cause, f"its answers are ${{stages.{parent.name}.output}}"))
    if which == "best" and parent.prepared.spec.evaluating is None:
        cause = f"stage {parent.name} evaluates nothing, so it will have no best checkpoint"
        raise InputError(Problem(node.origin.where, cause, "give it data.eval, or write @latest"))
    with_optimizer = node is stage.written.root.child("start_from")
    node.value = f"{'' if with_optimizer else RUN_PREFIX}{parent.run.id}@{which}"
    return {"run": parent.run.id, "which": which, "as": "start_from" if with_optimizer else "model"}


def _inheriting(prepared: PreparedRun, run: Run, parent: PreparedStage) -> PreparedRun:
    theirs, with_optimizer = parent.prepared.spec, prepared.loaded.experiment.start_from is not None
    if with_optimizer and (flaw := inherit.why_not_to_start_from(theirs, prepared.spec)):
        raise InputError(
            Problem(prepared.loaded.findings.where(("start_from",)), f"stage {parent.name} {flaw[0]}", flaw[1])
        )
    if prepared.spec.program:
        remedy = f"pass ${{stages.{parent.name}.best}} or ${{stages.{parent.name}.model}} in args"
        raise InputError(
            Problem(prepared.loaded.findings.where(("model", "name")), "a script does not use model.name", remedy)
        )
    if with_optimizer:
        source = inherit.Parent(parent.run.storage, {}, theirs.model, theirs.commits, theirs.model_files)
    else:
        source = inherit.Parent(parent.run.storage, {}, None, {}, inherit.files_under_adapter(theirs))
    return dataclasses.replace(prepared, spec=inherit.pointed_at_inheritance(prepared.spec, run, source))


def _places(done: dict[str, PreparedStage], root: Node) -> Node:
    """What ${stages.NAME.…} gives."""

    def of(run: Run) -> Node:
        places = {"id": run.id, "dir": run.dir, "checkpoints": run.checkpoints_dir, "model": run.model_dir}
        places |= {"best": run.dir / "best", "latest": run.dir / "latest", "output": generations.output_path(run)}
        return Node(
            {key: Node(str(value).replace("${", "$${"), root.origin, plain=False) for key, value in places.items()},
            root.origin,
        )

    return Node({name: of(stage.run) for name, stage in done.items()}, root.origin)
