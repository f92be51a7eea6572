import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from uneven_rows import draw_length

from jobctl.ranks.worker.batching import dealing
from jobctl.ranks.worker.batching.dealing import Size

LENGTHS = st.lists(st.integers(1, 300), min_size=1, max_size=40)
RANKS = st.integers(1, 9)


def assert_is_whole(deal, rows, ranks):
    assert len(deal) == ranks
    assert len({len(own) for own in deal}) == 1
    assert sorted(row for own in deal for batch in own for row in batch) == list(range(rows))


@given(LENGTHS, RANKS, st.integers(1, 900))
def test_flat_batches_have_each_row_once_and_only_a_lone_row_passes_the_budget(lengths, ranks, budget):
    sizes = [Size(length) for length in lengths]
    deal = dealing.deal_flat(sizes, ranks, Size(budget))
    assert_is_whole(deal, len(sizes), ranks)
    for rows in itertools.chain(*deal):
        assert len(rows) == 1 or sum(lengths[row] for row in rows) <= budget


@given(st.lists(st.tuples(st.integers(1, 300), st.integers(0, 99)), min_size=1, max_size=40), RANKS, st.floats(0.2, 8))
def test_padded_batches_have_each_row_once_and_keep_to_the_budget_in_both_parts(lengths, ranks, batch_size):
    sizes = [Size(*pair) for pair in lengths]
    budget = dealing.longest(sizes).times(batch_size)
    deal = dealing.deal_padded(sizes, ranks, budget, batch_cost=32)
    assert_is_whole(deal, len(sizes), ranks)
    for rows in itertools.chain(*deal):
        if len(rows) > 1:
            assert len(rows) * max(sizes[row].inputs for row in rows) <= budget.inputs
            assert len(rows) * max(sizes[row].targets for row in rows) <= budget.targets


@given(st.data(), RANKS, st.integers(1, 4), st.integers(1, 4))
def test_flat_batches_are_never_more_than_the_users(data, ranks, batch_size, accumulation):
    count = ranks * batch_size * accumulation
    sizes = [Size(length) for length in data.draw(st.lists(st.integers(1, 300), min_size=count, max_size=count))]
    deal = dealing.deal_flat(sizes, ranks, dealing.longest(sizes).times(batch_size))
    assert len(deal[0]) <= accumulation


def test_rows_of_one_length_make_the_users_own_batches():
    sizes = [Size(64)] * 48
    for deal in (dealing.deal_flat(sizes, 2, Size(8 * 64)), dealing.deal_padded(sizes, 2, Size(8 * 64), 32)):
        assert [[len(rows) for rows in own] for own in deal] == [[8, 8, 8], [8, 8, 8]]


@pytest.mark.parametrize("ranks", [2, 8, 16])
def test_nearly_all_positions_are_real_with_the_wait_for_the_slowest_rank_counted(ranks):
    draws = random.Random(0)
    real = flat = padded = 0
    for _ in range(10):
        sizes = [Size(draw_length(draws, 200, 0.6, 1024)) for _ in range(128)]
        budget = dealing.longest(sizes).times(8)
        real += sum(size.total for size in sizes)
        deal = dealing.deal_flat(sizes, ranks, budget)
        flat += ranks * max(sum(dealing.flat_size(rows, sizes).total for rows in own) for own in deal)
        deal = dealing.deal_padded(sizes, ranks, budget, batch_cost=1000)
        padded += ranks * max(sum(dealing.padded_size(rows, sizes).total for rows in own) for own in deal)
    assert real / flat > 0.95
    assert real / padded > 0.75
