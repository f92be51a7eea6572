"""Moving what a job wrote in its copy to where plain sbatch would have put it, and removing the copy."""

import os
import shutil
import zlib
from dataclasses import replace
from pathlib import Path

from jobctl.core.debug_log import passing_over
from jobctl.core.project import copies, unpacking
from jobctl.core.project.copies import Copy
from jobctl.core.project.linking import CACHE, is_link_to
from jobctl.core.store import turns
from jobctl.core.store.run import Run


def deliver(run: Run, owner: str) -> list[str]:
    """Returns what the user should know. Whoever comes next finishes a delivery that was cut short."""
    with turns.at_copy(run, owner):
        copy = copies.read(run, owner)
        if copy is None:
            return []
        with passing_over(OSError):  # on a full disk
            copies.write(run, replace(copy, is_closing=True))
        delivery = _Delivery(run, copy)
        try:
            delivery.empty("")
        finally:
            copies.note_written(run, copy.project, delivery.written)
        _remove_remains(copy)
        copies.forget(run, owner)
    return delivery.notes


class _Delivery:
    """The emptying of one copy into its project."""

    def __init__(self, run: Run, copy: Copy) -> None:
        self._run = run
        self._copy = copy
        self._folders = set(copy.folders)
        self._written_earlier = copies.written_so_far(run)
        self.written: list[str] = []
        self.notes: list[str] = []

    def empty(self, folder: str) -> None:
        here = Path(self._copy.path, folder)
        if not here.is_dir():
            return
        for entry in sorted(os.listdir(here)):
            self._deliver_entry(os.path.join(folder, entry))
        self._withdraw_links(folder)
        with passing_over(OSError):  # NFS keeps a file that is still open
            here.rmdir()

    def _deliver_entry(self, name: str) -> None:
        source = Path(self._copy.path, name)
        target = Path(self._copy.project, name)
        if is_link_to(source, target) or self._is_as_unpacked(name, source):
            source.unlink()
        elif source.name == CACHE:
            shutil.rmtree(source, ignore_errors=True)
        elif _is_real_folder(source) and (name in self._folders or _is_another_folder(target, source)):
            self.empty(name)
        else:
            self._move(name, source, target)

    def _is_as_unpacked(self, name: str, source: Path) -> bool:
        if name not in self._copy.members or _is_real_folder(source):
            return False
        status = source.lstat()
        size_bytes, _ = self._copy.members[name]
        # A node that died may have left it empty.
        return status.st_mtime == self._copy.unpacked_date and status.st_size in (0, size_bytes)

    def _move(self, name: str, source: Path, target: Path) -> None:
        try:
            if not os.path.isdir(self._copy.project):
                raise FileNotFoundError(0, "the project is gone")
            target.parent.mkdir(parents=True, exist_ok=True)
            if not self._append(name, source, target):
                shutil.move(source, self._make_room(name, source, target))
            self.written.append(name)
        except OSError as error:
            kept = self._run.undelivered_dir / self._copy.owner / name
            kept.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(source, kept)
            self.notes.append(f"{name} is kept as {kept}, since {target} cannot be written: {error.strerror}")

    def _append(self, name: str, source: Path, target: Path) -> bool:
        """Several runs may each add their lines to one file of the snapshot."""
        if name not in self._copy.members or not (source.is_file() and target.is_file()):
            return False
        size, crc = self._copy.members[name]
        with source.open("rb") as ours:
            if zlib.crc32(ours.read(size)) != crc:
                return False
            with target.open("ab") as theirs:
                shutil.copyfileobj(ours, theirs)
        source.unlink()
        return True

    def _make_room(self, name: str, source: Path, target: Path) -> Path:
        """Returns the path to move to. What was put there since the submission is kept under another name."""
        if target.is_symlink() and copies.PREFIX in os.readlink(target):  # this job's, or that of one beside it
            target.unlink()
        if name in self._copy.members:
            target = target.resolve()  # the snapshot has a linked file's content
        if not os.path.lexists(target):
            return target
        is_newer = target.lstat().st_mtime >= self._copy.taken_at and name not in self._written_earlier
        are_files = source.is_file() and target.is_file()
        if are_files:
            shutil.copymode(target, source)
        if is_newer or not are_files:
            kept = target.with_name(f"{target.name}.before-{self._run.id}")
            target.rename(kept)
            self.notes.append(f"{target} had changed since the submission; that version is now {kept.name}")
        return target

    def _withdraw_links(self, folder: str) -> None:
        """Removes the project's links to files that the job has removed again."""
        with passing_over(OSError):
            for entry in list(os.scandir(Path(self._copy.project, folder))):
                if entry.is_symlink() and is_link_to(entry, Path(self._copy.path, folder, entry.name)):
                    os.unlink(entry)


def _is_real_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _is_another_folder(target: Path, source: Path) -> bool:
    return target.is_dir() and not target.samefile(source)


def _remove_remains(copy: Copy) -> None:
    shutil.rmtree(unpacking.draft_of(copy), ignore_errors=True)
    frame = Path(copy.path).parent
    if frame.name.startswith(copies.PREFIX):
        with passing_over(OSError):  # what the job wrote among the links stays
            for link in filter(Path.is_symlink, list(frame.iterdir())):
                link.unlink()
            frame.rmdir()
