"""The user's own program, and its command line."""

import json
from typing import Any

from jobctl.core.catalog import SCRIPT_TASK
from jobctl.core.store.files import Json
from jobctl.core.store.spec import Program
from jobctl.login.config.load import LoadedExperiment


def program(loaded: LoadedExperiment, script: str | None) -> Program:
    """`script` is its path within the code snapshot."""
    experiment = loaded.experiment
    if loaded.inputs.accelerate and experiment.launcher not in (None, "accelerate"):
        cause = f"launcher: {experiment.launcher} would ignore the accelerate config"
        loaded.findings.add(("launcher",), cause, "remove it")
    arguments = command_line(experiment.args)
    if experiment.task == SCRIPT_TASK:
        return Program(script, experiment.module, arguments, launcher(loaded))
    return Program(script, experiment.module, arguments, launcher(loaded), experiment.task, experiment.args)


def launcher(loaded: LoadedExperiment) -> str | None:
    """None where srun starts each rank itself."""
    chosen = loaded.experiment.launcher
    if chosen is None and loaded.inputs.accelerate:
        return "accelerate"
    if chosen == "none":
        return None
    return chosen


def command_line(args: list[Any] | Json) -> list[str]:
    if isinstance(args, list):
        return [_word(item) for item in args]
    words = []
    for key, value in args.items():
        words += _flag_with_values(key, value)
    return words


def _flag_with_values(key: str, value: Any) -> list[str]:
    """True is a bare flag, and false or null leaves the flag out."""
    if value is None or value is False:
        return []
    flag = key if key.startswith("-") else f"--{key}"
    if value is True:
        return [flag]
    if isinstance(value, list):
        return [flag, *map(_word, value)]
    return [flag, _word(value)]


def _word(value: Any) -> str:
    if isinstance(value, dict | list | bool | None):
        return json.dumps(value, ensure_ascii=False).replace("\\u0000", "\0")  # placeholders stay placeholders
    return str(value)
