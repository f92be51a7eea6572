"""HOME/cache/TABLE-USER.jsonl: an index of what is known of each run, so that a command need not open them all.

It may be deleted at any time. Each command has a table of its own, and loads no other. Each user has a file of their
own, since users see different runs and may not replace each other's files.

The format: a line for each run, as [version, run id, stamp, expires_at, value]. A line that is torn, or of another
version, is passed over.

The staleness rule: a line holds while the run's stamp is unchanged. The stamp is the times of the folders that the
table watches, and takes one `stat` call for each. A table of facts that never change watches no folder.
"""

import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from jobctl.core.debug_log import LOG, passing_over
from jobctl.core.store import files
from jobctl.core.store.run import current_user

# Whatever changes a run's cost or outcome renames a file into one of these.
FOLDERS_OF_COST_AND_OUTCOME = ("jobs", "launches")

_TICK_S = 3  # a second change within one tick of the file system's clock could leave the same stamp
_LISTINGS_CACHED_S = 90  # NFS can hide a job's last files for a minute

T = TypeVar("T")
Stamp = list[int]  # in nanoseconds: the latest mtime of the watched folders, then the ctime of each


class _Line(NamedTuple):
    stamp: Stamp
    expires_at: float | None  # of a value that was read soon after a change, and is to be read once more
    value: Any


class Table(Generic[T]):
    """One kind of value that is kept for each run."""

    def __init__(
        self,
        name: str,
        version: str,
        decode: Callable[[Any], T],
        *,
        watches: tuple[str, ...] = (),
        is_pooled: bool = False,
    ) -> None:
        """`decode` makes a value from its JSON, and raises one of files.MISREAD if it cannot.

        Change `version` with what a value holds, or how it is derived. A pooled table is read from every user's file.
        """
        self.name = name
        self.version = version
        self.decode = decode
        self.watches = watches
        self.is_pooled = is_pooled

    def path(self, home: Path) -> Path:
        return home / "cache" / f"{self.name}-{current_user()}.jsonl"

    def append(self, home: Path, run_id: str, value: T) -> None:
        """Adds a fact that never changes, without reading the table."""
        assert not self.watches
        with passing_over(OSError), self.path(home).open("a") as file:
            file.write(_encode(self, run_id, _Line([], None, value)))


class Index(Generic[T]):
    """A table of one home, loaded. Ask `holds` of each run, `put` what it lacks, and then `save`."""

    def __init__(self, table: Table[T], home: Path) -> None:
        self._table = table
        self._path = table.path(home)
        self._runs_dir = str(home / "runs")
        self._loaded_at = time.time()
        self._own_lines = _read(table, self._path)
        self._loaded_lines = self._own_lines
        colleagues_lines = _read_colleagues(table, self._path)
        if colleagues_lines:
            self._loaded_lines = colleagues_lines | self._own_lines
        self._lines: dict[str, _Line] = {}  # those that are known to hold
        self._stamps: dict[str, Stamp] = {}  # of the runs that are to be read

    def run_ids(self) -> list[str]:
        """The runs that have a line, whether or not it holds, oldest first."""
        return sorted(self._loaded_lines)

    def holds(self, run_id: str) -> bool:
        """Whether the run's value is known. Raises OSError if a watched folder is missing or private."""
        stamp = self._stamp(run_id)
        line = self._loaded_lines.get(run_id)
        if line is not None and line.stamp == stamp and not _has_expired(line, self._loaded_at):
            self._lines[run_id] = line
            return True
        self._stamps[run_id] = stamp
        return False

    def value(self, run_id: str) -> T:
        """For a run of which `holds` is true."""
        value: T = self._lines[run_id].value
        return value

    def put(self, run_id: str, value: T) -> None:
        """Keeps a value that was read after `holds` denied it, unless the run changed too lately to be sure of it."""
        stamp = self._stamps.pop(run_id)
        expires_at = None
        if stamp:
            changed_at = stamp[0] / 1e9
            if self._loaded_at < changed_at + _TICK_S:
                return
            if self._loaded_at < changed_at + _LISTINGS_CACHED_S:
                expires_at = changed_at + _LISTINGS_CACHED_S
        self._lines[run_id] = _Line(stamp, expires_at, value)

    def forget(self, run_id: str) -> None:
        self._lines.pop(run_id, None)

    def save(self) -> None:
        """Stores the values that held or were put. Any other line is dropped."""
        if self._lines in (self._loaded_lines, self._own_lines):
            return
        text = "".join(_encode(self._table, run_id, self._lines[run_id]) for run_id in sorted(self._lines))
        with passing_over(OSError):  # a read-only home, or a full disk
            files.write_text(self._path, text)

    def _stamp(self, run_id: str) -> Stamp:
        if not self._table.watches:
            return []
        statuses = [os.stat(f"{self._runs_dir}/{run_id}/{folder}") for folder in self._table.watches]
        changed_at_ns = max(status.st_mtime_ns for status in statuses)
        # A copy or a restore can keep a folder's mtime, but not its ctime.
        return [changed_at_ns, *(status.st_ctime_ns for status in statuses)]


def _has_expired(line: _Line, now: float) -> bool:
    return line.expires_at is not None and now >= line.expires_at


def _encode(table: Table[Any], run_id: str, line: _Line) -> str:
    return json.dumps([table.version, run_id, *line], separators=(",", ":")) + "\n"


def _read(table: Table[Any], path: Path) -> dict[str, _Line]:
    lines = {}
    with passing_over(OSError), path.open(errors="replace") as file:
        for text in file:
            try:
                version, run_id, stamp, expires_at, value = json.loads(text)
                is_well_formed = isinstance(run_id, str) and isinstance(expires_at, float | None)
                if version == table.version and is_well_formed:
                    lines[run_id] = _Line(stamp, expires_at, table.decode(value))
            except (*files.MISREAD, RecursionError) as error:
                LOG.debug("passed over a line of %s: %r", path, error)
    return lines


def _read_colleagues(table: Table[Any], own_path: Path) -> dict[str, _Line]:
    """Everyone's lines of a pooled table. Of another, someone who can write no file starts from the newest there is."""
    if not table.is_pooled and os.access(own_path.parent, os.W_OK):
        return {}
    paths = []
    with passing_over(OSError):
        others = [path for path in own_path.parent.glob(f"{table.name}-*.jsonl") if path != own_path]
        paths = sorted(others, key=os.path.getmtime, reverse=True)
    lines: dict[str, _Line] = {}
    for path in paths:
        lines = _read(table, path) | lines
        if lines and not table.is_pooled:
            break
    return lines
