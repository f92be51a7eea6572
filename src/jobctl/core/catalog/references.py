"""Users' own code, named as `file.py:name`, `module:name` or a package's entry point."""

import functools
import importlib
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
    return place if place.endswith(".py") else None


def short_name(name: str) -> str:
    return name.rpartition(":")[2]


def entry_points(kind: str, search: list[str]) -> dict[str, Function]:
    """What the packages on `search` offer in the group jobctl.KIND."""
    from importlib import metadata  # slow, and seldom needed

    return {
        point.name: Function(f"{point.value}, from {package.name}", f"{point.module}:{point.attr}")
        for package in metadata.distributions(path=search)
        for point in package.entry_points
        if point.group == f"jobctl.{kind}"
    }


def load(name: str, kind: str = "", built_in: Mapping[str, Function] | None = None) -> Any:
    if not is_reference(name):
        known = built_in if built_in and name in built_in else entry_points(kind, sys.path)
        if name not in known:
            raise ImportError(f"no package for {sys.executable} offers {name} among jobctl.{kind}")
        name = known[name].reference
    place, _, inside = name.rpartition(":")
    place = _STORED_MODULES.get(place, place)
    module = _import_file(_in_snapshot(place)) if place.endswith(".py") else importlib.import_module(place)
    return functools.reduce(getattr, inside.split("."), module)


def _in_snapshot(path: str) -> str:
    """In a job, the copy that was made at submission."""
    root, copy = os.environ.get("JOBCTL_CODE_ROOT"), os.environ.get("JOBCTL_CODE_DIR")
    return os.path.join(copy, os.path.relpath(path, root)) if root and copy else path


@functools.cache
def _import_file(path: str) -> Any:
    from importlib import util

    folder, name = os.path.dirname(path), os.path.basename(path).removesuffix(".py")
    if folder not in sys.path:
        sys.path.append(folder)  # last, so that it can import its neighbours, and they hide no library
    if getattr(sys.modules.get(name), "__file__", None) == path:
        return sys.modules[name]
    found = util.find_spec(name) if name.isidentifier() and name not in sys.modules else None
    if found is None or found.origin != path:
        name = "jobctl_own_" + re.sub(r"\W", "_", path)
    spec = util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
