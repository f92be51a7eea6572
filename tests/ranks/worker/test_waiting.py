import random

import pytest

FULL = pytest.mark.full
SLOW = """
    import os, time
    from transformers import TrainerCallback
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    class SlowRank(TrainerCallback):
        \"\"\"Each forward pass waits as for a GPU, and rank 1's takes 30% longer.\"\"\"

        def on_train_begin(self, args, state, control, model, **_):
            wait_s = {"0": 0.5, "1": 0.65}[os.environ["RANK"]]
            model.model.layers[0].mlp.down_proj.register_forward_hook(lambda *_: time.sleep(wait_s), prepend=True)

    def slow_collator(rows):
        time.sleep(0.5)
        return DataCollatorForLanguageModeling(0)(rows)
"""


def warning_of(slowness_of_rank_5, steps=15, step_s=2.0):
    from jobctl.ranks.worker.waiting import StepTimes, slow_rank_warning

    draws = random.Random(0)

    def times(rank, step):
        positions = draws.randint(500, 4000)
        pace = draws.uniform(0.95, 1.05) / 4000
        if rank == 5:
            pace *= slowness_of_rank_5(step)
        return StepTimes(step_s, 0, positions * pace, positions)

    return slow_rank_warning([[times(rank, step) for rank in range(8)] for step in range(steps)])


def test_only_a_rank_that_stays_slow_over_the_same_work_is_named():
    assert warning_of(lambda step: 1.3).startswith("rank 5 takes 3")
    assert warning_of(lambda step: 1) is None
    assert warning_of(lambda step: 9 if step < 8 else 1) is None
    assert warning_of(lambda step: 1.3, steps=5) is None
    assert warning_of(lambda step: 1.3, step_s=0.1) is None


@FULL
def test_a_rank_that_is_30_percent_slower_is_named_within_20_steps(project, train, tiny_model):
    project.write("slow.py", SLOW)
    project.sft(tiny_model, "data: {eval: null}\ntraining: {max_steps: 20, gradient_checkpointing: false}")
    details = train("trainer.callbacks=slow.py:SlowRank", "resources.gpus=2")
    assert "jobctl: warning: rank 1 takes" in project.output(details)
    assert 0.05 < details.performance.straggler_share < 0.2


@FULL
def test_a_wait_for_data_is_shown_with_advice(project, train, tiny_model):
    project.write("slow.py", SLOW)
    project.sft(tiny_model, "data: {eval: null}\ntraining: {max_steps: 12}")
    details = train("trainer.collator=slow.py:slow_collator")
    assert details.performance.data_wait_share > 0.5
    assert details.performance.straggler_share == 0
    assert "waiting for data: raise training.dataloader_num_workers" in project.cli("show").stdout
    project.cli("report", "--output", "page.html")
    assert "raise training.dataloader_num_workers" in (project.dir / "page.html").read_text()
