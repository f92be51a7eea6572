"""The rows of each optimizer step, which are those that the trainer's own data loader would give it."""

import math
from collections.abc import Iterator
from typing import Any

import numpy
from accelerate.data_loader import SeedableRandomSampler

from jobctl.ranks.worker import arguments


class StepSampler:
    """Each step's row numbers. An epoch's last step has the rows that are left, and repeats none."""

    def __init__(self, rows: int, rows_a_step: int, rows_a_turn: int, args: Any) -> None:
        """`rows_a_turn` fill one of the user's micro-batches on every rank."""
        self.epoch = 0
        self._rows = rows
        self._rows_a_step = rows_a_step
        self._seed = arguments.data_seed(args)
        self._shuffles = getattr(args, "train_sampling_strategy", "random") == "random"
        self._used_rows = rows
        if args.dataloader_drop_last:
            self._used_rows -= rows % rows_a_turn

    def __len__(self) -> int:
        return math.ceil(self._used_rows / self._rows_a_step)

    def __iter__(self) -> Iterator[list[int]]:
        for step_rows in self.steps_of(self.epoch):
            yield step_rows.tolist()

    def steps_of(self, epoch: int) -> Iterator[Any]:
        """Each step as a numpy array."""
        order = self._order_of(epoch)[: self._used_rows]
        for start in range(0, len(order), self._rows_a_step):
            yield order[start : start + self._rows_a_step]

    def _order_of(self, epoch: int) -> Any:
        if not self._shuffles:
            return numpy.arange(self._rows)
        sampler = SeedableRandomSampler(range(self._rows), data_seed=self._seed)
        sampler.set_epoch(epoch)
        return numpy.fromiter(sampler, dtype=numpy.int64, count=self._rows)
