"""The files that a path, a pattern or a folder stands for."""

import glob
import os

from jobctl.core.data.formats import format_of

_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "state.json", "readme.txt", "license.txt")


def files_named(name: str, any_format: bool) -> list[str]:
    if os.path.isdir(name):
        paths = glob.glob(os.path.join(glob.escape(name), "**"), recursive=True)
        if not any_format:
            paths = _data_among(paths)
    elif os.path.exists(name):
        paths = [name]
    else:
        paths = glob.glob(name, recursive=True)
    return sorted(path for path in paths if os.path.isfile(path))


def _data_among(paths: list[str]) -> list[str]:
    """A folder's files of one format, since notes and caches lie beside the data."""
    usable = [path for path in paths if _may_be_data(path)]
    for kind in ("jsonl", "arrow", "parquet", "csv", "tsv", "json", "text"):
        of_this_kind = [path for path in usable if format_of(path) == kind]
        if of_this_kind:
            return of_this_kind
    return []


def _may_be_data(path: str) -> bool:
    name = os.path.basename(path).lower()
    is_cache = name.startswith("cache-") and name.endswith(".arrow")
    return name not in _NOT_DATA and not is_cache
