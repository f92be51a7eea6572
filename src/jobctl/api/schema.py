"""Describing jobctl's own files to editors."""

from pathlib import Path

from jobctl.core.catalog import TRAINING_TASKS
from jobctl.core.errors import refuse, suggest
from jobctl.core.store.files import Json
from jobctl.login.checks import trainer_source
from jobctl.login.checks.job_python import JobPython, Unreadable
from jobctl.login.config import json_schema


def schema(file: str = "experiment", *, trainer: bool = False, cluster: str | None = None) -> Json:
    """The JSON Schema of an `experiment` or a `profile`. `trainer` adds the installed trainers' arguments."""
    if file not in json_schema.FILES:
        raise refuse(f"there is no schema of {file!r}", suggest(file, json_schema.FILES))
    if not trainer:
        return json_schema.json_schema(file)
    try:
        arguments = _trainer_arguments(JobPython.of_cluster(cluster, Path.cwd()))
    except Unreadable as reason:
        raise refuse(f"the trainers' arguments cannot be read: {reason}", "leave out --trainer") from None
    return json_schema.json_schema(file, arguments)


def _trainer_arguments(python: JobPython) -> dict[str, list[str]]:
    """Those of every task, each with the values that it is known to take."""
    arguments: dict[str, list[str]] = {"global_batch_size": [], "regroup": []}
    for task in TRAINING_TASKS.values():
        signature = trainer_source.signature(task, python)
        for name in (*signature.annotations, *task.own_arguments):
            arguments[name] = signature.choices.get(name, [])
    return arguments
