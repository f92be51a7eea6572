"""Noticing that the ranks have stopped making progress, and which of them is to blame."""

import re
from pathlib import Path

from jobctl.core.diagnosis.causes import diagnose
from jobctl.core.store import attempts, files, protocol
from jobctl.core.store.attempts import Diagnosis
from jobctl.core.units import short_duration
from jobctl.supervisor.rank_reports import Rank, RankReports

_Stacks = dict[int, list[str]]  # by rank, innermost call first
_LONGEST_TICK_S = 5  # a longer gap means that we were suspended too
_DUMP_PATIENCE_S = 5
_IN_A_COLLECTIVE = re.compile(
    r"torch/(distributed|autograd|cuda)/|deepspeed/comm/|accelerate/utils/operations|jobctl/session/agreement"
    r"|jobctl/worker/ranks"
)
_TIMEOUT_KEYS = {
    attempts.STARTING: "startup_timeout",
    attempts.TRAINING: "hang_timeout",
    attempts.SAVING: "save_timeout",
    attempts.EVALUATING: "eval_timeout",
    attempts.FINISHING: "save_timeout",
}


class Watchdog:
    def __init__(self, timeouts_s: dict[str, float | None], is_script: bool, now: float) -> None:
        self.silent_s = 0.0
        self.phase = attempts.STARTING
        self._timeouts_s, self._is_script = timeouts_s, is_script
        self._ticked_at = now
        self._beats = self._outputs = 0

    def expired(self, reports: RankReports, now: float) -> bool:
        # A trainer's output proves nothing once it trains: a retry loop prints too.
        output_counts = self._is_script or self.phase == attempts.STARTING
        if reports.beats != self._beats or (output_counts and reports.outputs != self._outputs):
            self.silent_s, self.phase = 0.0, self._slowest_phase(reports.ranks)
        else:
            self.silent_s += min(now - self._ticked_at, _LONGEST_TICK_S)
        self._beats, self._outputs, self._ticked_at = reports.beats, reports.outputs, now
        timeout_s = self._timeouts_s[self.phase]
        return timeout_s is not None and self.silent_s > timeout_s

    def _slowest_phase(self, ranks: list[Rank]) -> str:
        phases = {rank.beat.phase for rank in ranks if rank.beat}
        if phases == {attempts.STARTING, attempts.TRAINING} and self._is_script:
            phases = {attempts.TRAINING}  # a script may beat on one rank only
        if not phases:
            spoke = self._is_script and any(rank.output_bytes for rank in ranks)
            return attempts.TRAINING if spoke else attempts.STARTING
        return max(sorted(phases), key=lambda phase: self._timeouts_s[phase] or float("inf"))


def investigate(reports: RankReports, watchdog: Watchdog, log_dir: Path) -> tuple[Diagnosis, dict[int, list[str]]]:
    """Ends the ranks. Also returns each one's stack, innermost call first."""
    alive = [rank for rank in reports.ranks if rank.code is None]
    # All stand still first, or one's death would wake the next before it shows where it was waiting.
    reports.order(protocol.FREEZE)
    reports.await_end(_DUMP_PATIENCE_S, or_until=lambda: all(rank.frozen for rank in alive))
    reports.order(protocol.DUMP)
    reports.await_end(_DUMP_PATIENCE_S)
    stacks = {rank.number: _main_stack(attempts.rank_log(log_dir, rank.number)) for rank in alive}
    suspects, ground = stalled(alive, stacks)
    culprit = suspects[0] if len(suspects) < len(alive) or len(alive) == 1 else None
    silence = f"no progress for {short_duration(watchdog.silent_s)} while {watchdog.phase}"
    if culprit is None:
        summary = f"{silence}; every rank stalled"
    else:
        others = f" and {len(suspects) - 1} more" if len(suspects) > 1 else ""
        summary = f"{silence}; rank {culprit.number} on {culprit.node}{others} stalled: {ground}"
    diagnosis = diagnose(
        "hang",
        summary,
        advice=f"read the stalled rank's stack; if it was only slow, raise recovery.{_TIMEOUT_KEYS[watchdog.phase]}",
        evidence=stacks[suspects[0].number][:8] if suspects else [],
        rank=culprit.number if culprit else None,
        node=culprit.node if culprit else None,
    )
    return diagnosis, stacks


def stalled(ranks: list[Rank], stacks: dict[int, list[str]]) -> tuple[list[Rank], str]:
    """The ranks that the others wait for, and the strongest sign that singles them out."""
    for ground, found in (
        ("its process was stopped", [rank for rank in ranks if rank.was_stopped]),
        ("it does not answer", [rank for rank in ranks if not rank.frozen]),
    ):
        if 0 < len(found) < len(ranks):
            return found, ground
    suspects, grounds = ranks, []
    # No one sign is enough: NCCL returns at once, so a rank waits wherever it next needs a value from its GPU.
    for ground, shows_sign in _SIGNS:
        found = [rank for rank in suspects if shows_sign(rank, suspects, stacks)]
        if 0 < len(found) < len(suspects):
            suspects = found
            grounds.append(ground)
    if grounds:
        return suspects, grounds[0]
    return ranks, "its process was stopped" if any(rank.was_stopped for rank in ranks) else "it is the only one"


def _has_fewest_batches(rank: Rank, ranks: list[Rank], _: _Stacks) -> bool:
    return _beat_of(rank).batch_marks == min(_beat_of(each).batch_marks for each in ranks)


def _is_outside_collectives(rank: Rank, _: list[Rank], stacks: _Stacks) -> bool:
    return not _IN_A_COLLECTIVE.search("".join(stacks[rank.number][:1]))


def _is_elsewhere(rank: Rank, ranks: list[Rank], stacks: _Stacks) -> bool:
    alike = [each for each in ranks if stacks[each.number][:1] == stacks[rank.number][:1]]
    return len(alike) < len(ranks) / 2


def _has_fewest_beats(rank: Rank, ranks: list[Rank], _: _Stacks) -> bool:
    return _beat_of(rank).count == min(_beat_of(each).count for each in ranks)


def _fell_silent_first(rank: Rank, ranks: list[Rank], _: _Stacks) -> bool:
    return max(each.heard_at for each in ranks) - rank.heard_at > 1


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
    """faulthandler prints the main thread last."""
    _, heading, dump = files.read_tail(log, 1 << 17).decode(errors="replace").rpartition(protocol.STACKS_HEADING)
    last_thread = dump.rpartition("(most recent call first):")[2] if heading else ""
    return [line for line in last_thread.splitlines() if line.startswith("  File ")]
