"""Bringing in another tool's recipe."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from jobctl.api.locating import Reference
from jobctl.core.catalog import TRAINING_TASKS
from jobctl.core.debug_log import passing_over
from jobctl.core.errors import refuse, suggest
from jobctl.login.checks import trainer_source
from jobctl.login.checks.job_python import JobPython, Unreadable
from jobctl.login.config.compose import absolute
from jobctl.login.config.document import label
from jobctl.login.recipes import conversion, origin
from jobctl.login.recipes.conversion import Imported
from jobctl.login.recipes.draft import Installed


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
    if num_processes is not None:
        overrides = [*overrides, f"num_processes={num_processes}"]
    imported = conversion.convert(
        file,
        overrides,
        _installed(JobPython.of_cluster(cluster, folder)),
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
    mode = "w" if force else "x"
    try:
        with target.open(mode, encoding="utf-8") as written:
            written.write(imported.text)
    except FileExistsError:
        raise refuse(f"{label(target)} exists", "name another file, or pass --force to replace it") from None
    return dataclasses.replace(imported, file=str(target))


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
