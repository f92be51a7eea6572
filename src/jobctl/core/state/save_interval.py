"""How long to train between two saves for recovery, where the user has not said."""

from __future__ import annotations

import math

_SHARE_OF_SAVING = 0.01
_SHORTEST_S = 30
_LONGEST_S = 4 * 3600
_TIMES_A_WHOLE_SAVE = 4  # so that the shared disk is not kept busy by copies


def learned_s(stall_s: float, whole_save_s: float, time_between_faults_s: float | None) -> float:
    """`stall_s` is how long a save holds up training, and `whole_save_s` how long until it is a checkpoint."""
    interval_s = min(stall_s / _SHARE_OF_SAVING, _LONGEST_S)
    if time_between_faults_s:
        # Young's interval, at which saving and redone work together cost least.
        interval_s = min(interval_s, math.sqrt(2 * stall_s * time_between_faults_s))
    return max(interval_s, min(_TIMES_A_WHOLE_SAVE * whole_save_s, _LONGEST_S), _SHORTEST_S)
