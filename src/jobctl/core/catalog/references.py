"""Users' own code, named as `file.py:name`, `module:name` or a package's entry point."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Mapping
from typing import Any

from jobctl.core.catalog import Function

# A spec.json names the built-in functions by these modules, so the names are part of the stored format.
_STORED_MODULES = {
    "jobctl.scores.rewards": "jobctl.ranks.scores.rewards",
    "jobctl.records.preprocess": "jobctl.core.data.preprocess",
}


def is_reference(name: str) -> bool:
    return re.fullmatch(r"(.+\.py|\w+(\.\w+)*):\w+(\.\w+)*", name, re.S) is not None


def file_of(name: str) -> str | None:
    place = name.rpartition(":")[0]
    if not place.endswith(".py"):
        return None
    return place


def short_name(name: str) -> str:
    return name.rpartition(":")[2]


def entry_points(kind: str, search: list[str]) -> dict[str, Function]:
    """What the packages on `search` offer in the group jobctl.KIND."""
    from importlib import metadata  # slow, and seldom needed

    functions = {}
    for package in metadata.distributions(path=search):
        for point in package.entry_points:
            if point.group == f"jobctl.{kind}":
                functions[point.name] = Function(f"{point.value}, from {package.name}", f"{point.module}:{point.attr}")
    return functions


def load(name: str, kind: str = "", built_in: Mapping[str, Function] | None = None) -> Any:
    if not is_reference(name):
        name = _reference_named(name, kind, built_in or {})
    place, _, attributes = name.rpartition(":")
    if place.endswith(".py"):
        module = _import_file(_in_snapshot(place))
    else:
        module = importlib.import_module(_STORED_MODULES.get(place, place))
    return functools.reduce(getattr, attributes.split("."), module)


def _reference_named(name: str, kind: str, built_in: Mapping[str, Function]) -> str:
    if name in built_in:
        return built_in[name].reference
    offered = entry_points(kind, sys.path)
    if name not in offered:
        raise ImportError(f"no package for {sys.executable} offers {name} among jobctl.{kind}")
    return offered[name].reference


def _in_snapshot(path: str) -> str:
    """In a job, the copy that was made at submission."""
    root = os.environ.get("JOBCTL_CODE_ROOT")
    copy = os.environ.get("JOBCTL_CODE_DIR")
    if not root or not copy:
        return path
    return os.path.join(copy, os.path.relpath(path, root))


@functools.cache
def _import_file(path: str) -> Any:
    folder = os.path.dirname(path)
    name = os.path.basename(path).removesuffix(".py")
    if folder not in sys.path:
        sys.path.append(folder)  # last, so that it can import its neighbours, and they hide no library
    if getattr(sys.modules.get(name), "__file__", None) == path:
        return sys.modules[name]
    if not _would_import(name, path):
        name = "jobctl_own_" + re.sub(r"\W", "_", path)
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    spec.loader.exec_module(module)
    return module


def _would_import(name: str, path: str) -> bool:
    """Whether `import name` would load this file."""
    if not name.isidentifier() or name in sys.modules:
        return False
    spec = importlib.util.find_spec(name)
    return spec is not None and spec.origin == path
