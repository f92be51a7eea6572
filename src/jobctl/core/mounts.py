"""Which kind of file system holds a path."""

import os
import re
from pathlib import Path

IN_MEMORY = ("tmpfs", "ramfs", "devtmpfs")
_TABLE = "/proc/self/mounts"


def read_table() -> str:
    return Path(_TABLE).read_text(errors="replace") if os.path.exists(_TABLE) else ""


def file_system_of(path: str, table: str) -> str | None:
    """The type of the innermost mount that holds it, such as ext4."""
    kinds = {_folder(place): kind for _, place, kind, *_ in map(str.split, table.splitlines())}
    holding = [place for place in kinds if f"{path}/".startswith(place)]
    return kinds.get(max(holding, key=len, default=""))


def _folder(place: str) -> str:
    unescaped = re.sub(r"\\(\d{3})", lambda code: chr(int(code[1], 8)), place)
    return unescaped.rstrip("/") + "/"
