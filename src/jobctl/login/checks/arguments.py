"""The names and types under `training`, against the trainer that the job will use."""

import math
from typing import Any

from jobctl.core.catalog import TASKS
from jobctl.core.errors import suggest
from jobctl.core.store import placeholders
from jobctl.login.checks import trainer_source
from jobctl.login.checks.job_python import JobPython, Unreadable
from jobctl.login.config.load import LoadedExperiment
from jobctl.login.jobspec import batch

_GONE = {
    "max_prompt_length": "it is gone; max_length bounds the prompt and the answer together",
    "group_by_length": "write train_sampling_strategy: group_by_length",
}
_SIMPLE: dict[str, tuple[tuple[type, ...], str]] = {
    "int": ((int,), "a whole number"),
    "float": ((int, float), "a number"),
    "bool": ((bool,), "true or false"),
    "None": ((type(None),), "null"),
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
    task, findings = TASKS[loaded.experiment.task or ""], loaded.findings
    try:
        known = trainer_source.signature(task, python)
    except Unreadable as reason:
        findings.notes.append(f"the names under `training` were not checked: {reason}")
        return
    annotations = known.annotations | {name: "int | None" if "length" in name else "Any" for name in task.own_arguments}
    annotations["global_batch_size"] = "Any"
    for name, value in loaded.experiment.training.items():
        path = ("training", name)
        if findings.spoils(*path) or (name in batch.KEYS and value is None):
            continue
        if name not in annotations:
            remedy = _GONE.get(name) or suggest(name, annotations)
            findings.add(path, f"training.{name} is not an argument of {task.config_class} ({known.version})", remedy)
        elif (choices := known.choices.get(name)) and value is not None and value not in choices:
            begun = next((each for each in choices if each.startswith(f"{value}_")), None)  # adamw is adamw_torch
            hint = suggest(begun or str(value), choices)
            remedy = hint if hint.endswith("?") or len(choices) < 10 else "see `jobctl list`"
            findings.add(path, f"training.{name} cannot be {value!r}", remedy)
        elif expected := _expected(annotations[name], value):
            findings.add(
                path, f"training.{name} must be {expected}, not {value!r}", "write it without quotes, units or commas"
            )
        elif name in _RANGES and type(value) in (int, float) and not _RANGES[name][0] <= value <= _RANGES[name][1]:
            least, most = _RANGES[name]
            remedy = f"give {least} or more" if most == math.inf else f"give a number from {least} to {most}"
            findings.add(path, f"training.{name} cannot be {value:g}", remedy)
        elif name == "learning_rate" and type(value) in (int, float) and value > 1:
            findings.notes.append(f"{findings.where(path)}: the learning rate is {value:g}; has it lost a minus sign?")


def _expected(annotation: str, value: Any) -> str | None:
    """What the value should have been. Only numbers and booleans are judged."""
    kinds = [_SIMPLE.get(part.strip()) for part in annotation.split("|")]
    if not all(kinds) or (isinstance(value, str) and placeholders.marked_names(value)):
        return None
    simple = [kind for kind in kinds if kind]
    return None if any(type(value) in types for types, _ in simple) else " or ".join(name for _, name in simple)
