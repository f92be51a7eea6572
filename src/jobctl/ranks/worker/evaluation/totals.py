"""Sums over batches of examples, from which loss, perplexity and accuracy follow."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch

from jobctl.core.examples.encoding import IGNORED

_LARGEST_EXPONENT = 700


@dataclass(frozen=True)
class Totals:
    loss: float
    right: int
    count: int  # of tokens, pairs or rows, whichever the task is scored by
    predicted_labels: list[str] = field(default_factory=list)  # only a classifier has these two
    true_labels: list[str] = field(default_factory=list)

    def metric(self, name: str) -> float:
        """`name` is loss, perplexity or one of the accuracies."""
        if not self.count:
            return math.nan
        mean_loss = self.loss / self.count
        if name == "loss":
            return mean_loss
        if name != "perplexity":
            return self.right / self.count
        if mean_loss > _LARGEST_EXPONENT:
            return math.inf
        return math.exp(mean_loss)


def add_up(batches: list[Totals]) -> Totals:
    predicted_labels = []
    true_labels = []
    for batch in batches:
        predicted_labels += batch.predicted_labels
        true_labels += batch.true_labels
    return Totals(
        loss=sum(batch.loss for batch in batches),
        right=sum(batch.right for batch in batches),
        count=sum(batch.count for batch in batches),
        predicted_labels=predicted_labels,
        true_labels=true_labels,
    )


def token_totals(logits: Any, labels: Any) -> Totals:
    """The sums over a batch's tokens. Trainer's eval_loss averages batches, so their size and the ranks change it."""
    row_losses = []
    for row_logits, row_labels in zip(logits, labels, strict=True):  # row by row, to bound the fp32 copy
        row_losses.append(float(torch.nn.functional.cross_entropy(row_logits.float(), row_labels, reduction="sum")))
    right = int((logits.argmax(-1) == labels).sum())
    return Totals(loss=sum(row_losses), right=right, count=int((labels != IGNORED).sum()))
