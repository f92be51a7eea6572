"""Noticing that the ranks have stopped making progress, and which of them is to blame."""

import math
import re
from pathlib import Path
from typing import NamedTuple

from jobctl.core.diagnosis.causes import diagnose
from jobctl.core.store import attempts, files, protocol
from jobctl.core.store.attempts import Diagnosis
from jobctl.core.units import short_duration
from jobctl.supervisor.rank_reports import Rank, RankReports
from jobctl.supervisor.timeouts import Timeouts

_Stacks = dict[int, list[str]]  # by rank, innermost call first
_LONGEST_TICK_S = 5  # a longer gap means that we were suspended too
_DUMP_PATIENCE_S = 5
_IN_A_COLLECTIVE = re.compile(
    r"torch/(distributed|autograd|cuda)/|deepspeed/comm/|accelerate/utils/operations"
    r"|jobctl/ranks/session/agreement|jobctl/ranks/worker/ranks"
)
_TIMEOUT_KEYS = {
    attempts.STARTING: "startup_timeout",
    attempts.TRAINING: "hang_timeout",
    attempts.SAVING: "save_timeout",
    attempts.EVALUATING: "eval_timeout",
    attempts.FINISHING: "save_timeout",
}


class _Counts(NamedTuple):
    beats: int = 0
    outputs: int = 0
    writes: int = 0
    disk_waits: int = 0


class Watchdog:
    def __init__(self, timeouts: Timeouts, is_script: bool, now: float) -> None:
        self.silent_s = 0.0
        self.phase = attempts.STARTING
        self.timeouts = timeouts
        self._is_script = is_script
        self._ticked_at = now
        self._counts = _Counts()
        self._unexplained_s = 0.0  # of the silence, since a rank was last busy with a file system

    def expired(self, reports: RankReports, now: float) -> bool:
        """Whether the ranks have been silent for longer than their phase allows. Call it at every tick."""
        counts = _Counts(reports.beats, reports.outputs, reports.writes, reports.disk_waits)
        tick_s = min(now - self._ticked_at, _LONGEST_TICK_S)
        if self._shows_progress(counts):
            self._end_silence(reports.ranks)
        elif (counts.writes, counts.disk_waits) != (self._counts.writes, self._counts.disk_waits):
            self.silent_s += tick_s
            self._unexplained_s = 0.0
        else:
            self.silent_s += tick_s
            self._unexplained_s += tick_s
        self._counts = counts
        self._ticked_at = now
        return self._is_overdue()

    def _is_overdue(self) -> bool:
        fixed_s = self.timeouts.fixed_s(self.phase)
        if fixed_s is None:
            return False
        learned_s = self.timeouts.learned_s(self.phase)
        if learned_s is None:
            return self.silent_s > fixed_s
        # A restart would wait for the same file system, so a stalled one gets the longer time-out.
        return self._unexplained_s > learned_s or self.silent_s > max(fixed_s, learned_s)

    def _end_silence(self, ranks: list[Rank]) -> None:
        next_phase = self._slowest_phase(ranks)
        self.timeouts.note_progress(self.phase, self.silent_s, next_phase, _beat_of(ranks[0]).step)
        self.silent_s = 0.0
        self._unexplained_s = 0.0
        self.phase = next_phase

    def _shows_progress(self, counts: _Counts) -> bool:
        if counts.beats != self._counts.beats:
            return True
        if self.phase == attempts.SAVING and counts.writes != self._counts.writes:
            return True
        # A trainer's output proves nothing once it trains: a retry loop prints too.
        output_counts = self._is_script or self.phase == attempts.STARTING
        return output_counts and counts.outputs != self._counts.outputs

    def _slowest_phase(self, ranks: list[Rank]) -> str:
        """Of the ranks' phases, the one with the longest time-out."""
        phases = {rank.beat.phase for rank in ranks if rank.beat}
        if not phases:
            if self._is_script and any(rank.output_bytes for rank in ranks):
                return attempts.TRAINING
            return attempts.STARTING
        if self._is_script and phases == {attempts.STARTING, attempts.TRAINING}:
            return attempts.TRAINING  # a script may beat on one rank only
        return max(sorted(phases), key=lambda phase: self.timeouts.fixed_s(phase) or math.inf)


def investigate(reports: RankReports, watchdog: Watchdog, log_dir: Path) -> tuple[Diagnosis, _Stacks]:
    """Ends the hung ranks. Returns the diagnosis, and each rank's stack."""
    alive = [rank for rank in reports.ranks if rank.code is None]
    # All stand still first, or one's death would wake the next before it shows where it was waiting.
    reports.order(protocol.FREEZE)
    reports.await_end(_DUMP_PATIENCE_S, or_until=lambda: all(rank.frozen for rank in alive))
    reports.order(protocol.DUMP)
    reports.await_end(_DUMP_PATIENCE_S)
    stacks = {rank.number: _main_stack(attempts.rank_log(log_dir, rank.number)) for rank in alive}
    return _diagnose_hang(alive, stacks, watchdog), stacks


def _diagnose_hang(alive: list[Rank], stacks: _Stacks, watchdog: Watchdog) -> Diagnosis:
    suspects, reason = stalled(alive, stacks)
    silence = f"no progress for {short_duration(watchdog.silent_s)} while {watchdog.phase}"
    advice = f"read the stalled rank's stack; if it was only slow, raise recovery.{_TIMEOUT_KEYS[watchdog.phase]}"
    evidence = []
    if suspects:
        evidence = stacks[suspects[0].number][:8]
    has_culprit = len(suspects) < len(alive) or len(alive) == 1
    if not has_culprit:
        return diagnose("hang", f"{silence}; every rank stalled", advice=advice, evidence=evidence)

    culprit = suspects[0]
    who = f"rank {culprit.number} on {culprit.node}"
    if len(suspects) > 1:
        who += f" and {len(suspects) - 1} more"
    summary = f"{silence}; {who} stalled: {reason}"
    return diagnose("hang", summary, advice=advice, evidence=evidence, rank=culprit.number, node=culprit.node)


def stalled(ranks: list[Rank], stacks: _Stacks) -> tuple[list[Rank], str]:
    """The ranks that the others wait for, and the strongest sign that singles them out."""
    stopped = [rank for rank in ranks if rank.was_stopped]
    if _singles_out(stopped, ranks):
        return stopped, "its process was stopped"
    unanswering = [rank for rank in ranks if not rank.frozen]
    if _singles_out(unanswering, ranks):
        return unanswering, "it does not answer"

    suspects = ranks
    reasons = []
    # No one sign is enough: NCCL returns at once, so a rank waits wherever it next needs a value from its GPU.
    for reason, shows_sign in _SIGNS:
        with_sign = [rank for rank in suspects if shows_sign(rank, suspects, stacks)]
        if _singles_out(with_sign, suspects):
            suspects = with_sign
            reasons.append(reason)
    if reasons:
        return suspects, reasons[0]
    if stopped:
        return ranks, "its process was stopped"
    return ranks, "it is the only one"


def _singles_out(some: list[Rank], ranks: list[Rank]) -> bool:
    return 0 < len(some) < len(ranks)


def _innermost_call(rank: Rank, stacks: _Stacks) -> str:
    """Empty if the rank printed no stack."""
    stack = stacks[rank.number]
    if not stack:
        return ""
    return stack[0]


def _has_fewest_batches(rank: Rank, ranks: list[Rank], _: _Stacks) -> bool:
    return _beat_of(rank).batch_marks == min(_beat_of(other).batch_marks for other in ranks)


def _is_outside_collectives(rank: Rank, _: list[Rank], stacks: _Stacks) -> bool:
    return not _IN_A_COLLECTIVE.search(_innermost_call(rank, stacks))


def _is_elsewhere(rank: Rank, ranks: list[Rank], stacks: _Stacks) -> bool:
    alike = [other for other in ranks if _innermost_call(other, stacks) == _innermost_call(rank, stacks)]
    return len(alike) < len(ranks) / 2


def _has_fewest_beats(rank: Rank, ranks: list[Rank], _: _Stacks) -> bool:
    return _beat_of(rank).count == min(_beat_of(other).count for other in ranks)


def _fell_silent_first(rank: Rank, ranks: list[Rank], _: _Stacks) -> bool:
    return max(other.heard_at for other in ranks) - rank.heard_at > 1


_SIGNS = (
    ("it fell behind", _has_fewest_batches),
    ("the others wait for it", _is_outside_collectives),
    ("it is somewhere else than the others", _is_elsewhere),
    ("it fell behind", _has_fewest_beats),  # weak, since ranks that generate beat at each token
    ("it fell silent first", _fell_silent_first),
)


def _beat_of(rank: Rank) -> protocol.Beat:
    return rank.beat or protocol.Beat(attempts.STARTING, 0)


def _main_stack(log: Path) -> list[str]:
    """The stack of the main thread, which faulthandler prints last."""
    tail = files.read_tail(log, 1 << 17).decode(errors="replace")
    _, heading, dump = tail.rpartition(protocol.STACKS_HEADING)
    if not heading:
        return []
    _, _, last_thread = dump.rpartition("(most recent call first):")
    return [line for line in last_thread.splitlines() if line.startswith("  File ")]
