"""The shelf: prepared data that one user's runs share. Each entry is named by a hash of all that shapes it.

KEY/          a finished entry: table.arrow and note.json
KEY.parts/    the finished parts of one that is being made, and a claim on each part that is in progress

A run takes an entry by a hard link, so removing one never harms a run. A claim only saves work: two processes that
make the same part make it alike, and the first to finish counts.
"""

import contextlib
import os
import shutil
import stat
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from jobctl.core.debug_log import passing_over
from jobctl.core.store import checkpoints, files, turns
from jobctl.core.store.files import Json
from jobctl.core.store.run import Run

_PARTS = ".parts"
_TABLE = "table.arrow"
_NOTE = "note.json"
_CLAIM = ".claim"
_HOLDER = "holder"
_ABANDONED_AFTER_S = 60  # without a sign of progress
_MADE_A_PART = "prepared-a-part"


def shared_folder(run: Run) -> Path:
    """On the file system of the run's own data, since a hard link cannot leave it."""
    in_home = folder_in_home(run.home, run.identity.user)
    if run.identity.scratch:
        return run.storage.parent / in_home.name
    return in_home


def folder_in_home(home: Path, user: str) -> Path:
    return home / "cache" / f"prepared-{user}"


def to_mount(run: Run) -> str:
    """For a container. One mount must hold the shelf and the run's own data, since a hard link cannot leave it."""
    return str(shared_folder(run).parent)


def own_folder(run: Run) -> Path:
    """A shelf for what no other run may take."""
    return run.data_dir / "own"


def open_shared(run: Run) -> Path | None:
    """None unless the folder is the user's alone. Another could else read the data, or plant other data."""
    folder = shared_folder(run)
    with passing_over(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.lstat()
        is_users_own = status.st_uid == run.data_dir.stat().st_uid  # a container may show another uid
        if is_users_own and not status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
            return folder
    return None


def note_progress(log_dir: Path) -> None:
    """Records that this start of the ranks has left a part for the next to go on from."""
    with passing_over(OSError):
        (log_dir / _MADE_A_PART).touch()


def forget_progress(log_dir: Path) -> None:
    (log_dir / _MADE_A_PART).unlink(missing_ok=True)


def has_progressed(log_dir: Path) -> bool:
    return files.exists(log_dir / _MADE_A_PART)


def note_beside(table: Path) -> Path:
    """The note of a table that a run has taken."""
    return table.with_suffix(".json")


def table_in(entry_folder: Path) -> Path:
    return entry_folder / _TABLE


@dataclass(frozen=True)
class Entry:
    """One table on a shelf, finished or not."""

    folder: Path

    @property
    def parts_dir(self) -> Path:
        return self.folder.with_name(self.folder.name + _PARTS)

    @property
    def is_being_made(self) -> bool:
        return files.exists(self.parts_dir) and not files.exists(self.folder)

    def take(self, target: Path) -> bool:
        """Gives the table the name `target` too, with its note beside it. False if the entry is not finished."""
        note = files.read_mapping(self.folder / _NOTE)
        with passing_over(FileNotFoundError):  # `clean` may remove it at any moment
            if note and table_in(self.folder).stat().st_size == note["size_bytes"]:
                files.write_json(note_beside(target), note["facts"], durable=True)
                _link_or_copy(table_in(self.folder), target)
                return True
        return False

    def begin(self) -> None:
        """Call where `take` has failed. An entry that a purge of old files has damaged is made anew."""
        if files.exists(self.folder) and not self._is_whole():
            checkpoints.discard(self.folder)
        if not files.exists(self.folder):
            self.parts_dir.mkdir(parents=True, exist_ok=True)

    def _is_whole(self) -> bool:
        note = files.read_mapping(self.folder / _NOTE)
        table = table_in(self.folder)
        return bool(note) and files.exists(table) and table.stat().st_size == note["size_bytes"]

    def finish(self, write_table: Callable[[Path], Json]) -> None:
        """`write_table` fills the file that it is given, and returns the facts for its note."""
        draft = files.aside(self.parts_dir / "whole")
        draft.mkdir()
        facts = write_table(table_in(draft))
        _flush(table_in(draft))
        note = {"size_bytes": table_in(draft).stat().st_size, "facts": facts}
        files.write_json(draft / _NOTE, note, durable=True)
        try:
            draft.rename(self.folder)
        except OSError:
            if not files.exists(self.folder):  # else another was quicker
                raise
        checkpoints.discard(self.parts_dir)

    def part(self, name: str) -> Path:
        return self.parts_dir / name

    def survey(self, names: list[str]) -> tuple[list[str], list[str]]:
        """Of these parts, the unfinished ones: those that nobody has claimed, and those that somebody has."""
        present = set(files.names_in(self.parts_dir))
        unfinished = [name for name in names if name not in present]
        unclaimed = [name for name in unfinished if name + _CLAIM not in present]
        claimed = [name for name in unfinished if name + _CLAIM in present]
        return unclaimed, claimed

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """A place to write a part, which takes its name once it is whole and on disk."""
        draft = files.aside(self.part(name))
        try:
            draft.touch()
            yield draft
            _flush(draft)
            _name_once(draft, self.part(name))
        finally:
            draft.unlink(missing_ok=True)

    def claim(self, name: str) -> bool:
        try:
            self._claim_dir(name).mkdir()
        except FileExistsError:
            return False
        with passing_over(FileNotFoundError):  # it was taken for abandoned
            (self._claim_dir(name) / _HOLDER).write_text(f"{os.getpid()}@{os.uname().nodename}")
        return True

    def renew(self, name: str) -> None:
        with passing_over(OSError):
            os.utime(self._claim_dir(name))

    def release(self, name: str) -> None:
        shutil.rmtree(self._claim_dir(name), ignore_errors=True)

    def release_if_abandoned(self, name: str) -> None:
        with passing_over(FileNotFoundError):
            is_stale = time.time() - self._claim_dir(name).stat().st_mtime > _ABANDONED_AFTER_S
            if is_stale or self._has_holder_died(name):
                self.release(name)

    def _has_holder_died(self, name: str) -> bool:
        pid, _, host = (self._claim_dir(name) / _HOLDER).read_text().partition("@")
        return pid.isdecimal() and turns.has_died(host, int(pid))

    def _claim_dir(self, name: str) -> Path:
        return self.part(name + _CLAIM)


def _flush(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def _name_once(draft: Path, path: Path) -> None:
    """Leaves a file that has the name already, since others may have built on it."""
    with passing_over(OSError):  # it exists, or the file system has no links
        os.link(draft, path)
    if not files.exists(path):
        draft.rename(path)


def _link_or_copy(source: Path, target: Path) -> None:
    with passing_over(OSError):  # it exists, or the file system has no links
        os.link(source, target)
    if not files.exists(target):
        with files.drafted(target) as draft:
            shutil.copyfile(source, draft)
