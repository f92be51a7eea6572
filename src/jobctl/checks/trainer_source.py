"""The arguments of the installed trainer, read from its source: importing it would take torch and 8 seconds."""

import ast
import contextlib
import hashlib
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from jobctl.catalog import Task
from jobctl.runs import files

# Where a package keeps a class that it exports lazily.
_DEFINED_IN = {("transformers", "TrainingArguments"): "transformers.training_args"}


class Unreadable(Exception):
    pass


@dataclass(frozen=True)
class Signature:
    version: str  # "trl 1.20.0"
    annotations: dict[str, str]


def import_path(python: str) -> list[str]:
    if python == sys.executable:
        return sys.path
    try:
        asked = [python, "-c", "import sys; print(*sys.path[1:], sep='\\n')"]
        return subprocess.run(asked, capture_output=True, text=True, check=True, timeout=20).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        raise Unreadable(f"{python} does not run on this machine") from None


def signature(task: Task, search: list[str], cache_dir: Path | None) -> Signature:
    package = task.config_module.partition(".")[0]
    stamps = [
        (str(path), path.stat().st_mtime_ns)
        for path in (_source(name, search) for name in (task.config_module, *_DEFINED_IN.values()))
    ]
    cache = cache_dir and cache_dir / f"trainer-{hashlib.sha256(repr(stamps).encode()).hexdigest()[:16]}.json"
    if cache and (known := files.read_as(Signature, cache)):
        return known
    site = Path(stamps[0][0]).parents[task.config_module.count(".")]
    version = next((path.stem.replace("-", " ") for path in site.glob(f"{package}-*.dist-info")), package)
    found = Signature(version, _fields(task.config_module, task.config_class, search))
    with contextlib.suppress(OSError):
        if cache:
            files.write_json(cache, found)
    return found


def _source(module: str, search: list[str]) -> Path:
    for folder in search:
        path = Path(folder, *module.split(".")).with_suffix(".py")
        if os.path.isfile(path):
            return path
    raise Unreadable(f"{module.partition('.')[0]} is not installed for the job's Python (the `train` extra has it)")


def _fields(module: str, name: str, search: list[str]) -> dict[str, str]:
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
    found: dict[str, str] = {}
    for base in map(ast.unparse, definition.bases):
        found |= _fields(*imported.get(base, (module, base)), search)
    declared = [node for node in definition.body if isinstance(node, ast.AnnAssign)]
    return found | {ast.unparse(node.target): ast.unparse(node.annotation) for node in declared}
