"""The files that a path, a pattern or a folder stands for."""

import glob
import os

from jobctl.core.data.formats import format_of

_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "state.json", "readme.txt", "license.txt")


def files_named(name: str, any_format: bool) -> list[str]:
    if os.path.isdir(name):
        paths = glob.glob(os.path.join(glob.escape(name), "**"), recursive=True)
        paths = paths if any_format else _data_among(paths)
    else:
        paths = [name] if os.path.exists(name) else glob.glob(name, recursive=True)
    return sorted(filter(os.path.isfile, paths))


def _data_among(paths: list[str]) -> list[str]:
    """A folder's files of one format, since notes and caches lie beside the data."""
    names = {path: os.path.basename(path).lower() for path in paths}
    usable = [
        path
        for path, name in names.items()
        if name not in _NOT_DATA and not (name.startswith("cache-") and name.endswith(".arrow"))
    ]
    for kind in ("jsonl", "arrow", "parquet", "csv", "tsv", "json", "text"):
        if chosen := [path for path in usable if format_of(path) == kind]:
            return chosen
    return []
