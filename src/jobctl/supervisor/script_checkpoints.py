"""The checkpoints of a script that has not joined: whatever files it writes into the folder that it is given."""

import os
import re
import shutil
from pathlib import Path

from jobctl.core.debug_log import passing_over
from jobctl.core.store import checkpoints, superseding
from jobctl.core.store.run import Run

_MOST_COPIED_BYTES = 1 << 30  # beyond that, the GPUs would idle too long

Stamps = dict[str, tuple[int, int]]  # by a file's name in the folder: its size and date


class ScriptCheckpoints:
    """Those that one attempt finds, and what it makes of them."""

    def __init__(self, run: Run, attempt: int) -> None:
        self._folder = run.checkpoints_dir
        self._before = stamps_in(self._folder)
        self.backup = superseding.folder(run, f"before-attempt-{attempt}") / "checkpoints"

    @property
    def were_there(self) -> bool:
        return bool(self._before)

    def back_up(self) -> None:
        """A script that starts over would write over them. A link guards only against deletion and renaming."""
        is_small = sum(size for size, _ in self._before.values()) <= _MOST_COPIED_BYTES
        with passing_over(OSError):  # no reason not to train
            shutil.copytree(
                self._folder, self.backup, symlinks=True, copy_function=shutil.copy2 if is_small else os.link
            )

    def drop_backup(self) -> None:
        checkpoints.discard(self.backup)
        for folder in (self.backup.parent, self.backup.parent.parent):
            with passing_over(OSError):
                folder.rmdir()

    def written(self) -> list[str]:
        return [name for name, stamp in stamps_in(self._folder).items() if stamp != self._before.get(name)]

    def shows_new_start(self) -> bool:
        """For an attempt that has read none of them. Unless its files are numbered past theirs, it began anew."""
        furthest = max(map(_numbers_in, self._before), default=[])
        numbered = list(filter(None, map(_numbers_in, self.written())))
        return self.were_there and not (numbered and min(numbered) > furthest)


def stamps_in(folder: Path) -> Stamps:
    found = {}
    for top, _, names in os.walk(folder):
        for path in (os.path.join(top, name) for name in names):
            with passing_over(OSError):
                status = os.stat(path)
                found[os.path.relpath(path, folder)] = status.st_size, status.st_mtime_ns
    return found


def _numbers_in(name: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", name)]
