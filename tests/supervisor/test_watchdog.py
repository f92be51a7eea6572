"""Which rank the watchdog blames for a hang."""

import importlib.util

import pytest

from jobctl.core.store.protocol import Beat
from jobctl.supervisor import watchdog
from jobctl.supervisor.rank_reports import Rank


def blamed(*positions):
    """Each rank's position is the file of its innermost call, its batch marks and its count of beats."""
    ranks = []
    stacks = {}
    for number, (file, batch_marks, count) in enumerate(positions):
        ranks.append(Rank(number, beat=Beat("training", 5, count, batch_marks=batch_marks), frozen=True))
        stacks[number] = [f'  File "{file}", line 1']
    suspects, _ = watchdog.stalled(ranks, stacks)
    return [rank.number for rank in suspects]


@pytest.mark.parametrize("module", ["jobctl.ranks.worker.ranks", "jobctl.ranks.session.agreement"])
def test_a_rank_that_waits_in_jobctls_own_code_is_not_blamed(module):
    waiting_in = importlib.util.find_spec(module).origin
    # Rank 0 has beaten more, since it worked alone before it stalled.
    assert blamed(("peft/lora.py", 8, 90), (waiting_in, 8, 20)) == [0]


def test_a_rank_that_waits_for_a_value_from_nccl_is_not_blamed():
    backward = "torch/autograd/graph.py"
    item = "trl/trainer/sft_trainer.py"
    assert blamed((backward, 9, 20), (item, 9, 20), ("queue.py", 8, 30), (item, 9, 20)) == [2]
    assert blamed((item, 10, 20), (backward, 9, 20)) == [1]
    assert blamed((backward, 9, 20), (item, 9, 20), ("reward.py", 9, 70), (item, 9, 20)) == [2]
    assert blamed((backward, 9, 20), (backward, 9, 20)) == [0, 1]
