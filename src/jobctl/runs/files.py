"""Reading and writing that is safe on NFS and Lustre: no locks, and nothing half written."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

Json = dict[str, Any]
T = TypeVar("T")


def aside(path: Path) -> Path:
    """A hidden name next to `path` that no other process will choose."""
    return path.with_name(f".{path.name}.{os.urandom(4).hex()}")


@contextlib.contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """A place to write a large file, which takes the name `path` once it is whole and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = aside(path)
    try:
        yield draft
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes, *, durable: bool = False) -> None:
    draft = aside(path)
    if not os.path.isdir(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with open(draft, "wb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    except OSError:
        draft.unlink(missing_ok=True)
        raise


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="surrogateescape"))


def write_json(path: Path, value: Any, *, durable: bool = False) -> None:
    write_bytes(path, json.dumps(value, indent=1, default=vars).encode() + b"\n", durable=durable)


def read_json(path: Path) -> Any:
    """None if the file is missing, or was left empty by a node that died before flushing it."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


def build(kind: type[T], data: Json) -> T:
    """A dataclass from stored fields. Those of a later release are passed over."""
    names = kind.__dataclass_fields__  # type: ignore[attr-defined]
    return kind(**{name: value for name, value in data.items() if name in names})


def read_as(kind: type[T], path: Path) -> T | None:
    data = read_json(path)
    return None if data is None else build(kind, data)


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
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except (FileNotFoundError, NotADirectoryError):
        return []


def numbers_in(folder: Path) -> list[int]:
    return sorted(int(name) for name in names_in(folder) if name.isdecimal())


def read_tail(path: Path, size_bytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - size_bytes))
            return file.read(size_bytes)
    except FileNotFoundError:
        return b""
