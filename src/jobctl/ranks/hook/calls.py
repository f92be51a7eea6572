"""Which of the run's earlier calls of `train()` a new call goes on with.

A restarted program makes its calls again, but may skip some, and may name a new output_dir each time.
"""

from __future__ import annotations

import dataclasses
import re
from dataclasses import dataclass

from jobctl.core.store.checkpoints import Checkpoint
from jobctl.core.store.train_calls import TrainCall
from jobctl.ranks.failure import Failure

# Dates and times, with ms-swift's count of starts. No other number, since it may be a seed or a length.
_DATE = r"(v\d+-)?20\d\d[-_]?[01]\d[-_]?[0-3]\d"
_TIME = r"[-_T/][0-2]\d[-_:]?[0-5]\d([-_:]?[0-5]\d)?"
_CHANGES_AT_EACH_START = re.compile(rf"{_DATE}({_TIME})?")


@dataclass(frozen=True)
class Choice:
    call: TrainCall
    checkpoint: Checkpoint | None = None  # to go on from
    is_replay: bool = False  # it has finished before, and needs only its weights


def choose(new: TrainCall, earlier: list[TrainCall], saved: list[Checkpoint]) -> Choice:
    """`new` has no number or offset yet. `saved` are the run's whole, resumable checkpoints, by step."""
    latest = {checkpoint.call: checkpoint for checkpoint in saved}
    # A call that has returned in this attempt is over, and one that saved nothing has nothing to give.
    open_calls = [call for call in earlier if call.number in latest and not _is_over(call, new.attempt)]
    same = _same_call(new, open_calls, latest)
    if same is None:
        _require_nothing_left_behind(new, open_calls, latest)
        number = max((call.number for call in earlier), default=0) + 1
        step_offset = max((checkpoint.step for checkpoint in saved), default=0)
        return Choice(dataclasses.replace(new, number=number, step_offset=step_offset))

    checkpoint = latest[same.number]
    may_train_further = same.settings != new.settings and checkpoint == saved[-1]
    call = dataclasses.replace(
        new, number=same.number, step_offset=same.step_offset, training_loss=same.training_loss, metrics=same.metrics
    )
    return Choice(call, checkpoint, is_replay=checkpoint.last and not may_train_further)


def _is_over(call: TrainCall, attempt: int) -> bool:
    return call.attempt == attempt and call.has_returned


def _same_call(new: TrainCall, open_calls: list[TrainCall], latest: dict[int, Checkpoint]) -> TrainCall | None:
    alike = [call for call in open_calls if call.settings == new.settings]
    for call in alike:
        if call.output_dir == new.output_dir:
            return call
    if alike and _may_have_moved(alike[0], new, latest):
        return alike[0]
    of_earlier_launches = [call for call in open_calls if call.launch < new.launch]
    for call in of_earlier_launches:  # `jobctl resume` may change any setting
        if call.output_dir == new.output_dir:
            return call
    if len(of_earlier_launches) == 1 and _may_have_moved(of_earlier_launches[0], new, latest):
        return of_earlier_launches[0]
    return None


def _may_have_moved(call: TrainCall, new: TrainCall, latest: dict[int, Checkpoint]) -> bool:
    """Taking a new call for a finished one would skip its training, so their folders may differ only in date."""
    has_finished = latest[call.number].last
    return not has_finished or _undated(call.output_dir) == _undated(new.output_dir)


def _undated(path: str) -> str:
    return _CHANGES_AT_EACH_START.sub("", path)


def _require_nothing_left_behind(new: TrainCall, open_calls: list[TrainCall], latest: dict[int, Checkpoint]) -> None:
    """Starting anew would repeat the hours of the interrupted call, at every restart."""
    for call in open_calls:
        checkpoint = latest[call.number]
        if call.attempt != new.attempt and not checkpoint.last:
            raise Failure(
                "config_mismatch",
                f"step {checkpoint.step} was saved by a train() with {call.settings} into {call.output_dir}, "
                f"but the program now calls one with {new.settings} into {new.output_dir}; make it repeat its "
                "settings at each start and `jobctl resume`, or start again with `jobctl resume --from-step 0`",
            )
