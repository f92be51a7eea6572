"""Watching one start of the ranks until it ends, or has to."""

import dataclasses
import math
import time
from collections.abc import Callable
from pathlib import Path

from jobctl.core.backends.queries import QueueRow
from jobctl.core.debug_log import passing_over
from jobctl.core.diagnosis.causes import diagnose
from jobctl.core.store import attempts, protocol, requests
from jobctl.core.store.attempts import Attempt, Diagnosis
from jobctl.core.units import short_duration
from jobctl.supervisor import budgeting, lead_time, watchdog
from jobctl.supervisor.context import QUICK_ANSWER_S, JobContext
from jobctl.supervisor.rank_reports import RankReports
from jobctl.supervisor.script_checkpoints import ScriptCheckpoints, stamps_in
from jobctl.supervisor.services import Services
from jobctl.supervisor.timeouts import Timeouts

_TICK_S = 0.25
_FILES_EVERY_S = 1.0
_LAST_WORDS_S = 0.5  # for the other ranks to say how they ended, before they are killed
_OVER_BUDGET_S = 30
_STACKS_SHOWN = 8
_RECHECK_S = 600  # the limit may have been lowered
_RETRY_S = 20  # while the limit is not known at all


class Watch:
    """The watch for failures, hangs and cancelling. That is all for an evaluation, which has nothing to save."""

    def __init__(
        self, context: JobContext, reports: RankReports, log_dir: Path, timeouts: Timeouts | None = None
    ) -> None:
        self.context = context
        self.reports = reports
        self.log_dir = log_dir
        is_script = context.spec.program is not None
        timeouts = timeouts or Timeouts(dataclasses.replace(context.spec.recovery, learned_phases=[]), [])
        self.watchdog = watchdog.Watchdog(timeouts, is_script, time.monotonic())
        self.hang: Diagnosis | None = None
        self.cancelled = False
        self._files_read_at = 0.0

    def until_end(self, on_all_started: Callable[[], None] = lambda: None) -> None:
        have_all_started = False
        # Many ranks' beats are read together, since each look goes through them all.
        pause_s = min(max(0.02, len(self.reports.ranks) / 1000), 2 * _TICK_S)
        while self.reports.running and not self.context.terminated_by:
            began = time.monotonic()
            self.reports.listen(_TICK_S)
            if not have_all_started and all(rank.node for rank in self.reports.ranks):
                have_all_started = True
                on_all_started()
            if self._must_end():
                return
            time.sleep(max(0, pause_s - (time.monotonic() - began)))

    def _must_end(self) -> bool:
        now = time.monotonic()
        if self._has_failed():
            self.reports.await_end(_LAST_WORDS_S)
            return True
        has_stopped_rank = self.reports.has_stopped_rank and self.context.spec.recovery.ends_stopped_ranks
        if self._is_hung(now) or has_stopped_rank:
            self._record_hang()
            return True
        if now - self._files_read_at >= _FILES_EVERY_S:
            self._files_read_at = now
            self._read_files()
        return self.cancelled

    def _is_hung(self, now: float) -> bool:
        return self.watchdog.expired(self.reports, now)

    def _has_failed(self) -> bool:
        return bool(self.reports.failures) or self.reports.lost

    def _read_files(self) -> None:
        self.cancelled = self.context.cancel_requested

    def _record_hang(self) -> None:
        hang, stacks = watchdog.investigate(self.reports, self.watchdog, self.log_dir)
        self.hang = hang
        culprit_first = sorted(stacks, key=lambda number: number != hang.rank)
        for number in culprit_first[:_STACKS_SHOWN]:
            lines = "\n".join(stacks[number][:15]) or "  (it printed none)"
            self.context.say(f"stack of rank {number}, innermost call first:\n{lines}")


class TrainingWatch(Watch):
    """A watch that also has the ranks save and make way, before the time limit and on preemption."""

    def __init__(
        self,
        context: JobContext,
        reports: RankReports,
        attempt: Attempt,
        row: QueueRow | None,
        services: Services,
        script_checkpoints: ScriptCheckpoints | None,
        timeouts: Timeouts,
    ) -> None:
        super().__init__(context, reports, context.run.attempt_dir(attempt.number), timeouts)
        self.script_checkpoints = script_checkpoints
        self.lost_service: Diagnosis | None = None
        self.interruption: Diagnosis | None = None  # the time limit or preemption, once the ranks must make way
        self._attempt = attempt
        self._services = services
        self._row = row
        self._progress = attempts.last_progress(context.run, context.launch)
        # A step that starts in the grace time hears no signal, so look once more when it is under way.
        self._recheck_at = time.monotonic() + 3
        self._user_stops = False
        self._signal_seen = False
        self._over_budget = False
        self._has_sent_own_signal = False
        self._give_up_at: float | None = None

    @property
    def _beat(self) -> protocol.Beat | None:
        return self.reports.ranks[0].beat

    @property
    def _is_plain_script(self) -> bool:
        """Whether the program is a user's script that has not joined."""
        return self.context.spec.program is not None and self._beat is None

    def _is_in_phase(self, *phases: str) -> bool:
        return self._beat is not None and self._beat.phase in phases

    def _must_end(self) -> bool:
        now = time.monotonic()
        if time.time() >= self.context.budget_ends_at:
            self._enforce_budget()
        newly_signalled = self.reports.signalled and not self._signal_seen
        if newly_signalled or now >= self._recheck_at:
            if newly_signalled and not self.reports.ordered_to_end:
                self._ask_to_save()  # whatever it turns out to be, since squeue may be slow to tell
            if self._is_preempted(now, newly_signalled=newly_signalled):
                self._make_way(diagnose("preempted"))
                self._end_if_it_cannot_save(patience_s=math.inf)
            elif newly_signalled and not self.interruption and not self.reports.ordered_to_end:
                self.reports.await_end(_LAST_WORDS_S)  # srun's answer to a lost task, or the end of the job
                return True
        if self._beat and self._beat.awaits_kill:
            return True
        self._send_scripts_own_signal()
        if super()._must_end() or self._is_out_of_time():
            return True
        return self._give_up_at is not None and now >= self._give_up_at

    def _send_scripts_own_signal(self) -> None:
        """For `#SBATCH --signal=B:…`. A trainer that has joined is saved by jobctl, and the signal could end it."""
        batch = self.context.spec.batch
        if batch is None or batch.signal_number is None or self._has_sent_own_signal or not self._is_plain_script:
            return
        left_s, _ = self._time_left()
        if left_s <= batch.signal_lead_s:
            self._has_sent_own_signal = True
            self._make_way(diagnose("time_limit"), f"; sending the script its signal {batch.signal_number}")
            self.reports.order(f"{protocol.SIGNAL}{batch.signal_number}")

    def _is_preempted(self, now: float, *, newly_signalled: bool) -> bool:
        """Asks the queue. If that does not answer, a signal that nothing else explains counts as preemption."""
        fresh_row = self.context.ask_queue(QUICK_ANSWER_S)
        self._signal_seen = self.reports.signalled
        self._row = fresh_row or self._row
        if self._row:
            self._recheck_at = now + _RECHECK_S
        else:
            self._recheck_at = now + _RETRY_S

        if self._row and self._row.preempted:
            return True
        queue_is_silent = self.context.allocation is not None and fresh_row is None
        is_explained = self.reports.failures or self.reports.ordered_to_end
        return newly_signalled and queue_is_silent and not is_explained

    def _is_hung(self, now: float) -> bool:
        if not super()._is_hung(now):
            self._set_warning(None)
            return False
        if self._attempt.warning:
            return False
        if self._give_up_at:  # it is saving, and has a limit of its own
            return False
        if not self.context.spec.recovery.spares_silent_program:
            return True
        if self.reports.has_left_trainer:
            reason = "its train() is over"
        elif stamps_in(self.context.run.checkpoints_dir):
            return True
        else:
            reason = "it has no checkpoint"
        self._set_warning(
            f"the program has written nothing for over {short_duration(self.watchdog.silent_s)}; "
            f"{reason}, so it is left running unless you set recovery.hang_timeout"
        )
        return False

    def _set_warning(self, warning: str | None) -> None:
        if warning == self._attempt.warning:
            return
        self._attempt.warning = warning
        if warning:
            self.context.say(f"warning: {warning}")
        else:
            self.context.say("the program is writing again")
        with passing_over(OSError):
            attempts.write(self.context.run, self._attempt)

    def _has_failed(self) -> bool:
        # One rank of a plain script may die of the TERM while another is still saving.
        may_be_saving = self._is_plain_script and self.interruption is not None
        rank_has_failed = super()._has_failed() and not may_be_saving
        if self.interruption or self.reports.signalled:
            self.lost_service = None
        else:
            self.lost_service = self._services.lost()
        return rank_has_failed or self.lost_service is not None

    def _read_files(self) -> None:
        super()._read_files()
        run = self.context.run
        self._progress = attempts.read_progress(run, self._attempt.number) or self._progress
        if not self._user_stops and requests.is_stopping(self.context.launch, requests.pending(run)):
            self._user_stops = True
            self.context.say("asked to save and stop")
            save_timeout_s = self.context.spec.recovery.timeouts_s[attempts.SAVING]
            self._end_if_it_cannot_save(patience_s=save_timeout_s or math.inf)
        if self.script_checkpoints and self.reports.has_read_checkpoints and self.script_checkpoints.backup.exists():
            self.script_checkpoints.drop_backup()

    def _enforce_budget(self) -> None:
        if not self._over_budget:
            self._over_budget = budgeting.halt_if_spent(self.context)
            self._files_read_at = 0.0  # so that the request to halt is read at once
        if not self._over_budget or not self._is_in_phase(attempts.TRAINING):
            return
        if self._progress is None or not self._progress.step_s:
            return
        # The watchdog would let a hung rank spend many minutes more.
        late_s = time.time() - self.context.budget_ends_at
        if late_s > 3 * self._progress.step_s + _OVER_BUDGET_S:
            self._give_up_at = time.monotonic()

    def _is_out_of_time(self) -> bool:
        """Whether the ranks must be ended now. Before that, it asks them to save as the time limit nears."""
        left_s, lead_s = self._time_left()
        if left_s <= lead_s and not self.interruption:
            self._row = self.context.ask_queue(QUICK_ANSWER_S) or self._row  # an administrator may have extended it
            left_s, lead_s = self._time_left()
            if left_s <= lead_s:
                self._make_way(diagnose("time_limit"), f"; {short_duration(max(0, left_s))} left")
                if self._is_plain_script and self.context.spec.recovery.save_before_limit_s:
                    self.reports.order(protocol.TERMINATE)
        if self.interruption is None or self._is_in_phase(attempts.SAVING, attempts.FINISHING):
            return False
        return left_s <= lead_time.LAST_CALL_S

    def _time_left(self) -> tuple[float, float]:
        """Seconds until the allocation ends, and how many of them a save needs."""
        if self._row is None:
            return math.inf, 0
        allocation = self._row.allocation
        if not allocation.started_at or not allocation.ended_at:
            return math.inf, 0
        limit_s = allocation.ended_at - allocation.started_at
        asked_s = self.context.spec.recovery.save_before_limit_s
        lead_s = max(lead_time.lead_s(limit_s, asked_s, self._progress), lead_time.LAST_CALL_S)
        return allocation.ended_at - time.time(), lead_s

    def _make_way(self, why: Diagnosis, detail: str = "") -> None:
        if why.cause == "preempted":
            message = f"preempted{detail}"
        elif self.interruption is None:
            message = f"the time limit is near{detail}"
        else:
            return
        self.interruption = why
        if not self._is_plain_script:
            message += "; asking the ranks to save"
        self.context.say(message)
        self._ask_to_save()

    def _ask_to_save(self) -> None:
        try:
            requests.post(self.context.run, requests.make_way(self._attempt.number))
        except OSError as error:
            self.context.say(f"could not ask for a save: {error}")

    def _end_if_it_cannot_save(self, patience_s: float) -> None:
        progress = attempts.read_progress(self.context.run, self._attempt.number)
        if progress and progress.can_save:  # the beat that says so may still be on its way
            return
        if self._is_plain_script:
            if not self.reports.signalled:
                self.reports.order(protocol.TERMINATE)
            self._give_up_at = time.monotonic() + patience_s
        elif self._beat is None or not self._beat.can_save:
            self._give_up_at = time.monotonic()  # still starting, so there is nothing to lose
