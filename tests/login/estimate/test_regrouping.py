import json
import random

import pytest

PLAIN = ("deepspeed=zero2", "training.max_length=4096", "training.global_batch_size=128")
OFF = "training.regroup=false"


@pytest.fixture
def uneven(estimate, project):
    draw = random.Random(0)
    rows = [{"input_ids": [1] * int(draw.lognormvariate(6, 0.7))} for _ in range(200)]
    project.write("rows.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    project.write("pairs.jsonl", '{"prompt": "a", "chosen": "b", "rejected": "c"}\n')
    return estimate


def test_regrouping_saves_the_time_of_padding_and_no_memory(uneven):
    regrouped = uneven(*PLAIN)
    padded = uneven(*PLAIN, OFF)
    assert 2 < padded["step_s"] / regrouped["step_s"] < 5
    assert [regrouped[key] for key in ("gpu_memory_gib", "steps")] == [padded["gpu_memory_gib"], padded["steps"]]


def test_rows_of_one_length_gain_next_to_nothing(estimate):
    assert estimate(*PLAIN)["step_s"] == pytest.approx(estimate(*PLAIN, OFF)["step_s"], rel=0.03)


@pytest.mark.parametrize(
    ("model", "overrides", "share"),
    [
        ("llama-2-7b", [], "99%"),
        ("llama-2-7b", ["model.lora.r=8"], "99%"),
        ("llama-2-7b", ["task=dpo", "data.train=pairs.jsonl"], "99%"),
        ("llama-2-7b", ["model.attn_implementation=eager"], "85%"),
        ("llama-2-7b", ["training.train_sampling_strategy=group_by_length"], None),
        ({"model_type": "bloom", "hidden_size": 64, "n_head": 2, "n_layer": 2, "vocab_size": 512}, [], "85%"),
        ("mixtral-8x7b", [], None),
        ("llama-2-7b", [OFF], None),
        ("llama-2-7b", ["task=pretrain"], None),
        ("llama-2-7b", ["training.packing=true"], None),
        ("llama-2-7b", ["training.use_liger_kernel=true"], None),
        ("llama-2-7b", ["trainer.collator=own:collate"], None),
    ],
)
def test_estimate_says_how_rows_are_regrouped(uneven, model, overrides, share):
    said = [line for line in uneven(*overrides, model=model)["assumptions"] if "regrouped" in line]
    assert said == [f"rows are regrouped by length, for about {share} real tokens"] * bool(share)
