"""Dealing one step's rows among the ranks, in micro-batches of similar weight. Pure, and the same on every rank."""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

Rows = list[int]  # one micro-batch, as places among the step's rows
Deal = list[list[Rows]]  # by rank. Every rank has as many micro-batches, of which some may be empty
_TRIES_WITHOUT_GAIN = 2


class Size(NamedTuple):
    """The positions of a row, or of a micro-batch. Only an encoder-decoder model has targets of their own."""

    inputs: int
    targets: int = 0

    @property
    def total(self) -> int:
        return self.inputs + self.targets

    def times(self, factor: float) -> "Size":
        return Size(math.ceil(self.inputs * factor), math.ceil(self.targets * factor))

    def at_most(self, limit: "Size") -> "Size":
        return Size(min(self.inputs, limit.inputs), min(self.targets, limit.targets))


def longest(sizes: Sequence[Size]) -> Size:
    return Size(max(size.inputs for size in sizes), max(size.targets for size in sizes))


def flat_size(rows: Rows, sizes: Sequence[Size]) -> Size:
    return Size(sum(sizes[row].inputs for row in rows))


def padded_size(rows: Rows, sizes: Sequence[Size]) -> Size:
    if not rows:
        return Size(0)
    return longest([sizes[row] for row in rows]).times(len(rows))


def deal_flat(sizes: Sequence[Size], ranks: int, budget: Size) -> Deal:
    """For rows that are laid end to end. Only a row that is alone may exceed the budget."""
    tokens = sum(min(size.inputs, budget.inputs) for size in sizes)
    turns = math.ceil(tokens / (ranks * budget.inputs))
    while True:
        batches = _balanced(sizes, ranks * turns)
        weights = [flat_size(rows, sizes).total for rows in batches]
        if all(weight <= budget.inputs or len(rows) == 1 for rows, weight in zip(batches, weights, strict=True)):
            return _to_ranks(batches, weights, ranks)
        turns += 1


def _balanced(sizes: Sequence[Size], count: int) -> list[Rows]:
    """`count` micro-batches: each row, from the longest down, joins the lightest."""
    batches: list[Rows] = [[] for _ in range(count)]
    lightest_first = [(0, index) for index in range(count)]
    for row in _longest_first(sizes):
        tokens, index = lightest_first[0]
        batches[index].append(row)
        heapq.heapreplace(lightest_first, (tokens + sizes[row].inputs, index))
    return batches


def deal_padded(sizes: Sequence[Size], ranks: int, budget: Size, batch_cost: float) -> Deal:
    """For rows that are padded to the longest of their micro-batch.

    More micro-batches have less padding, but each costs as much as `batch_cost` positions do.
    """
    by_length = _longest_first(sizes)
    turns = math.ceil(len(_cut(by_length, sizes, budget, budget.total)) / ranks)
    best: Deal = []
    best_cost = math.inf
    tries_left = _TRIES_WITHOUT_GAIN
    while tries_left:
        tries_left -= 1
        for order in [by_length, *_orders_by_both_parts(sizes, budget, ranks * turns)]:
            batches = _similar_lengths(order, sizes, budget, ranks * turns)
            deal = _to_ranks(batches, [padded_size(rows, sizes).total for rows in batches], ranks)
            slowest = max(sum(padded_size(rows, sizes).total for rows in own) for own in deal)
            cost = slowest + turns * batch_cost
            if cost < best_cost:
                best = deal
                best_cost = cost
                tries_left = _TRIES_WITHOUT_GAIN
        turns += 1
    return best


def _orders_by_both_parts(sizes: Sequence[Size], budget: Size, count: int) -> list[Rows]:
    """For rows with targets: in bands of similar inputs, each sorted by target. Empty unless that fits `count`."""
    bands = round(math.sqrt(count))
    if bands < 2 or not any(size.targets for size in sizes):
        return []
    by_input = sorted(range(len(sizes)), key=lambda row: sizes[row].inputs, reverse=True)
    band_rows = math.ceil(len(sizes) / bands)
    order = []
    for number, start in enumerate(range(0, len(sizes), band_rows)):
        # There and back, so that a micro-batch which spans two bands has similar targets too.
        band = by_input[start : start + band_rows]
        order += sorted(band, key=lambda row: sizes[row].targets, reverse=number % 2 == 0)
    if len(_cut(order, sizes, budget, budget.total)) > count:
        return []
    return [order]


def _similar_lengths(order: Rows, sizes: Sequence[Size], budget: Size, count: int) -> list[Rows]:
    """`count` runs of the sorted rows, as light as they can be."""
    too_light = 0
    enough = budget.total
    while enough - too_light > 1 + enough // 200:
        middle = (too_light + enough) // 2
        if len(_cut(order, sizes, budget, middle)) <= count:
            enough = middle
        else:
            too_light = middle
    batches = _cut(order, sizes, budget, enough)
    while len(batches) < count:
        heaviest = max(batches, key=lambda rows: (len(rows) > 1, padded_size(rows, sizes).total))
        half = (len(heaviest) + 1) // 2
        batches.append(heaviest[half:])
        del heaviest[half:]
    return batches


def _cut(order: Rows, sizes: Sequence[Size], budget: Size, most_positions: int) -> list[Rows]:
    """The rows in their order, cut wherever one more would pass a limit."""
    batches: list[Rows] = [[]]
    longest_input = 0
    longest_target = 0
    for row in order:
        size = sizes[row]
        longest_input = max(longest_input, size.inputs)
        longest_target = max(longest_target, size.targets)
        count = len(batches[-1]) + 1
        inputs = count * longest_input
        targets = count * longest_target
        fits = inputs <= budget.inputs and targets <= budget.targets and inputs + targets <= most_positions
        if count > 1 and not fits:
            batches.append([])
            longest_input = size.inputs
            longest_target = size.targets
        batches[-1].append(row)
    return batches


def _longest_first(sizes: Sequence[Size]) -> Rows:
    return sorted(range(len(sizes)), key=lambda row: sizes[row].total, reverse=True)


def _to_ranks(batches: list[Rows], weights: list[int], ranks: int) -> Deal:
    """In turns of one micro-batch for each rank. The heaviest of a turn goes to the rank that has least so far."""
    heaviest_first = sorted(range(len(batches)), key=weights.__getitem__, reverse=True)
    deal: Deal = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for start in range(0, len(batches), ranks):
        lightest_first = sorted(range(ranks), key=loads.__getitem__)
        for rank, index in zip(lightest_first, heaviest_first[start : start + ranks], strict=True):
            deal[rank].append(batches[index])
            loads[rank] += weights[index]
    # If rank 0 always had the longest row, it would look like a slow GPU.
    shift = sum(weights) % ranks
    return deal[shift:] + deal[:shift]
