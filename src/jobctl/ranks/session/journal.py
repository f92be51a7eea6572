"""A rank's reports of progress: a heartbeat from each, and from rank 0 the run's own record."""

from __future__ import annotations

import json
import math
import os
import statistics
import time
from collections.abc import Mapping
from pathlib import Path

from jobctl.core.debug_log import passing_over
from jobctl.core.store import attempts, curves, files, protocol
from jobctl.core.store.attempts import Progress
from jobctl.ranks.session.pace import Pace

_PROGRESS_EVERY_S = 1.0
_BEAT_BYTES = 256
_REMEMBERED_STALLS = 3


class Journal:
    def __init__(self, beat_path: Path, attempt_dir: Path | None, step: int, earlier: Progress | None) -> None:
        """`attempt_dir` is None on ranks that only beat. `earlier` is the last attempt's progress."""
        self.beat = protocol.Beat(attempts.STARTING, step, pid=os.getpid())
        self.max_steps: int | None = None
        self.first_step: int | None = None
        self.first_loss: float | None = None
        self.warnings: dict[str, str] = {}  # by topic
        self._beat_file = os.open(beat_path, os.O_WRONLY | os.O_CREAT, 0o600)
        self._attempt_dir = attempt_dir
        self._curves = None
        if attempt_dir:
            self._curves = curves.Recorder(attempt_dir, step)
        self._loss: float | None = None
        if earlier is None:
            earlier = Progress(step=0, at=0)  # with nothing measured
        self._pace = Pace(earlier.usual_step_s)
        self._longest_s = {attempts.SAVING: earlier.save_s, attempts.EVALUATING: earlier.evaluate_s}
        self._stalls_s = [earlier.save_stall_s] if earlier.save_stall_s else []
        self._phase_began = time.monotonic()
        self._step_began = self._phase_began
        self._written_at = -math.inf
        self.pulse()

    def log(self, step: int, values: Mapping[str, float]) -> None:
        """Adds to the run's curves. They reach the disk with the next progress."""
        self._loss = values.get("loss", self._loss)
        if self._curves:
            self._curves.add(step, values)

    def pulse(self) -> None:
        self.beat.count += 1
        # Padded, so that it covers the beat before it.
        padded = json.dumps(vars(self.beat)).encode().ljust(_BEAT_BYTES)
        with passing_over(OSError):
            os.pwrite(self._beat_file, padded, 0)

    def mark_batch(self) -> None:
        """Call as a micro-batch begins, and as it ends."""
        self.beat.batch_marks += 1
        self.pulse()

    def warn(self, topic: str, text: str | None) -> None:
        """Sets a warning, which shows in `status` until it is withdrawn with None."""
        if text is None:
            self.warnings.pop(topic, None)
        elif self._attempt_dir:
            if topic not in self.warnings:
                print(f"jobctl: warning: {text}")
            self.warnings[topic] = text

    def enter(self, phase: str) -> None:
        if phase == self.beat.phase:
            return
        self.tell(None)
        now = time.monotonic()
        ended_phase = self.beat.phase
        if ended_phase in self._longest_s:
            longest_s = self._longest_s[ended_phase] or 0
            self._longest_s[ended_phase] = max(longest_s, now - self._phase_began)
        self.beat.phase = phase
        self._phase_began = now
        self._step_began = now
        self.pulse()
        self._record_phase(phase)

    def note_stall_of_save(self) -> None:
        """Call at the end of a save that training can be resumed from."""
        if self.beat.phase == attempts.SAVING:
            self._stalls_s = [*self._stalls_s, time.monotonic() - self._phase_began][-_REMEMBERED_STALLS:]

    def note_whole_save(self, elapsed_s: float) -> None:
        """For a save that went on beside training. One before the time limit would take all that time."""
        self._longest_s[attempts.SAVING] = max(self.longest_save_s, elapsed_s)

    @property
    def longest_save_s(self) -> float:
        return self._longest_s[attempts.SAVING] or 0

    @property
    def save_stall_s(self) -> float | None:
        """How long such a save usually holds up training. None before the first."""
        if not self._stalls_s:
            return None
        return statistics.median_low(self._stalls_s)

    def tell(self, activity: str | None) -> None:
        """Says what start-up is doing, for `status` and `watch`. None when it is over."""
        if self._attempt_dir and self.beat.phase == attempts.STARTING:
            with passing_over(OSError):
                attempts.write_activity(self._attempt_dir, activity)

    def begin_training(self) -> None:
        """The first step counts as training, though it warms up and so keeps start-up's allowance."""
        self.tell("taking its first step")
        self._record_phase(attempts.TRAINING)

    def _record_phase(self, phase: str) -> None:
        if self._attempt_dir:
            with passing_over(OSError):  # a full disk must not stop training here
                event = {"phase": phase, "step": self.beat.step, "at": time.time()}
                files.append_event(self._attempt_dir / attempts.TIMELINE, event)
        self.write_progress()

    def reach(self, step: int) -> None:
        now = time.monotonic()
        if self.beat.phase == attempts.TRAINING and step > self.beat.step:
            self._pace.add(step - self.beat.step, now - self._step_began)
            self._step_began = now
        if self.first_step is None:
            self.first_step = step
        self.beat.step = step
        self.stay_alive()

    def stay_alive(self) -> None:
        if self.beat.phase == attempts.STARTING:
            self.enter(attempts.TRAINING)
        self.pulse()
        if time.monotonic() - self._written_at >= _PROGRESS_EVERY_S:
            self._write()

    def write_progress(self) -> None:
        """Writes the progress with all that was logged, since the attempt may end here."""
        if self._curves:
            self._curves.close_window()
        self._write()

    def _write(self) -> None:
        self._written_at = time.monotonic()
        if self._attempt_dir is None or self._curves is None:
            return
        self._curves.flush()
        loss = self._loss
        if loss is not None and not math.isfinite(loss):
            loss = None
        progress = Progress(
            step=self.beat.step,
            at=time.time(),
            max_steps=self.max_steps,
            loss=loss,
            step_s=self._pace.step_s,
            usual_step_s=self._pace.usual_step_s,
            save_s=self._longest_s[attempts.SAVING],
            evaluate_s=self._longest_s[attempts.EVALUATING],
            can_save=self.beat.can_save,
            first_step=self.first_step,
            first_loss=self.first_loss,
            warnings=list(self.warnings.values()),
            save_stall_s=self.save_stall_s,
        )
        with passing_over(OSError):
            files.write_json(self._attempt_dir / attempts.PROGRESS, progress)
