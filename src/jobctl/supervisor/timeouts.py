"""How long the ranks may be silent in each phase: what the user has set, or else what the run's own pace suggests."""

from jobctl.core.store import attempts
from jobctl.core.store.attempts import Attempt
from jobctl.core.store.spec import Recovery

_TIMES_THE_LONGEST_SILENCE = 10
_LEAST_IN_TRAINING_S = 180
_LEAST_IN_OTHER_PHASES_S = 300
_STEPS_TO_LEARN_FROM = 10


class Timeouts:
    def __init__(self, recovery: Recovery, history: list[Attempt], *, resumes: bool = False) -> None:
        """`history` has the launch's earlier attempts."""
        self.longest_silences_s: dict[str, float] = {}  # of the phases whose pace is known
        self._fixed_s = recovery.timeouts_s
        self._learned_phases = recovery.learned_phases
        self._resumes = resumes
        self._silences_so_far_s: dict[str, float] = {}
        self._first_step: int | None = None
        for attempt in history:
            self.longest_silences_s |= attempt.longest_silences_s
            if attempt.diagnosis and attempt.diagnosis.cause == "hang" and attempt.silent_s >= _LEAST_IN_TRAINING_S:
                self._learned_phases = []  # it may only have been slow, and must not be ended for that again

    def fixed_s(self, phase: str) -> float | None:
        """The time-out without learning. None is never."""
        return self._fixed_s[phase]

    def learned_s(self, phase: str) -> float | None:
        """None where there is none yet, or the user has set one."""
        if phase not in self._learned_phases or phase not in self.longest_silences_s:
            return None
        least_s = _LEAST_IN_TRAINING_S if phase == attempts.TRAINING else _LEAST_IN_OTHER_PHASES_S
        return max(least_s, _TIMES_THE_LONGEST_SILENCE * self.longest_silences_s[phase])

    def note_progress(self, phase: str, silent_s: float, next_phase: str, step: int) -> None:
        """Call when a silence has ended well."""
        longest_s = max(silent_s, self._silences_so_far_s.get(phase, 0), self.longest_silences_s.get(phase, 0))
        self._silences_so_far_s[phase] = longest_s
        if phase == attempts.TRAINING:
            if self._first_step is None:
                self._first_step = step
            is_known = phase in self.longest_silences_s or step - self._first_step >= _STEPS_TO_LEARN_FROM
        elif phase == attempts.STARTING:
            is_known = next_phase != phase and self._resumes  # a first start loads no optimizer
        else:
            is_known = next_phase != phase
        if is_known:
            self.longest_silences_s[phase] = longest_s
