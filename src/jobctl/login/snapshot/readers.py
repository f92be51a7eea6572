"""Who may read a file. A copy is never more readable than its source."""

import functools
import os
import stat
from collections.abc import Iterable
from pathlib import Path

# The most that a copy's mode may allow.
ANYONE = 0o666
GROUP = 0o660
OWNER = 0o600


def current_umask() -> int:
    """It can be read only by setting it."""
    umask = os.umask(0o077)
    os.umask(umask)
    return umask


class Readers:
    def __init__(self, destination: Path) -> None:
        existing = next(folder for folder in (destination, *destination.parents) if os.path.isdir(folder))
        status = existing.stat()
        self.group = os.getegid()
        if status.st_mode & stat.S_ISGID:
            self.group = status.st_gid
        self._destination = os.path.realpath(destination)
        self._of_folder = functools.cache(self._of_folder_anew)

    def mode_for(self, paths: Iterable[str]) -> int:
        """The mode of a copy: it is for those who can reach and read all of these files."""
        real = [os.path.realpath(path) if os.path.islink(path) else path for path in paths]
        return min([self.by_own_mode(real), *map(self._of_folder, set(map(os.path.dirname, real)))])

    def by_own_mode(self, paths: Iterable[str]) -> int:
        """The same, whatever folders the files lie in."""
        return min((self._allowed(path, stat.S_IROTH) for path in paths), default=ANYONE)

    def _of_folder_anew(self, folder: str) -> int:
        folder = os.path.realpath(folder)
        if f"{self._destination}/".startswith(f"{folder.rstrip('/')}/"):  # it guards the copy too
            return ANYONE
        return min(self._allowed(folder, stat.S_IXOTH), self._of_folder(os.path.dirname(folder)))

    def _allowed(self, path: str, others_bit: int) -> int:
        try:
            status = os.stat(path)
        except OSError:  # an earlier stage will write it
            return ANYONE
        group_bit = others_bit << 3
        if not status.st_mode & group_bit:
            return OWNER
        if status.st_mode & others_bit:
            return ANYONE
        return GROUP if status.st_gid == self.group else OWNER
