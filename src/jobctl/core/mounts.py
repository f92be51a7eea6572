"""Which kind of file system holds a path."""

from __future__ import annotations

import os
import re
from pathlib import Path

IN_MEMORY = ("tmpfs", "ramfs", "devtmpfs")
_TABLE = "/proc/self/mounts"


def read_table() -> str:
    if not os.path.exists(_TABLE):
        return ""
    return Path(_TABLE).read_text(errors="replace")


def file_system_of(path: str, table: str) -> str | None:
    """The type of the innermost mount that holds it, such as ext4."""
    kind_by_folder = {}
    for line in table.splitlines():
        _device, place, kind, *_ = line.split()
        kind_by_folder[_folder(place)] = kind
    holding = [folder for folder in kind_by_folder if f"{path}/".startswith(folder)]
    if not holding:
        return None
    return kind_by_folder[max(holding, key=len)]


def _folder(place: str) -> str:
    unescaped = re.sub(r"\\(\d{3})", lambda code: chr(int(code[1], 8)), place)
    return unescaped.rstrip("/") + "/"
