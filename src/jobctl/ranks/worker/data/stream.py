"""An endless stream of examples for one rank, which goes on from any place in the time of one window.

Records are read a window at a time: a rank keeps its share of them, shuffles it and prepares it. The stream's
state is the sources' positions at the window's start, and how much of the window has been used.
"""

import copy
import itertools
import math
import random
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from jobctl.core.data import Record
from jobctl.core.data.holdout import HOLDOUT
from jobctl.core.store.files import Json
from jobctl.core.store.spec import DataSource, JobSpec
from jobctl.ranks.failure import Failure
from jobctl.ranks.worker import arguments, ranks
from jobctl.ranks.worker.data import feed
from jobctl.ranks.worker.data.sources import RawRecord, SourcePass
from jobctl.ranks.worker.data.store import DataStore

# Records, and what the last window left over, to examples and what this one leaves over.
Prepare = Callable[[list[Record], list[int]], tuple[list[Record], list[int]]]
_WINDOW_ROWS = 2000
_MOST_BARREN_WINDOWS = 1000


class _EndlessSource:
    """One source, pass after pass."""

    def __init__(self, store: DataStore, source: DataSource, seed: int, state: Json) -> None:
        self._node_dir = store.context.node_dir
        self._source = source
        self._seed = seed
        self._recipe = store.recipe(source, evaluating=False)
        self._begin_pass(state.get("pass", 0), state.get("position"))

    def _begin_pass(self, number: int, position: Any) -> None:
        self._pass_number = number
        self._pass = SourcePass(
            self._source, self._recipe, self._node_dir, streamed=True, seed=f"{self._seed}:{number}", position=position
        )
        self._records = iter(self._pass)
        self._is_at_start = position is None

    @property
    def state(self) -> Json:
        return {"pass": self._pass_number, "position": self._pass.position}

    def read(self) -> RawRecord | None:
        """The next record, or None between two passes."""
        raw = next(self._records, None)
        if raw is not None:
            self._is_at_start = False
            return raw
        if self._is_at_start:
            raise Failure("bad_data", f"{self._source.name} has no records")
        self._begin_pass(self._pass_number + 1, None)
        return None

    def training_record(self, raw: RawRecord, held_below: float) -> Record | None:
        """None if it is held out, outside the source's fraction, or dropped by the recipe."""
        if held_below and raw.lot(HOLDOUT) < held_below:
            return None
        if self._source.fraction < 1 and raw.lot("fraction") >= self._source.fraction:
            return None
        return self._recipe.apply(*raw)


@dataclass(frozen=True)
class _Window:
    start: Json  # the stream's state before this window was read
    examples: list[Record]


class Stream:
    def __init__(self, store: DataStore, prepare: Prepare, seed: int, rank: int, size: int, state: Json | None) -> None:
        """`rank` of `size` is the share of the records that it takes."""
        self._prepare = prepare
        self._seed = seed
        self._rank = rank
        self._size = size
        self._window_rows = store.spec.data.get("shuffle_buffer", _WINDOW_ROWS)
        sources = store.spec.train_data
        if not state:
            state = {"sources": [{} for _ in sources], "window": 0, "left_over": [], "used": 0}
        self._sources = []
        for source, source_state in zip(sources, state["sources"], strict=True):
            self._sources.append(_EndlessSource(store, source, seed, source_state))
        self._weights = _drawing_weights(sources)
        self._held_below = store.holdout_threshold()
        self._window_number = state["window"]
        self._left_over = state["left_over"]
        self._used = state["used"]
        self._window = self._read_window()
        self._ahead = ThreadPoolExecutor(1, "jobctl-stream")
        self._following = self._ahead.submit(self._read_window)

    @property
    def examples(self) -> list[Record]:
        """The examples of the current window."""
        return self._window.examples

    @property
    def state(self) -> Json:
        return self._window.start | {"used": self._used}

    def take(self, count: int) -> list[Record]:
        taken: list[Record] = []
        while len(taken) < count:
            if self._used >= len(self.examples):
                self._window = self._following.result()
                self._used = 0
                self._following = self._ahead.submit(self._read_window)
            missing = count - len(taken)
            more = self.examples[self._used : self._used + missing]
            taken += more
            self._used += len(more)
        return taken

    def _read_window(self) -> _Window:
        """The next window that has any examples."""
        for _ in range(_MOST_BARREN_WINDOWS):
            start = copy.deepcopy(
                {
                    "sources": [source.state for source in self._sources],
                    "window": self._window_number,
                    "left_over": self._left_over,
                }
            )
            shuffler = random.Random(f"{self._seed}:{self._window_number}:{self._rank}")
            records = list(self._this_ranks_records())
            self._window_number += 1
            if not records:
                continue
            shuffler.shuffle(records)
            with ranks.alone():
                examples, self._left_over = self._prepare(records, self._left_over)
            shuffler.shuffle(examples)
            if examples:
                return _Window(start, examples)
        raise Failure("bad_data", "the stream gives no examples; see to max_length, data.long_rows and data.preprocess")

    def _this_ranks_records(self) -> Iterator[Record]:
        """Every rank draws the same sources in the same order, and keeps other rows."""
        shared_draws = random.Random(f"{self._seed}:{self._window_number}")
        drawn = shared_draws.choices(self._sources, self._weights, k=self._window_rows * self._size)
        for index, source in enumerate(drawn):
            raw = source.read()
            if raw is None:
                if len(self._sources) == 1 and index >= self._size:
                    return  # so that a small source is not shuffled in with copies of itself
                raw = source.read()
            is_for_this_rank = (index + self._window_number) % self._size == self._rank
            if raw is None or not is_for_this_rank:
                continue
            record = source.training_record(raw, self._held_below)
            if record:
                yield record


def _drawing_weights(sources: list[DataSource]) -> list[float]:
    """How often to draw from each source: by the user's weights, else by size."""
    weights = []
    for source in sources:
        if source.options.get("weight"):
            weights.append(source.options["weight"] / source.fraction)
        else:
            weights.append(source.size_bytes)
    if not all(weights):  # the hub does not say how large its part is
        return [1 for _ in sources]
    return weights


def open_for_training(store: DataStore, prepare: Prepare, args: Any, *, is_shared: bool) -> Stream:
    """This rank's stream, at the place of the checkpoint that it goes on from. A shared one is the same on all."""
    context = store.context
    seed = arguments.data_seed(args)
    state = feed.saved_state(context, is_shared=is_shared)
    if is_shared:
        return Stream(store, prepare, seed, rank=0, size=1, state=state)
    return Stream(store, prepare, seed, rank=context.rank, size=context.world_size, state=state)


def plan_epochs(store: DataStore, prepare: Prepare, args: Any, rows_a_step: float) -> float | None:
    """The steps of an epoch, from which it also sets `args.max_steps` if the user has not.

    None if nothing depends on them, since counting takes a pass over the data.
    """
    spec = store.spec
    has_max_steps = args.max_steps > 0
    if has_max_steps and not _acts_at_each_epoch(spec):
        return None
    inputs = [spec.model, spec.training.get("max_length"), spec.training.get("packing")]
    examples: int = store.cached("count", inputs, lambda: _count_examples(store, prepare))
    steps_per_epoch = examples / rows_a_step
    if not has_max_steps:
        args.max_steps = max(1, math.ceil(args.num_train_epochs * steps_per_epoch))
    return steps_per_epoch


def _acts_at_each_epoch(spec: JobSpec) -> bool:
    if spec.saving.every and spec.saving.every.epoch:
        return True
    return bool(spec.evaluating and spec.evaluating.every and spec.evaluating.every.epoch)


def _count_examples(store: DataStore, prepare: Prepare) -> int:
    """The number of examples in one pass over each source."""
    count = 0
    left_over: list[int] = []
    held_below = store.holdout_threshold()
    for source in store.spec.train_data:
        records = _records_of_one_pass(store, source, held_below)
        while True:
            window = list(itertools.islice(records, _WINDOW_ROWS))
            if not window:
                break
            examples, left_over = prepare(window, left_over)
            count += len(examples)
    return count


def _records_of_one_pass(store: DataStore, source: DataSource, held_below: float) -> Iterator[Record]:
    endless = _EndlessSource(store, source, seed=0, state={})
    for raw in store.raw_records(source):
        record = endless.training_record(raw, held_below)
        if record:
            yield record
