"""How long a step takes now, and how long it used to."""

from __future__ import annotations

import statistics

# Steps are timed in windows, each of at least this many steps and seconds.
_WINDOW_STEPS = 5
_WINDOW_S = 3.0
_KEPT_WINDOWS = 20
_RECENT_WINDOWS = 3  # so that one slow moment is no slowdown


class Pace:
    def __init__(self, usual_step_s: float | None) -> None:
        self._inherited_s = usual_step_s
        self._windows_s: list[float] = []  # each window's seconds a step
        self._steps = 0
        self._spent_s = 0.0
        self._usual_s: float | None = None

    def add(self, steps: int, spent_s: float) -> None:
        self._steps += steps
        self._spent_s += spent_s
        if self._steps >= _WINDOW_STEPS and self._spent_s >= _WINDOW_S:
            self._close_window()

    def _close_window(self) -> None:
        self._windows_s.append(self._spent_s / self._steps)
        self._windows_s = self._windows_s[-_KEPT_WINDOWS:]
        self._steps = 0
        self._spent_s = 0.0
        if len(self._windows_s) >= _RECENT_WINDOWS:
            typical_s = statistics.median(self._windows_s)
            best_so_far_s = self._usual_s or self._inherited_s or typical_s
            self._usual_s = min(typical_s, best_so_far_s)

    @property
    def step_s(self) -> float | None:
        if self._windows_s:
            return statistics.median(self._windows_s[-_RECENT_WINDOWS:])
        if self._steps:
            return self._spent_s / self._steps
        return None

    @property
    def usual_step_s(self) -> float | None:
        """The best pace that was kept up. None until this attempt has a pace to set against it."""
        return self._usual_s
