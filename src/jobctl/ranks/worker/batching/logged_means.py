"""The figures that TRL logs beside the loss, such as accuracy, for micro-batches of unequal size."""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from jobctl.ranks.worker import compat

_TOKENS = "num_tokens"  # the one figure that is a running total


class LoggedMeans:
    """TRL gathers each figure in every micro-batch, which makes the ranks wait. Here they meet once for each log."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._is_trls = any(kind.__module__.startswith("trl.") for kind in type(trainer).__mro__)
        self._sums: dict[str, float] = collections.defaultdict(float)
        self._items = 0
        self._own_tokens = 0
        self._all_tokens = 0

    @contextlib.contextmanager
    def collecting(self, items: int) -> Iterator[None]:
        """A block that computes one micro-batch, whose figures count `items` times."""
        if not self._is_trls:
            yield
            return
        compat.replace(self._trainer, "_total_train_tokens", 0)
        with compat.not_gathering(self._trainer.accelerator):
            yield
        figures = compat.get(self._trainer, "_metrics")["train"]
        tokens = figures.pop(_TOKENS, [0])[-1]
        for name, values in figures.items():
            self._sums[name] += items * values[-1] if items else 0
        figures.clear()
        if items:
            self._items += items
            self._own_tokens += tokens

    def hand_over(self) -> None:
        """Gives TRL the means over all ranks since the last log. Call on every rank."""
        if not self._sums:
            return
        names = sorted(self._sums)
        own = [self._items, self._own_tokens, *(self._sums[name] for name in names)]
        totals = torch.tensor(own, dtype=torch.float64, device=self._trainer.args.device)
        torch.distributed.all_reduce(totals)
        items, tokens, *sums = totals.tolist()
        self._all_tokens += int(tokens)
        figures = compat.get(self._trainer, "_metrics")["train"]
        figures[_TOKENS] = [self._all_tokens]
        for name, total in zip(names, sums, strict=True):
            figures[name] = [total / max(items, 1)]
        self._sums.clear()
        self._items = 0
        self._own_tokens = 0
