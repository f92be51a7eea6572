"""The arguments of the installed trainer, read from its source: importing it would take torch and 8 seconds."""

import ast
import os
import re
from importlib.util import resolve_name
from pathlib import Path
from typing import NamedTuple

from jobctl.core.catalog import Task
from jobctl.login.checks.job_python import JobPython, Unreadable

# Where a package keeps a class that it exports lazily.
_DEFINED_IN = {("transformers", "TrainingArguments"): "transformers.training_args"}
_CHOICES = {
    "optim": ("transformers.training_args", "OptimizerNames"),
    "lr_scheduler_type": ("transformers.trainer_utils", "SchedulerType"),
    "logging_strategy": ("transformers.trainer_utils", "IntervalStrategy"),
}


class Signature(NamedTuple):
    version: str  # "trl 1.20.0"
    annotations: dict[str, str]
    choices: dict[str, list[str]]


def signature(task: Task, python: JobPython) -> Signature:
    modules = [task.config_module, *(module for module, _ in _CHOICES.values())]
    sources = [_source(module, python.search) for module in modules]
    return Signature(**python.remembered("signature", sources, lambda: _read_signature(task, python.search)._asdict()))


def _read_signature(task: Task, search: list[str]) -> Signature:
    package = task.config_module.partition(".")[0]
    site_packages = _source(task.config_module, search).parents[task.config_module.count(".")]
    version = next((path.stem.replace("-", " ") for path in site_packages.glob(f"{package}-*.dist-info")), package)
    choices = {argument: _members(*enumeration, search) for argument, enumeration in _CHOICES.items()}
    annotations = {}
    for name, field in _fields(task.config_module, task.config_class, search).items():
        annotations[name] = ast.unparse(field.annotation)
        declared = _declared_choices(field)
        if declared and annotations[name] in ("str", "str | None"):
            choices[name] = declared
    return Signature(version, annotations, choices)


def _declared_choices(field: ast.AnnAssign) -> list[str]:
    """The `choices` in a field's metadata."""
    for node in ast.walk(field):
        if not isinstance(node, ast.Dict):
            continue
        for key, value in zip(node.keys, node.values, strict=True):
            if isinstance(key, ast.Constant) and key.value == "choices" and isinstance(value, ast.List):
                constants = [item.value for item in value.elts if isinstance(item, ast.Constant)]
                return [constant for constant in constants if isinstance(constant, str)]
    return []


def _members(module: str, enumeration: str, search: list[str]) -> list[str]:
    """By its text, since parsing a module takes a tenth of a second."""
    body = re.search(rf"^class {enumeration}\b.*?(?=^\S)", _source(module, search).read_text("utf-8"), re.M | re.S)
    if body is None:
        return []
    return re.findall(r'^    [A-Z_\d]+ = "(.+)"', body[0], re.M)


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
    definition = next((node for node in tree.body if isinstance(node, ast.ClassDef) and node.name == name), None)
    if definition is None:
        raise Unreadable(f"{module} does not define {name}")
    imported = _imports_of(tree, module)
    fields: dict[str, ast.AnnAssign] = {}
    for base in map(ast.unparse, definition.bases):
        fields |= _fields(*imported.get(base, (module, base)), search)
    for node in definition.body:
        if isinstance(node, ast.AnnAssign):
            fields[ast.unparse(node.target)] = node
    return fields


def _imports_of(tree: ast.Module, module: str) -> dict[str, tuple[str, str]]:
    """The module and the name that each `from … import` stands for."""
    imported = {}
    for node in tree.body:
        if not isinstance(node, ast.ImportFrom):
            continue
        source = resolve_name("." * node.level + (node.module or ""), package=module.rpartition(".")[0])
        for alias in node.names:
            imported[alias.asname or alias.name] = (source, alias.name)
    return imported
