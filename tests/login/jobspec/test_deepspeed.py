import json

import pytest

from jobctl.core.catalog import DEEPSPEED_PRESETS

BATCH = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
OWN = {
    "bf16": {"enabled": True},
    "train_micro_batch_size_per_gpu": 2,
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-4}},
    "scheduler": {"type": "WarmupLR", "params": {}},
    "zero_optimization": {"stage": 3},
}


@pytest.fixture
def own_file(project):
    project.write("ds.json", json.dumps(OWN, indent="\t"))
    project.sft(settings="deepspeed: ds.json\nresources: {gpus: 2}")


@pytest.mark.parametrize("preset", DEEPSPEED_PRESETS)
def test_a_preset_gets_the_batch_sizes_and_precision_of_training(project, preset):
    training = "{global_batch_size: 128, per_device_train_batch_size: 4, bf16: true}"
    project.sft(settings=f"deepspeed: {preset}\ntraining: {training}\nresources: {{nodes: 2, gpus_per_node: 4}}")
    plan = project.plan()
    zero = plan.deepspeed["zero_optimization"]
    assert (zero["stage"], "offload_optimizer" in zero) == (int(preset[4]), preset.endswith("offload"))
    assert [plan.deepspeed[key] for key in BATCH] == [128, 4, 4]
    assert plan.experiment["training"]["gradient_accumulation_steps"] == 4
    assert plan.deepspeed["bf16"]["enabled"] is True


def test_what_only_the_users_file_states_is_taken_over(project, own_file):
    plan = project.plan("training.weight_decay=0.1")
    taken = {"bf16": True, "learning_rate": 1e-4, "global_batch_size": 4, "lr_scheduler_type": "constant_with_warmup"}
    assert taken.items() <= plan.experiment["training"].items()
    assert plan.deepspeed["optimizer"]["params"]["weight_decay"] == 0.1
    assert plan.deepspeed["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] is True


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("training.bf16=false", "bf16.enabled is True at ds.json:3"),
        ("training.per_device_train_batch_size=4", "is 2 at ds.json:5"),
        ("training.learning_rate=1e-5", "optimizer.params.lr is 0.0001"),
        ("training.optim=adafactor", "its own optimizer"),
        ("training.lr_scheduler_type=cosine", "remove its scheduler section"),
        ("training.fp16=true", "both on"),
        ("model.dtype=float16", "training is set to bf16"),
    ],
)
def test_a_contradiction_is_refused(project, own_file, override, words):
    (problem,) = project.problems(override)
    assert words in problem


def test_offload_does_not_swap_another_optimizer_for_cpu_adam(project):
    project.sft(settings="deepspeed: zero2_offload")
    assert "zero_force_ds_cpu_optimizer" not in project.plan().deepspeed
    assert project.plan("training.optim=adafactor").deepspeed["zero_force_ds_cpu_optimizer"] is False


def test_a_mistake_in_the_resources_of_grpo_is_reported_like_any_other(project):
    project.sft(settings="task: grpo\nrewards: [length]\ntraining: {global_batch_size: 8}")
    problems = project.problems("resources.nodes=0", check=False)
    assert any("resources.nodes cannot be 0" in problem for problem in problems)
