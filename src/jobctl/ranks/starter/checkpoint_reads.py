"""Whether a script reads the checkpoints that it wrote in an earlier attempt. One that does not has started over."""

import ctypes
import os
import struct
from pathlib import Path

from jobctl.core.debug_log import passing_over

# inotify's flags.
_ACCESS = 0x1
_MODIFY = 0x2
_CLOSE_NOWRITE = 0x10  # the only sign of a file that was mapped
_ONE_SHOT = 0x80000000
_EVENT = struct.Struct("iIII")
_MOST_FILES = 2000
_libc = ctypes.CDLL(None)


class CheckpointReads:
    def __init__(self, folder: Path) -> None:
        """Watches the files that are there now, for the first thing that this node does to each."""
        self._events = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._has_read = False
        self._is_blind = not self._watch_all_files(folder)

    def _watch_all_files(self, folder: Path) -> bool:
        """False if some file cannot be watched."""
        paths = []
        for parent, _, names in os.walk(folder):
            paths += [os.path.join(parent, name) for name in names]
        if len(paths) > _MOST_FILES:
            return False
        mask = _ACCESS | _MODIFY | _CLOSE_NOWRITE | _ONE_SHOT
        for path in paths:
            if _libc.inotify_add_watch(self._events, os.fsencode(path), mask) < 0:
                return False
        return True

    @property
    def may_have_read(self) -> bool:
        if self._is_blind:
            return True
        with passing_over(OSError):  # no event is waiting
            while not self._has_read:
                events = _EVENT.iter_unpack(os.read(self._events, 256 * _EVENT.size))
                self._has_read = any(mask & (_ACCESS | _CLOSE_NOWRITE) for _, mask, _, _ in events)
        return self._has_read
