"""The names and types under `training`, against the trainer that the job will use."""

from pathlib import Path
from typing import Any

from jobctl.catalog import TASKS
from jobctl.checks import trainer_source
from jobctl.errors import suggest
from jobctl.experiment.load import Loaded
from jobctl.jobspec import batch
from jobctl.runs import placeholders

_OURS = ("global_batch_size",)
_RENAMED = {
    "evaluation_strategy": "eval_strategy",
    "max_seq_length": "max_length",
    "warmup_ratio": "warmup_steps, which takes a fraction too",
}
_SIMPLE: dict[str, tuple[tuple[type, ...], str]] = {
    "int": ((int,), "a whole number"),
    "float": ((int, float), "a number"),
    "bool": ((bool,), "true or false"),
    "None": ((type(None),), "null"),
}


def check(loaded: Loaded, python: str, cache_dir: Path | None) -> None:
    task, findings = TASKS[loaded.experiment.task or ""], loaded.findings
    try:
        known = trainer_source.signature(task, trainer_source.import_path(python), cache_dir)
    except trainer_source.Unreadable as reason:
        findings.notes.append(f"the names under `training` were not checked: {reason}")
        return
    for name, value in loaded.experiment.training.items():
        path = ("training", name)
        if name in _OURS or findings.spoils(*path) or (name in batch.KEYS and value is None):
            continue
        if name not in known.annotations:
            remedy = f"it is now {_RENAMED[name]}" if name in _RENAMED else suggest(name, [*known.annotations, *_OURS])
            findings.add(path, f"training.{name} is not an argument of {task.config_class} ({known.version})", remedy)
        elif expected := _expected(known.annotations[name], value):
            findings.add(
                path, f"training.{name} must be {expected}, not {value!r}", "write it without quotes, units or commas"
            )


def _expected(annotation: str, value: Any) -> str | None:
    """What the value should have been. Only numbers and booleans are judged."""
    kinds = [_SIMPLE.get(part.strip()) for part in annotation.split("|")]
    if not all(kinds) or (isinstance(value, str) and placeholders.marked_names(value)):
        return None
    simple = [kind for kind in kinds if kind]
    return None if any(type(value) in types for types, _ in simple) else " or ".join(name for _, name in simple)
