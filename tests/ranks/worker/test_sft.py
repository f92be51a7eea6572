"""Real TRL and DeepSpeed, on the local backend."""

import hashlib
import json
import subprocess
import sys
from pathlib import Path

import pytest
from weights import completion_loss, largest_difference

import jobctl

TEMPLATE = (
    "{% if tools and 'tool_calls' not in messages[-1] or 'tool_calls' in messages[-1] and not tools %}"
    "{{ raise_exception('a key was lost or made up') }}{% endif %}"
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ m.tool_calls | default([]) | tojson }}{% endfor %}"
    "{{ eos_token }}"
)


@pytest.mark.full
@pytest.mark.parametrize("preset", ["zero3", "none"])
def test_evaluation_inside_the_job_is_reported_alike_and_saving_by_epoch_keeps_the_best(
    project, train, tiny_model, preset
):
    settings = """
        training: {learning_rate: 3e-3, num_train_epochs: 3, per_device_train_batch_size: 16, save_strategy: epoch,
                   save_total_limit: 1, load_best_model_at_end: true, metric_for_best_model: eval_other_loss}
        data: {eval: {valid: data/valid.jsonl, other: other.jsonl}}
        evaluation: {slurm_eval: false}
        resources: {gpus_per_node: 2}
    """
    project.sft(tiny_model, settings)
    project.write("other.jsonl", json.dumps({"prompt": "7", "completion": "#~#~#~#~#~#~#~#~#~#~#~#~"}))
    details = train(f"deepspeed={preset}")

    assert [(evaluation.step, evaluation.state) for evaluation in details.evaluations] == [
        (step, "completed") for step in (6, 12, 18)
    ]
    assert details.evaluations[-1].metrics["valid/loss"] == pytest.approx(
        completion_loss(details.checkpoints[-1].path, "data/valid.jsonl"), abs=1e-5
    )
    assert details.best.step == 6  # the other set only gets worse
    assert [checkpoint.step for checkpoint in details.checkpoints] == [6, 18]
    assert details.model == details.best.path
    assert details.gpu_hours.eval == 0 < details.gpu_hours_breakdown.evaluation


@pytest.mark.full
def test_dtype_tokenizer_and_chat_template_reach_evaluations_and_the_model(project, train, tiny_model):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tiny_model, model_max_length=77)
    tokenizer.save_pretrained(project.dir / "tokenizer")
    turns = [{"role": "user", "content": "The boat?"}, {"role": "assistant", "content": "It is red."}]
    with_tool = {"messages": [turns[0], turns[1] | {"tool_calls": [{"name": "look"}]}], "tools": [{"name": "look"}]}
    project.write("chat.jsonl", "\n".join(map(json.dumps, [*[{"messages": turns}] * 1100, with_tool])))
    project.write("chat.jinja", TEMPLATE)
    settings = """
        model: {dtype: bfloat16, tokenizer_path: tokenizer, chat_template: chat.jinja}
        data: {train: chat.jsonl, eval: chat.jsonl}
        training: {max_steps: 3, eval_steps: 2, learning_rate: 1e-2}
        checkpoints: {milestone_steps: 1}
    """
    project.sft(tiny_model, settings)
    details = train()

    assert [(evaluation.step, evaluation.state) for evaluation in details.evaluations] == [
        (2, "completed"),
        (3, "completed"),
    ]
    assert [(checkpoint.step, checkpoint.resumable) for checkpoint in details.checkpoints] == [
        (1, False),
        (2, False),
        (3, True),
    ]
    assert not Path(details.checkpoints[0].path, "optimizer.pt").exists()
    saved = AutoTokenizer.from_pretrained(details.model)
    assert (saved.chat_template, saved.model_max_length) == (TEMPLATE, 77)
    assert str(AutoModelForCausalLM.from_pretrained(details.model).dtype) == "torch.bfloat16"


def test_a_loss_that_is_not_a_number_fails_once_and_is_never_saved(project, train, tiny_model):
    project.sft(tiny_model, "training: {max_steps: 9, learning_rate: 1e30, max_grad_norm: 0}\ndata: {eval: null}")
    details = train(state="failed")
    assert (details.cause, len(details.attempts), details.checkpoints) == ("loss_diverged", 1, [])


@pytest.mark.full
def test_a_bad_record_deep_in_a_large_file_is_named_and_the_file_is_hashed(project, train, tiny_model):
    project.sft(tiny_model, "data: {train: large.jsonl, eval: null}")
    large = project.write("large.jsonl", (json.dumps({"text": "x" * 10_000}) + "\n") * 1001 + "{broken\n")
    details = train(state="failed")
    assert details.cause == "bad_data"
    assert "large.jsonl:1002" in details.reason
    assert [(each["sha256"], each["copied"]) for each in details.data] == [
        (hashlib.sha256(large.read_bytes()).hexdigest(), False)
    ]


@pytest.mark.full
@pytest.mark.parametrize("preset", ["zero2_offload", "zero3_offload"])
def test_offload_trains_like_a_plain_trl_script(project, train, tiny_model, preset):
    arguments = {"learning_rate": 3e-3, "max_steps": 5, "per_device_train_batch_size": 4, "save_strategy": "no"}
    project.sft(tiny_model, f"training: {json.dumps(arguments)}\ndata: {{eval: null}}\ndeepspeed: {preset}")
    plain = f"""
        import datasets, trl
        args = trl.SFTConfig("out", use_cpu=True, bf16=False, **{arguments})
        data = datasets.Dataset.from_json("data/train.jsonl", cache_dir="cache")
        trainer = trl.SFTTrainer("{tiny_model}", args, train_dataset=data)
        trainer.train()
        trainer.save_model("plain")
    """
    details = train()
    subprocess.run([sys.executable, project.write("plain.py", plain)], check=True, capture_output=True)
    assert largest_difference(details.model, "plain") < 1e-5
    assert largest_difference(details.model, tiny_model) > 1e-3


@pytest.mark.full
@pytest.mark.parametrize("streaming", [False, True])
def test_hub_data_is_loaded_by_name_and_split(project, train, tiny_model, hub, streaming):
    texts = {split: "\n".join([json.dumps({"text": f"The {split} is red."})] * 24) for split in ("train", "test")}
    hub.add("lab/colours", {f"{split}.jsonl": text for split, text in texts.items()})
    data = "{train: {name: lab/colours, fraction: 0.5}, eval: {name: lab/colours, split: test}}"
    project.sft(tiny_model, f"data: {data}\ntraining: {{num_train_epochs: 1, per_device_train_batch_size: 4}}")
    if streaming:
        details = train(
            "data.streaming=true", "data.train.fraction=1", "data.shuffle_buffer=5", "training.save_steps=4"
        )
        details = resume(project, details, from_step=4)
        assert details.step == 6
    else:
        details = train()
        assert details.step == 3
    assert details.evaluations[0].state == "completed"


RESUMABLE = """
    training: {learning_rate: 3e-3, weight_decay: 0.5, max_steps: 8, save_steps: 4, warmup_steps: 2,
               per_device_train_batch_size: 2, global_batch_size: 8}
    data: {eval: null}
"""


def resume(project, details, *overrides, **options):
    return project.finish(jobctl.resume(details.id, overrides, **options)[0])


@pytest.mark.full
@pytest.mark.parametrize("preset", ["zero2", "zero3"])
def test_resuming_on_fewer_gpus_gives_the_same_model(project, train, steady_model, preset):
    project.sft(steady_model, RESUMABLE)
    first = train(f"deepspeed={preset}", "resources.gpus=2")
    second = resume(project, first, "resources.gpus=1", from_step=4)
    assert [attempt.gpus for attempt in second.attempts] == [2, 1]
    assert second.experiment["training"]["gradient_accumulation_steps"] == 4
    assert largest_difference(second.model, Path(first.dir, "superseded/before-launch-2/checkpoint-8")) < 1e-5


@pytest.mark.full
@pytest.mark.parametrize("preset", ["none", "zero2"])
def test_a_new_learning_rate_and_max_steps_take_effect_on_a_completed_run(project, train, tiny_model, preset):
    project.sft(tiny_model, RESUMABLE)
    first = train(f"deepspeed={preset}", "training.lr_scheduler_type=constant")
    with pytest.raises(jobctl.InputError, match="nothing left to train after step 8"):
        jobctl.resume(first.id)
    with pytest.raises(jobctl.InputError, match=r"training\.global_batch_size cannot change"):
        jobctl.resume(first.id, ["training.max_steps=10", "training.global_batch_size=16"])

    (project.dir / "data/train.jsonl").unlink()
    second = resume(project, first, "training.max_steps=10", "training.learning_rate=0", "training.logging_steps=1")
    assert (second.step, second.attempts[1].resumed_from_step) == (10, 8)
    assert "step 9/10" in project.output(second)
    assert largest_difference(second.model, first.checkpoints[-1].path) == 0


@pytest.mark.full
@pytest.mark.parametrize("scheduler", [{}, {"scheduler": {"type": "WarmupLR", "params": {}}}], ids=["ours", "its own"])
def test_a_config_with_deepspeeds_own_optimizer_trains_in_bf16_and_takes_a_new_rate(
    project, train, tiny_model, scheduler
):
    optimizer = {"type": "AdamW", "params": {"lr": 3e-3, "torch_adam": True}}
    config = {"zero_optimization": {"stage": 3}, "bf16": {"enabled": True}, "optimizer": optimizer, **scheduler}
    project.write("own.json", json.dumps(config))
    project.sft(tiny_model, RESUMABLE)
    first = train("deepspeed=own.json", "training.max_steps=4")
    assert largest_difference(first.model, tiny_model) > 3e-3
    second = resume(project, first, "training.max_steps=6", "training.learning_rate=1e-12")
    assert largest_difference(second.model, first.checkpoints[-1].path) < 1e-6


@pytest.mark.full
@pytest.mark.parametrize("preset", ["none", "zero2"])
def test_a_new_run_starts_from_anothers_weights_and_optimizer(project, train, tiny_model, preset):
    import torch

    project.sft(tiny_model, RESUMABLE + f"    deepspeed: {preset}")
    first = train("name=first")
    second = train("start_from=first@4", "training.max_steps=1")
    assert (second.step, second.origin) == (1, {"start_from": {"run": first.id, "step": 4}})
    # Its own warm-up starts at a rate of 0, so its one step leaves the weights as they came.
    assert largest_difference(second.model, first.checkpoints[0].path) == 0
    optimizer = torch.load(next(Path(second.checkpoints[0].path).rglob("*optim*.pt")), weights_only=False)
    if preset == "zero2":
        optimizer = optimizer["optimizer_state_dict"]["base_optimizer_state"]
    assert int(optimizer["state"][0]["step"]) == 5
