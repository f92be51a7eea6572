"""The names and types under `training`, against the trainer that the job will use."""

import math
from typing import Any, NamedTuple

from jobctl.core.catalog import TASKS, Task
from jobctl.core.errors import suggest
from jobctl.core.store import placeholders
from jobctl.login.checks import trainer_source
from jobctl.login.checks.job_python import JobPython, Unreadable
from jobctl.login.config.load import LoadedExperiment
from jobctl.login.config.validation import Invalid
from jobctl.login.jobspec import batch

_GONE = {
    "max_prompt_length": "it is gone; max_length bounds the prompt and the answer together",
    "group_by_length": "write train_sampling_strategy: group_by_length",
}
_MANY_CHOICES = 10


class _Simple(NamedTuple):
    types: tuple[type, ...]
    words: str


_SIMPLE = {
    "int": _Simple((int,), "a whole number"),
    "float": _Simple((int, float), "a number"),
    "bool": _Simple((bool,), "true or false"),
    "None": _Simple((type(None),), "null"),
}
# The least and the most. The trainers take these without a word, and fail or learn nothing later.
_RANGES: dict[str, tuple[float, float]] = {
    **dict.fromkeys(("adam_beta1", "adam_beta2", "label_smoothing_factor", "top_p"), (0, 1)),
    **dict.fromkeys(("weight_decay", "warmup_steps", "logging_steps", "dataloader_num_workers"), (0, math.inf)),
    **dict.fromkeys(("learning_rate", "num_train_epochs", "beta", "temperature", "adam_epsilon"), (0, math.inf)),
    **dict.fromkeys(("per_device_eval_batch_size", "max_length", "max_completion_length"), (1, math.inf)),
    "seed": (0, 2**32 - 1),
}


def check(loaded: LoadedExperiment, python: JobPython) -> None:
    task = TASKS[str(loaded.experiment.task)]
    findings = loaded.findings
    try:
        signature = trainer_source.signature(task, python)
    except Unreadable as reason:
        findings.notes.append(f"the names under `training` were not checked: {reason}")
        return
    annotations = signature.annotations | _own_annotations(task)
    for name, value in loaded.experiment.training.items():
        path = ("training", name)
        if findings.has_problem(*path) or (name in batch.KEYS and value is None):
            continue
        if name not in annotations:
            cause = f"training.{name} is not an argument of {task.config_class} ({signature.version})"
            findings.add(path, cause, _GONE.get(name) or suggest(name, annotations))
            continue
        flaw = (
            _not_a_choice(value, signature.choices.get(name))
            or _of_another_type(value, annotations[name])
            or _out_of_range(name, value)
        )
        if flaw:
            findings.add(path, f"training.{name} {flaw.cause}", flaw.remedy)
        elif name == "learning_rate" and _is_number(value) and value > 1:
            findings.notes.append(f"{findings.where(path)}: the learning rate is {value:g}; has it lost a minus sign?")


def _own_annotations(task: Task) -> dict[str, str]:
    """Of the arguments that are jobctl's, and not the trainer's."""
    annotations = dict.fromkeys([*task.own_arguments, batch.TOTAL], "Any") | {"regroup": "bool"}
    return annotations | {name: "int | None" for name in task.own_arguments if "length" in name}


def _not_a_choice(value: Any, choices: list[str] | None) -> Invalid | None:
    if not choices or value is None or value in choices:
        return None
    longer_name = next((choice for choice in choices if choice.startswith(f"{value}_")), None)  # adamw is adamw_torch
    otherwise = "see `jobctl list`" if len(choices) >= _MANY_CHOICES else None
    return Invalid(f"cannot be {value!r}", suggest(longer_name or str(value), choices, otherwise=otherwise))


def _of_another_type(value: Any, annotation: str) -> Invalid | None:
    """Only numbers and booleans are judged."""
    parts = [part.strip() for part in annotation.split("|")]
    if not all(part in _SIMPLE for part in parts):
        return None
    if isinstance(value, str) and placeholders.marked_names(value):
        return None
    if any(type(value) in _SIMPLE[part].types for part in parts):
        return None
    expected = " or ".join(_SIMPLE[part].words for part in parts)
    return Invalid(f"must be {expected}, not {value!r}", "write it without quotes, units or commas")


def _out_of_range(name: str, value: Any) -> Invalid | None:
    if name not in _RANGES or not _is_number(value):
        return None
    least, most = _RANGES[name]
    if least <= value <= most:
        return None
    if most == math.inf:
        return Invalid(f"cannot be {value:g}", f"give {least} or more")
    return Invalid(f"cannot be {value:g}", f"give a number from {least} to {most}")


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)
