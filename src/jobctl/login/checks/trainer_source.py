"""The arguments of the installed trainer, read from its source: importing it would take torch and 8 seconds."""

import ast
import os
import re
from dataclasses import dataclass
from pathlib import Path

from jobctl.core.catalog import Task
from jobctl.core.store.files import Json
from jobctl.login.checks.job_python import JobPython, Unreadable

# Where a package keeps a class that it exports lazily.
_DEFINED_IN = {("transformers", "TrainingArguments"): "transformers.training_args"}
_CHOICES = {
    "optim": ("transformers.training_args", "OptimizerNames"),
    "lr_scheduler_type": ("transformers.trainer_utils", "SchedulerType"),
    "logging_strategy": ("transformers.trainer_utils", "IntervalStrategy"),
}


@dataclass(frozen=True)
class Signature:
    version: str  # "trl 1.20.0"
    annotations: dict[str, str]
    choices: dict[str, list[str]]


def signature(task: Task, python: JobPython) -> Signature:
    package, search = task.config_module.partition(".")[0], python.search
    sources = [_source(name, search) for name in (task.config_module, *(module for module, _ in _CHOICES.values()))]

    def read() -> Json:
        site = sources[0].parents[task.config_module.count(".")]
        version = next((path.stem.replace("-", " ") for path in site.glob(f"{package}-*.dist-info")), package)
        choices = {argument: _members(*place, search) for argument, place in _CHOICES.items()}
        fields = _fields(task.config_module, task.config_class, search)
        choices |= {name: listed for name, node in fields.items() if (listed := _declared_choices(node))}
        return vars(Signature(version, {name: ast.unparse(node.annotation) for name, node in fields.items()}, choices))

    return Signature(**python.remembered("signature", sources, read))


def _declared_choices(field: ast.AnnAssign) -> list[str]:
    """Those in a field's metadata, if it takes one name."""
    for node in ast.walk(field) if ast.unparse(field.annotation) in ("str", "str | None") else ():
        for key, value in zip(node.keys, node.values, strict=True) if isinstance(node, ast.Dict) else ():
            if isinstance(key, ast.Constant) and key.value == "choices" and isinstance(value, ast.List):
                return [
                    each.value for each in value.elts if isinstance(each, ast.Constant) and isinstance(each.value, str)
                ]
    return []


def _members(module: str, enumeration: str, search: list[str]) -> list[str]:
    """By its text, since parsing a module takes a tenth of a second."""
    body = re.search(rf"^class {enumeration}\b.*?(?=^\S)", _source(module, search).read_text("utf-8"), re.M | re.S)
    return re.findall(r'^    [A-Z_\d]+ = "(.+)"', body[0], re.M) if body else []


def _source(module: str, search: list[str]) -> Path:
    for folder in search:
        path = Path(folder, *module.split(".")).with_suffix(".py")
        if os.path.isfile(path):
            return path
    raise Unreadable(f"{module.partition('.')[0]} is not installed for the job's Python (the `train` extra has it)")


def _fields(module: str, name: str, search: list[str]) -> dict[str, ast.AnnAssign]:
    module = _DEFINED_IN.get((module, name), module)
    try:
        tree = ast.parse(_source(module, search).read_bytes())
    except SyntaxError:
        raise Unreadable(f"{module} is written for a newer Python") from None
    imported = {
        alias.asname or alias.name: (
            ".".join(filter(None, [*module.split(".")[: -node.level if node.level else 0], node.module])),
            alias.name,
        )
        for node in tree.body
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    }
    definition = next((node for node in tree.body if isinstance(node, ast.ClassDef) and node.name == name), None)
    if definition is None:
        raise Unreadable(f"{module} does not define {name}")
    found: dict[str, ast.AnnAssign] = {}
    for base in map(ast.unparse, definition.bases):
        found |= _fields(*imported.get(base, (module, base)), search)
    declared = [node for node in definition.body if isinstance(node, ast.AnnAssign)]
    return found | {ast.unparse(node.target): node for node in declared}
