"""An endless stream of examples for one rank, which goes on from any place in the time of one window.

Records are read a window at a time: a rank keeps its share of them, shuffles it and prepares it. The stream's
state is the sources' positions at the window's start, and how much of the window has been used.
"""

import copy
import itertools
import random
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from jobctl.core.data import Record
from jobctl.core.data.holdout import HOLDOUT
from jobctl.core.store.files import Json
from jobctl.core.store.spec import DataSource
from jobctl.ranks.worker import ranks
from jobctl.ranks.worker.data.sources import RawRecord, SourcePass
from jobctl.ranks.worker.data.store import DataStore
from jobctl.ranks.worker.failure import Failure

# Records, and what the last window left over, to examples and what this one leaves over.
Prepare = Callable[[list[Record], list[int]], tuple[list[Record], list[int]]]
_WINDOW_ROWS = 2000
_MOST_BARREN_WINDOWS = 1000


class _EndlessSource:
    """One source, pass after pass."""

    def __init__(self, store: DataStore, source: DataSource, seed: int, state: Json) -> None:
        self.store, self.source, self.seed = store, source, seed
        self.recipe = store.recipe(source, evaluating=False)
        self._begin(state.get("pass", 0), state.get("position"))

    def _begin(self, number: int, position: Any) -> None:
        node_dir, self.number = self.store.context.node_dir, number
        self._pass = SourcePass(
            self.source, self.recipe, node_dir, streamed=True, seed=f"{self.seed}:{number}", position=position
        )
        self._records, self._is_fresh = iter(self._pass), position is None

    @property
    def state(self) -> Json:
        return {"pass": self.number, "position": self._pass.position}

    def read(self) -> RawRecord | None:
        """None between two passes."""
        raw = next(self._records, None)
        if raw is None and self._is_fresh:
            raise Failure("bad_data", f"{self.source.name} has no records")
        self._is_fresh = False
        if raw is None:
            self._begin(self.number + 1, None)
        return raw

    def record_of(self, raw: RawRecord, held_below: float) -> Record | None:
        left_out = (held_below and raw.lot(HOLDOUT) < held_below) or (
            self.source.fraction < 1 and raw.lot("fraction") >= self.source.fraction
        )
        return None if left_out else self.recipe.apply(*raw)


class Stream:
    def __init__(self, store: DataStore, prepare: Prepare, seed: int, rank: int, size: int, state: Json | None) -> None:
        """`rank` of `size` is the share of the records that it takes."""
        self._store, self._prepare, self._seed, self._rank, self._size = store, prepare, seed, rank, size
        sources = store.spec.train_data
        state = state or {"sources": [{}] * len(sources), "window": 0, "left_over": [], "used": 0}
        self._sources = [
            _EndlessSource(store, source, seed, own) for source, own in zip(sources, state["sources"], strict=True)
        ]
        self._weights = [each.options.get("weight", 0) / each.fraction or each.size_bytes for each in sources]
        if not all(self._weights):  # the hub does not say how large its part is
            self._weights = [1] * len(sources)
        self._held_below = store.holdout_threshold()
        self._number, self._left_over = state["window"], state["left_over"]
        self._ahead = ThreadPoolExecutor(1, "jobctl-stream")
        self._start, self.examples = self._next_window()
        self._used, self._following = state["used"], self._ahead.submit(self._next_window)

    @property
    def state(self) -> Json:
        return self._start | {"used": self._used}

    def take(self, count: int) -> list[Record]:
        taken: list[Record] = []
        while len(taken) < count:
            if self._used >= len(self.examples):
                (self._start, self.examples), self._used = self._following.result(), 0
                self._following = self._ahead.submit(self._next_window)
            more = self.examples[self._used : self._used + count - len(taken)]
            taken, self._used = taken + more, self._used + len(more)
        return taken

    def _next_window(self) -> tuple[Json, list[Record]]:
        for _ in range(_MOST_BARREN_WINDOWS):
            start = copy.deepcopy(
                {
                    "sources": [each.state for each in self._sources],
                    "window": self._number,
                    "left_over": self._left_over,
                }
            )
            own, records = random.Random(f"{self._seed}:{self._number}:{self._rank}"), list(self._own_records())
            self._number += 1
            own.shuffle(records)
            with ranks.alone():
                examples, self._left_over = (
                    self._prepare(records, self._left_over) if records else ([], self._left_over)
                )
            own.shuffle(examples)
            if examples:
                return start, examples
        raise Failure("bad_data", "the stream gives no examples; see to max_length, data.long_rows and data.preprocess")

    def _own_records(self) -> Iterator[Record]:
        """Every rank draws the same sources in the same order, and keeps other rows."""
        shared, rows = (
            random.Random(f"{self._seed}:{self._number}"),
            self._store.spec.data.get("shuffle_buffer", _WINDOW_ROWS),
        )
        for index, source in enumerate(shared.choices(self._sources, self._weights, k=rows * self._size)):
            raw = source.read()
            if raw is None and len(self._sources) == 1 and index >= self._size:
                return  # so that a small source is not shuffled in with copies of itself
            raw = raw or source.read()
            if (
                raw
                and (index + self._number) % self._size == self._rank
                and (record := source.record_of(raw, self._held_below))
            ):
                yield record


def count_examples(store: DataStore, prepare: Prepare) -> int:
    """In one pass over each source."""
    count, left_over, held_below = 0, list[int](), store.holdout_threshold()
    for source in store.spec.train_data:
        endless = _EndlessSource(store, source, 0, {})
        records = filter(None, (endless.record_of(raw, held_below) for raw in store.raw(source)))
        while window := list(itertools.islice(records, _WINDOW_ROWS)):
            examples, left_over = prepare(window, left_over)
            count += len(examples)
    return count
