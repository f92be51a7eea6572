"""Bringing in other tools' recipes, and describing jobctl's own files to editors."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from jobctl.api.locating import Reference
from jobctl.catalog import TRAINING_TASKS
from jobctl.checks import trainer_source
from jobctl.checks.job_python import JobPython, Unreadable
from jobctl.debug_log import passing_over
from jobctl.errors import refuse, suggest
from jobctl.experiment import json_schema
from jobctl.experiment.compose import absolute
from jobctl.experiment.document import label
from jobctl.experiment.load import load_profile
from jobctl.importing import conversion, origin
from jobctl.importing.conversion import Imported
from jobctl.importing.draft import Installed
from jobctl.runs import homes
from jobctl.runs.files import Json

__all__ = ["Imported", "import_recipe", "schema"]


def import_recipe(
    recipe: Reference,
    overrides: Sequence[str] = (),
    *,
    output: Reference | None = None,
    force: bool = False,
    accelerate: Reference | None = None,
    deepspeed: Reference | None = None,
    num_processes: int | None = None,
    task: str | None = None,
    project: str | None = None,
    cluster: str | None = None,
) -> Imported:
    """The experiment that trains as a recipe does. `overrides` are the recipe's keys, as key=value."""
    for name, given, choices in (("task", task, origin.TASKS), ("project", project, origin.PROJECTS)):
        if given is not None and given not in choices:
            raise refuse(f"{name} cannot be {given!r}", suggest(given, choices))
    file = absolute(os.fspath(recipe), Path.cwd())
    target = None if output is None else absolute(os.fspath(output), Path.cwd())
    folder = target.parent if target else Path.cwd()
    imported = conversion.convert(
        file,
        [*overrides, *([] if num_processes is None else [f"num_processes={num_processes}"])],
        _installed(_job_python(cluster, folder)),
        folder=folder,
        accelerate=None if accelerate is None else os.fspath(accelerate),
        deepspeed=None if deepspeed is None else os.fspath(deepspeed),
        task=task,
        project=project,
    )
    if target is None:
        return imported
    if target.exists() and target.samefile(file):
        raise refuse(f"{label(target)} is the recipe itself", "name another file")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with target.open("w" if force else "x", encoding="utf-8") as written:
            written.write(imported.text)
    except FileExistsError:
        raise refuse(f"{label(target)} exists", "name another file, or pass --force to replace it") from None
    return dataclasses.replace(imported, file=str(target))


def schema(file: str = "experiment", *, trainer: bool = False, cluster: str | None = None) -> Json:
    """The JSON Schema of an `experiment` or a `profile`. `trainer` adds the installed trainers' arguments."""
    if file not in json_schema.FILES:
        raise refuse(f"there is no schema of {file!r}", suggest(file, json_schema.FILES))
    if not trainer:
        return json_schema.of(file)
    python, arguments = _job_python(cluster, Path.cwd()), {"global_batch_size": list[str]()}
    try:
        for task in {each.config_class: each for each in TRAINING_TASKS.values()}.values():
            known = trainer_source.signature(task, python)
            arguments |= {name: known.choices.get(name, []) for name in (*known.annotations, *task.own_arguments)}
    except Unreadable as reason:
        raise refuse(f"the trainers' arguments cannot be read: {reason}", "leave out --trainer") from None
    return json_schema.of(file, arguments)


def _job_python(cluster: str | None, project: Path) -> JobPython:
    profile = load_profile(cluster, project)
    return JobPython.of(profile, profile.resources.gpu_type, homes.home_for(profile.home))


def _installed(python: JobPython) -> Installed:
    def arguments(task: str) -> Mapping[str, str] | None:
        with passing_over(Unreadable):
            return trainer_source.signature(TRAINING_TASKS[task], python).annotations
        return None

    trl = None
    with passing_over(Unreadable):
        trainers = python.find("trl.trainer")  # a bare `trl` may be its command
        trl = trainers and trainers.parent
    # Without TRL this is not the job's environment, and what it lacks says nothing.
    return Installed(arguments, lambda package: trl is not None and not python.has(package), trl)
