"""Reading and writing that is safe on NFS and Lustre: no locks, and nothing half written."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from jobctl.core.debug_log import passing_over
from jobctl.core.errors import Damaged, Problem

# What a stored file of the wrong shape raises, wherever it is used.
MISREAD = (TypeError, LookupError, ValueError, AttributeError, IsADirectoryError)

_PASSING_FAULTS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.ESHUTDOWN)
_PATIENCE_S = 3
_PATIENCE_IN_JOB_S = 60

Json = dict[str, Any]
T = TypeVar("T")


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def aside(path: Path) -> Path:
    """A hidden name next to `path` that no other process will choose."""
    return path.with_name(f".{path.name}.{os.urandom(4).hex()}")


@contextlib.contextmanager
def drafted(path: Path, mode: int = 0o666) -> Iterator[Path]:
    """A place to write a large file, which takes the name `path` once it is whole and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = aside(path)
    try:
        draft.touch(mode)
        yield draft
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def with_mode(mode: int) -> Callable[[str, int], int]:
    """An opener. A new file gets this mode, less the umask, and is at no moment more readable."""
    return lambda path, flags: os.open(path, flags, mode)


def write_bytes(path: Path, content: bytes, *, durable: bool = False, mode: int = 0o666) -> None:
    _patiently(lambda target: _write_whole(target, content, durable, mode), path)


def _write_whole(path: Path, content: bytes, durable: bool, mode: int) -> None:
    draft = aside(path)
    if not os.path.isdir(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with open(draft, "wb", opener=with_mode(mode)) as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    except OSError:
        with passing_over(OSError):
            draft.unlink()
        raise


def write_text(path: Path, text: str, *, mode: int = 0o666) -> None:
    write_bytes(path, text.encode(errors="surrogateescape"), mode=mode)


def write_json(path: Path, value: Any, *, durable: bool = False) -> None:
    write_bytes(path, json.dumps(value, indent=1, default=vars).encode() + b"\n", durable=durable)


def read_json(path: Path) -> Any:
    """None if the file is missing, or was left empty by a node that died before flushing it."""
    try:
        return json.loads(_patiently(_read_listed, path))
    except (FileNotFoundError, NotADirectoryError, ValueError, RecursionError):
        return None


def _read_listed(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        if not exists(path):
            raise
    return path.read_bytes()


def exists(path: Path) -> bool:
    """NFS remembers for up to a minute that a name was missing. Listing its folder makes it look again."""
    if os.path.lexists(path):
        return True
    try:
        return path.name in _patiently(os.listdir, path.parent)
    except (FileNotFoundError, NotADirectoryError):
        return False


def is_passing_fault(error: BaseException) -> bool:
    """A shared file system fails for moments. In a job, that may also show as a refusal of the run's own files."""
    if not isinstance(error, OSError):
        return False
    if error.errno == errno.EACCES:
        run_dir = os.environ.get("JOBCTL_RUN_DIR")
        return run_dir is not None and str(error.filename).startswith(run_dir)
    return error.errno in _PASSING_FAULTS


def _patiently(action: Callable[[Path], T], path: Path) -> T:
    """Tries the action again while the file system has a passing fault."""
    deadline = None
    while True:
        try:
            return action(path)
        except OSError as error:
            if deadline is None:
                deadline = time.monotonic() + _patience_s()
            if not is_passing_fault(error) or time.monotonic() > deadline:
                raise
        time.sleep(0.25)


def _patience_s() -> float:
    if "JOBCTL_RUN_DIR" in os.environ:
        return _PATIENCE_IN_JOB_S
    return _PATIENCE_S


def read_mapping(path: Path) -> Json:
    """Empty if the file is missing or damaged."""
    stored = read_json(path)
    if not isinstance(stored, dict):
        return {}
    return stored


def read_required(path: Path) -> Json:
    stored = read_mapping(path)
    if stored:
        return stored
    if os.path.lexists(path):
        raise damaged(f"{path} is damaged")
    raise damaged(f"{path} is lost")


def damaged(cause: str) -> Damaged:
    return Damaged(Problem("", cause, "restore the run's folder from a backup, or move it away"))


def build(kind: type[T], data: Json) -> T:
    """A dataclass from stored fields. Those of a later release are passed over."""
    names = kind.__dataclass_fields__  # type: ignore[attr-defined]
    return kind(**{name: value for name, value in data.items() if name in names})


def build_if_any(kind: type[T], data: Json | None) -> T | None:
    if data is None:
        return None
    return build(kind, data)


def read_as(kind: type[T], path: Path) -> T | None:
    return build_if_any(kind, read_json(path))


def read_each_as(kind: type[T], paths: Iterable[Path]) -> list[T]:
    """A dataclass from each of the files that can be read."""
    records = []
    for path in paths:
        record = read_as(kind, path)
        if record is not None:
            records.append(record)
    return records


def append_event(path: Path, event: Json) -> None:
    with path.open("a") as file:
        file.write(json.dumps(event) + "\n")


def read_events(path: Path) -> list[Json]:
    try:
        lines = path.read_bytes().splitlines()
    except FileNotFoundError:
        return []
    events = []
    for line in lines:
        try:
            events.append(json.loads(line))
        except ValueError:  # torn by a kill or a full disk
            continue
    return events


def names_in(folder: Path) -> list[str]:
    try:
        return sorted(name for name in _patiently(os.listdir, folder) if not name.startswith("."))
    except (FileNotFoundError, NotADirectoryError):
        return []


def numbers_in(folder: Path) -> list[int]:
    return sorted(int(name) for name in names_in(folder) if name.isdecimal())


def read_tail(path: Path, size_bytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            end = file.seek(0, os.SEEK_END)
            file.seek(max(0, end - size_bytes))
            return file.read(size_bytes)
    except FileNotFoundError:
        return b""
