"""Describing jobctl's own files to editors."""

from pathlib import Path

from jobctl.api.import_recipe import job_python_of
from jobctl.core.catalog import TRAINING_TASKS
from jobctl.core.errors import refuse, suggest
from jobctl.core.store.files import Json
from jobctl.login.checks import trainer_source
from jobctl.login.checks.job_python import Unreadable
from jobctl.login.config import json_schema


def schema(file: str = "experiment", *, trainer: bool = False, cluster: str | None = None) -> Json:
    """The JSON Schema of an `experiment` or a `profile`. `trainer` adds the installed trainers' arguments."""
    if file not in json_schema.FILES:
        raise refuse(f"there is no schema of {file!r}", suggest(file, json_schema.FILES))
    if not trainer:
        return json_schema.of(file)
    python, arguments = job_python_of(cluster, Path.cwd()), {"global_batch_size": list[str]()}
    try:
        for task in {each.config_class: each for each in TRAINING_TASKS.values()}.values():
            known = trainer_source.signature(task, python)
            arguments |= {name: known.choices.get(name, []) for name in (*known.annotations, *task.own_arguments)}
    except Unreadable as reason:
        raise refuse(f"the trainers' arguments cannot be read: {reason}", "leave out --trainer") from None
    return json_schema.of(file, arguments)
