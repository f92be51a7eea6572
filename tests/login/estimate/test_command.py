import json
import subprocess
import sys

import pytest
from project import REPOSITORY

import jobctl


@pytest.fixture
def folders(project, models):
    for name, config in (models | {"nameless": {"hidden_size": 8}}).items():
        project.write(f"{name}/config.json", json.dumps(config))


def test_table_sets_numbers_of_gpus_against_memory_time_and_hours(project, folders):
    options = ("estimate", "llama-2-70b", "--tokens", "1B", "--gpus", "8,32,64")
    text = project.cli(*options).stdout
    rows = project.json(*options)["rows"]
    assert [(row["gpus"], row["nodes"], row["fits"]) for row in rows] == [(8, 1, False), (32, 4, True), (64, 8, True)]
    assert rows[0]["gpu_hours"] is None
    assert "does not fit" in text
    assert rows[2]["wall_time_s"]["expected"] < rows[1]["wall_time_s"]["expected"]
    assert f"{rows[1]['gpu_hours']['expected']:,.0f} (" in text
    assert max(map(len, text.splitlines())) <= 80


def test_table_agrees_with_the_plan_of_the_same_run(estimate, folders):
    planned = estimate("deepspeed=zero3")
    row = jobctl.estimate_model(
        "llama-2-7b",
        gpus=[8],
        length=512,
        rows=1000,
        batch_size=4,
        global_batch_size=32,
        deepspeed="zero3",
        checkpointing=True,
    )["rows"][0]
    shared = ("gpu_memory_gib", "host_memory_gib", "checkpoint_gib", "steps")
    assert [row[key] for key in shared] == [planned[key] for key in shared]


def test_command_prints_the_figures_that_the_manual_has_for_qwen(project, folders):
    manual = (REPOSITORY / "docs/topics/estimate.md").read_text()
    options = "qwen-7b --gpus 1 --length 8192 --batch-size 1 --checkpointing --deepspeed none --lora 64"
    options += " --lora-dropout 0.05 --attention flash"
    for logits in ("", " --logits whole"):
        row = project.json("estimate", *(options + logits).split())["rows"][0]
        assert f"{row['gpu_memory_gib']:.1f} GiB" in manual


def test_qlora_fits_where_lora_needs_the_host(folders):
    def method(**options):
        return jobctl.estimate_model("qwen-14b", gpu="v100-16", gpus=[1], lora=8, length=512, **options)["rows"][0]

    assert (method()["deepspeed"], method(quantization="4bit")["deepspeed"]) == ("zero3_offload", "none")


def test_model_is_fetched_from_the_hub_and_the_gpu_taken_from_the_profile(project, models, hub):
    project.write("site.yaml", "resources: {gpu_type: big, gpus_per_node: 4}\ngpu_types: {big: {like: h200}}")
    hub.add("org/t5", {"config.json": json.dumps(models["flan-t5-xxl"])})
    result = jobctl.estimate_model("org/t5", cluster="site.yaml")
    assert (result["gpu"], result["target_length"], result["rows"][3]["nodes"]) == ("h200", 128, 2)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("nameless", {}, "no estimate: config.json has no model_type"),
        ("qwen-7b", {"logits": "hole"}, "did you mean whole"),
        ("qwen-7b", {"lora_dropout": 0.1}, "add --lora"),
        ("./nowhere", {}, "has no config.json"),
        ("org/model", {}, "HF_HUB_OFFLINE is set"),
        ("qwen-7b", {"gpu": "tpu"}, "memory_gib and tflops"),
        ("qwen-7b", {"gpus": [12]}, "not whole nodes of 8"),
        ("qwen-7b", {"gpus": [0]}, "--gpus cannot be 0"),
        ("qwen-7b", {"tokens": float("nan")}, "--tokens cannot be nan"),
        ("qwen-7b", {"deepspeed": "zero4"}, "did you mean"),
        ("qwen-7b", {"quantization": "4bit"}, "add --lora"),
        ("qwen-7b", {"task": "seq2seq"}, "leave --task out"),
        ("qwen-7b", {"task": "grpo"}, "jobctl plan"),
    ],
)
def test_bad_question_is_refused_with_a_remedy(folders, model, options, message):
    with pytest.raises(jobctl.InputError, match=message):
        jobctl.estimate_model(model, **options)


def test_estimating_loads_nothing_of_the_training_stack(folders):
    code = "import jobctl, sys; jobctl.estimate_model('qwen-7b'); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "jobctl.login.estimate.run" in loaded
    assert not {"torch", "numpy", "transformers", "pyarrow"} & set(loaded)
