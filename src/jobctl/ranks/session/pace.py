"""How long a step takes now, and how long it used to."""

import statistics

_WINDOW_STEPS, _WINDOW_S = 5, 3.0
_RECENT_WINDOWS = 3  # so that one slow moment is no slowdown


class Pace:
    def __init__(self, usual_step_s: float | None) -> None:
        self._inherited_s = usual_step_s
        self._windows_s: list[float] = []
        self._steps, self._spent_s = 0, 0.0
        self._usual_s: float | None = None

    def add(self, steps: int, spent_s: float) -> None:
        self._steps, self._spent_s = self._steps + steps, self._spent_s + spent_s
        if self._steps >= _WINDOW_STEPS and self._spent_s >= _WINDOW_S:
            self._windows_s = [*self._windows_s[-19:], self._spent_s / self._steps]
            self._steps, self._spent_s = 0, 0.0
            if len(self._windows_s) >= _RECENT_WINDOWS:
                typical_s = statistics.median(self._windows_s)
                self._usual_s = min(typical_s, self._usual_s or self._inherited_s or typical_s)

    @property
    def step_s(self) -> float | None:
        if self._windows_s:
            return statistics.median(self._windows_s[-_RECENT_WINDOWS:])
        return self._spent_s / self._steps if self._steps else None

    @property
    def usual_step_s(self) -> float | None:
        """The best pace that was kept up. None until this attempt has a pace to set against it."""
        return self._usual_s
