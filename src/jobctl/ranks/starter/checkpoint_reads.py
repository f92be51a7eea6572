"""Whether a script reads the checkpoints that it wrote in an earlier attempt. One that does not has started over."""

import ctypes
import os
import struct
from pathlib import Path

from jobctl.core.debug_log import passing_over

_ACCESS, _MODIFY, _CLOSE_NOWRITE = 0x1, 0x2, 0x10  # inotify's; a file that was only mapped shows as the last
_ONE_SHOT = 0x80000000
_EVENT = struct.Struct("iIII")
_MOST_FILES = 2000
_libc = ctypes.CDLL(None)


class CheckpointReads:
    def __init__(self, folder: Path) -> None:
        """Watches the files that are there now, for the first thing that this node does to each."""
        self._events = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._has_read = False
        paths = [os.path.join(top, name) for top, _, names in os.walk(folder) for name in names]
        mask = _ACCESS | _MODIFY | _CLOSE_NOWRITE | _ONE_SHOT
        watches = (_libc.inotify_add_watch(self._events, os.fsencode(path), mask) for path in paths)
        self._is_blind = len(paths) > _MOST_FILES or any(watch < 0 for watch in watches)

    @property
    def may_have_read(self) -> bool:
        with passing_over(OSError):  # no event is waiting
            while not (self._has_read or self._is_blind):
                events = _EVENT.iter_unpack(os.read(self._events, 256 * _EVENT.size))
                self._has_read = any(mask & (_ACCESS | _CLOSE_NOWRITE) for _, mask, _, _ in events)
        return self._has_read or self._is_blind
