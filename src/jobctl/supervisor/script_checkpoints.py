"""The checkpoints of a script that has not joined: whatever files it writes into the folder that it is given."""

import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from jobctl.core.debug_log import passing_over
from jobctl.core.store import checkpoints, superseding
from jobctl.core.store.run import Run

_MOST_COPIED_BYTES = 1 << 30  # beyond that, the GPUs would idle too long


@dataclass(frozen=True)
class Stamp:
    size_bytes: int
    modified_ns: int


class ScriptCheckpoints:
    """The files that an attempt finds in the checkpoints folder, and a backup of them."""

    def __init__(self, run: Run, attempt: int) -> None:
        self._folder = run.checkpoints_dir
        self._before = stamps_in(self._folder)
        self.backup = superseding.folder(run, f"before-attempt-{attempt}") / "checkpoints"

    @property
    def were_there(self) -> bool:
        return bool(self._before)

    def back_up(self) -> None:
        """Keeps the files from a script that starts over, and would write over them."""
        total_bytes = sum(stamp.size_bytes for stamp in self._before.values())
        # A link guards only against deletion and renaming.
        copy_file = shutil.copy2 if total_bytes <= _MOST_COPIED_BYTES else os.link
        with passing_over(OSError):  # no reason not to train
            shutil.copytree(self._folder, self.backup, symlinks=True, copy_function=copy_file)

    def drop_backup(self) -> None:
        checkpoints.discard(self.backup)
        for folder in (self.backup.parent, self.backup.parent.parent):
            with passing_over(OSError):
                folder.rmdir()

    def shows_new_start(self) -> bool:
        """Whether an attempt that read none of the files began anew. It did, unless it numbered its own past them."""
        if not self.were_there:
            return False
        furthest_before = max(_numbers_in(name) for name in self._before)
        written_numbers = []
        for name in self._written_files():
            numbers = _numbers_in(name)
            if numbers:
                written_numbers.append(numbers)
        if not written_numbers:
            return True
        return min(written_numbers) <= furthest_before

    def _written_files(self) -> list[str]:
        return [name for name, stamp in stamps_in(self._folder).items() if stamp != self._before.get(name)]


def stamps_in(folder: Path) -> dict[str, Stamp]:
    """The stamp of each file, by its path within the folder."""
    stamps = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            path = os.path.join(parent, name)
            with passing_over(OSError):
                status = os.stat(path)
                stamps[os.path.relpath(path, folder)] = Stamp(status.st_size, status.st_mtime_ns)
    return stamps


def _numbers_in(name: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", name)]
