"""Opening a data file that may be compressed."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import IO, Any

from jobctl.core.data import bad

ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
MODULES = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": ZSTD, ".zstd": ZSTD}


def suffix_of(path: str) -> str:
    """Empty for a file that is not compressed."""
    for suffix in MODULES:
        if path.lower().endswith(suffix):
            return suffix
    return ""


@contextlib.contextmanager
def opened(path: str, label: str) -> Iterator[IO[str]]:
    """The file as text, in which bytes that are not UTF-8 are kept for the reader to name."""
    options: dict[str, Any] = {"encoding": "utf-8-sig", "errors": "surrogateescape", "newline": ""}
    opener = open
    if suffix_of(path):
        opener = library_for(path).open
    with opener(path, "rt", **options) as file, naming_damage(path, label):
        yield file


def library_for(path: str) -> ModuleType:
    return importlib.import_module(MODULES[suffix_of(path)])


@contextlib.contextmanager
def naming_damage(path: str, label: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not (suffix_of(path) and _is_damage(error)):
            raise
        cause = f"this is not a whole {suffix_of(path)} file: {error}"
        raise bad(label, cause, "copy or compress it again") from None


def _is_damage(error: Exception) -> bool:
    """Each library has an error of its own. An OSError with a number is the disk's."""
    if isinstance(error, OSError):
        return error.errno is None
    return type(error).__name__ in ("EOFError", "error", "LZMAError", "ZstdError")
