"""Regrouped runs on two ranks, beside the same runs with the trainer's own batches."""

import json
import re
import shutil
from pathlib import Path

import pytest
import uneven_rows
from project import REPOSITORY
from weights import largest_difference

import jobctl

FULL = pytest.mark.full
FSDP = f"accelerate={REPOSITORY}/jobs/samples/accelerate-fsdp.yaml"
LORA = "model.lora={r: 4, lora_dropout: 0}"
T5 = [f"model.name={REPOSITORY}/jobs/samples/t5.json", "model.from_scratch=true", "model.config={dropout_rate: 0}"]
SETTINGS = """
    data: {train: rows.jsonl, eval: null, show_samples: 0}
    training:
      learning_rate: 1e-3
      max_steps: 6
      logging_steps: 1
      per_device_train_batch_size: 4
      global_batch_size: 16
    resources: {gpus: 2}
"""


def logs_of(details):
    history = json.loads(Path(details.latest.path, "trainer_state.json").read_text())["log_history"]
    return [log for log in history if "loss" in log]


@pytest.mark.parametrize(
    ("task", "overrides", "way"),
    [
        ("sft", [], "without padding"),
        pytest.param("sft", ["deepspeed=zero1"], "without padding", marks=FULL),
        pytest.param("sft", ["deepspeed=zero2", "data.streaming=true"], "without padding", marks=FULL),
        pytest.param("sft", ["deepspeed=zero3", "training.dataloader_num_workers=1"], "without padding", marks=FULL),
        pytest.param("sft", [FSDP], "without padding", marks=FULL),
        pytest.param("sft", [LORA, "deepspeed=zero3"], "without padding", marks=FULL),
        pytest.param("sft", ["model.attn_implementation=eager", "deepspeed=zero2_offload"], "in groups", marks=FULL),
        pytest.param(
            "sft", ["training.packing=true", "training.max_length=48", "training.max_steps=2"], "in groups", marks=FULL
        ),
        pytest.param("dpo", ["deepspeed=zero3"], "without padding", marks=FULL),
        pytest.param(
            "dpo", [FSDP, "training.max_length=30", "training.truncation_mode=keep_end"], "without padding", marks=FULL
        ),
        pytest.param(
            "dpo",
            ["model.attn_implementation=eager", "training.precompute_ref_log_probs=true"],
            "in groups",
            marks=FULL,
        ),
        pytest.param("dpo", [LORA, "data.streaming=true"], "without padding", marks=FULL),
        pytest.param("classification", ["deepspeed=zero2"], "in groups", marks=FULL),
        pytest.param("classification", [FSDP, "data.streaming=true", "data.labels=[a, b, c]"], "in groups", marks=FULL),
        pytest.param("seq2seq", T5, "in groups", marks=FULL),
    ],
)
def test_regrouping_trains_the_same_model_with_less_padding(project, train, steady_model, task, overrides, way):
    uneven_rows.write("rows.jsonl", task, 64)  # four steps an epoch
    project.sft(steady_model, SETTINGS)
    overrides = [f"task={task}", f"model.tokenizer_path={steady_model}", *overrides]
    regrouped = train(*overrides)
    plain = train(*overrides, "training.regroup=false")

    is_packed = "training.packing=true" in overrides
    assert way in regrouped.performance.batching
    assert largest_difference(regrouped.model, plain.model) < 1e-4
    for ours, theirs in zip(logs_of(regrouped), logs_of(plain), strict=True):
        assert ours.keys() == theirs.keys()
        if is_packed:  # whose padding TRL counts as tokens
            assert 0 < ours.pop("num_tokens") <= theirs["num_tokens"]
        for name in {"loss", "grad_norm", "num_tokens", "rewards/margins"} & ours.keys():
            assert ours[name] == pytest.approx(theirs[name], rel=1e-3, abs=1e-5), name
    if not is_packed:
        assert regrouped.performance.real_token_share > plain.performance.real_token_share + 0.05


@FULL
def test_an_epochs_last_step_does_not_depend_on_the_micro_batch(project, train, steady_model):
    uneven_rows.write("rows.jsonl", "sft", 33)  # which leaves one row for two ranks
    project.sft(steady_model, SETTINGS)
    large = train("deepspeed=zero3")
    small = train("training.per_device_train_batch_size=1", "resources.gpus=1")
    assert largest_difference(large.model, small.model) < 1e-4
    tokens = [log["num_tokens"] for log in logs_of(large)]
    assert tokens[5] == 2 * tokens[2]


@FULL
@pytest.mark.parametrize("overrides", [[], ["deepspeed=zero3", "data.streaming=true"]])
def test_a_regrouped_run_with_dropout_resumes_exactly_in_a_later_epoch(project, train, tiny_model, overrides):
    uneven_rows.write("rows.jsonl", "sft", 40)
    project.sft(tiny_model, SETTINGS)
    first = train("training.save_steps=4", *overrides)
    shutil.copytree(first.model, "uninterrupted")
    again = project.finish(jobctl.resume(first.id, from_step=4)[0])
    assert again.attempts[-1].resumed_from_step == 4
    assert largest_difference(again.model, "uninterrupted") == 0


@FULL
def test_a_run_saved_with_the_trainers_own_batches_goes_on_with_the_right_rows(project, train, steady_model):
    uneven_rows.write("rows.jsonl", "sft", 48)
    project.sft(steady_model, SETTINGS)
    first = train("training.save_steps=4", "training.regroup=false", "training.max_steps=8", "training.data_seed=5")
    shutil.copytree(first.model, "uninterrupted")
    again = project.finish(jobctl.resume(first.id, ["training.regroup=true"], from_step=4)[0])
    assert "without padding" in again.performance.batching
    assert largest_difference(again.model, "uninterrupted") < 1e-4


@FULL
@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        (["model={name: experts.json, from_scratch: true}"], "a mixture of experts"),
        (["trainer.collator=own.py:collate"], "the run has its own collator"),
        (["task=dpo", "training.loss_type=[aot]", "data.train=pairs.jsonl"], "the aot loss"),
        (["training.neftune_noise_alpha=5"], "NEFTune"),
    ],
)
def test_batches_that_matter_to_the_loss_are_left_alone(project, train, steady_model, overrides, reason):
    uneven_rows.write("rows.jsonl", "sft", 16)
    uneven_rows.write("pairs.jsonl", "dpo", 16)
    config = json.loads((steady_model / "config.json").read_text())
    project.write("experts.json", json.dumps(config | {"model_type": "mixtral", "architectures": None}))
    project.write("own.py", OWN_COLLATOR)
    project.sft(steady_model, SETTINGS)
    details = train(*overrides, f"model.tokenizer_path={steady_model}", "training.max_steps=1", "resources.gpus=1")
    assert f"the batches are the trainer's own, since {reason}" in project.output(details)


OWN_COLLATOR = """
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    def collate(rows):
        return DataCollatorForLanguageModeling(0)(rows)
"""


def peak_bytes(project, details):
    return max(map(int, re.findall(r"peak of (\d+) bytes", project.output(details, all_ranks=True))))


@pytest.fixture
def on_pretend_gpu(project, steady_model):
    """A run whose memory goes mostly on its batches, with one long row in its last step."""
    shutil.copy(REPOSITORY / "tests/programs/pretend_gpu.py", ".")
    uneven_rows.write("rows.jsonl", "sft", 63, mean=40, spread=0.3)
    with open("rows.jsonl", "a") as rows:
        rows.write(json.dumps({"prompt": " The" * 100, "completion": " boat" * 100}) + "\n")
    project.sft(steady_model, SETTINGS)
    return [
        "trainer.callbacks=pretend_gpu.py:PretendGpu",
        "training={max_steps: 2, global_batch_size: 32, per_device_train_batch_size: 16}",
        "training.train_sampling_strategy=sequential",
        "training.gradient_checkpointing=false",
    ]


@FULL
@pytest.mark.parametrize("deepspeed", ["none", "zero2", "zero3"])
def test_a_run_out_of_memory_finishes_unaided_and_the_next_starts_from_what_fitted(
    project, train, on_pretend_gpu, deepspeed
):
    overrides = [*on_pretend_gpu, f"deepspeed={deepspeed}"]
    roomy = train(*overrides)
    cap = f"env.PRETEND_GPU_BYTES={0.4 * peak_bytes(project, roomy):.0f}"
    capped = train(*overrides, cap)
    *failed, last = capped.attempts
    assert 1 <= len(failed) <= 2
    assert {attempt.cause for attempt in failed} == {"gpu_oom"}
    assert last.micro_batch < 16
    assert largest_difference(capped.model, roomy.model) < 1e-4
    assert f"to fit     a micro-batch of {last.micro_batch}" in project.cli("show", capped.id).stdout

    (only,) = train(*overrides, cap, "training.learning_rate=1e-4").attempts
    assert only.micro_batch == last.micro_batch


@FULL
def test_a_run_that_cannot_fit_tries_all_that_is_left_and_fails_before_its_first_step(project, train, on_pretend_gpu):
    overrides = [*on_pretend_gpu, "resources.gpus=1", "training.per_device_train_batch_size=2"]
    details = train(*overrides, "env.PRETEND_GPU_BYTES=1200000", state="failed")
    tried = [(attempt.micro_batch, attempt.recomputes) for attempt in details.attempts]
    assert tried == [(None, False), (1, False), (1, True)]
    assert (details.cause, details.step) == ("gpu_oom", 0)


@FULL
def test_regrouping_takes_no_more_memory_than_the_users_batches(project, train, on_pretend_gpu):
    overrides = [*on_pretend_gpu, "training.per_device_train_batch_size=4"]
    plain = peak_bytes(project, train(*overrides, "training.regroup=false"))
    assert peak_bytes(project, train(*overrides)) <= plain
    assert peak_bytes(project, train(*overrides, "model.attn_implementation=eager")) <= peak_bytes(
        project, train(*overrides, "model.attn_implementation=eager", "training.regroup=false")
    )
