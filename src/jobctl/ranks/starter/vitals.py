"""Why a program that has joined its run is silent, as far as the kernel tells."""

from __future__ import annotations

import time

from jobctl.core.debug_log import passing_over
from jobctl.core.store import files, protocol
from jobctl.ranks.starter import processes

_LOOK_EVERY_S = 1.0
_LOOKS_TO_BE_SURE = 3  # SLURM's suspend stops and wakes us a moment apart from the program
_WAITING_FOR_DISK = (b"D", b"I")  # Lustre waits in the second
_LEAST_BYTES = 100_000  # more than a retry loop prints


class Vitals:
    def __init__(self) -> None:
        self._beat: files.Json | None = None
        self._looked_at = time.monotonic()
        self._stopped_looks = 0
        self._written_bytes = 0

    def sign(self, beat: files.Json | None) -> str | None:
        """The report that is due, if any. Call it often, with the latest heartbeat."""
        now = time.monotonic()
        if beat != self._beat:
            self._beat = beat
            self._looked_at = now
            self._stopped_looks = 0
        if beat is None or not beat.get("pid") or now - self._looked_at < _LOOK_EVERY_S:
            return None
        self._looked_at = now
        with passing_over(OSError):  # it has just ended, or is on another node
            return self._look_at(beat["pid"])
        return None

    def _look_at(self, pid: int) -> str | None:
        state = processes.stat_fields(pid)[0]
        if state == processes.STOPPED.encode() and pid in processes.descendants():
            self._stopped_looks += 1
            return protocol.STOPPED if self._stopped_looks >= _LOOKS_TO_BE_SURE else None
        self._stopped_looks = 0
        written_before = self._written_bytes
        self._written_bytes = processes.written_bytes([pid])
        if self._written_bytes - written_before > _LEAST_BYTES:
            return protocol.WRITING
        if state in _WAITING_FOR_DISK:
            return protocol.WAITS_FOR_DISK
        return None
