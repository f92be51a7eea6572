import subprocess
import sys

import pytest
import yaml
from project import REPOSITORY

from jobctl.cli import estimates
from jobctl.login.estimate import gpus
from jobctl.login.estimate.run import NoEstimate

GIB = 2**30
LLAMA_2_7B = 6_738_415_616


def bytes_per_weight(result):
    return [round(result["gpu_memory_parts_gib"][part] * GIB / LLAMA_2_7B, 1) for part in ("weights", "optimizer")]


def test_published_runs_meet_their_targets():
    done = subprocess.run([sys.executable, REPOSITORY / "benchmarks/estimates.py", "published"], capture_output=True)
    assert done.returncode == 0, done.stdout.decode() + done.stderr.decode()


@pytest.mark.parametrize(
    ("preset", "weights", "optimizer", "saved"),
    [("none", 4, 8, 12), ("zero1", 2, 1.5, 16), ("zero2_offload", 2, 0, 16), ("zero3", 0.3, 1.5, 14)],
)
def test_bytes_for_each_weight_follow_the_sharding(estimate, preset, weights, optimizer, saved):
    result = estimate(f"deepspeed={preset}")
    assert bytes_per_weight(result) == [weights, optimizer]
    assert result["checkpoint_gib"] * GIB == pytest.approx(saved * LLAMA_2_7B)
    assert result["gpu_memory_gib"] == pytest.approx(sum(result["gpu_memory_parts_gib"].values()))


@pytest.mark.parametrize(
    "change",
    [
        "deepspeed=zero3",
        "deepspeed=zero2_offload",
        "model.lora.r=8",
        "training.optim=adamw_bnb_8bit",
        "training.per_device_train_batch_size=1",
        "training.gradient_checkpointing=true",
        "training.activation_checkpointing=true",
        "model.attn_implementation=flash_attention_2",
    ],
)
def test_each_way_to_save_memory_saves_some(estimate, change):
    plain = ["deepspeed=zero2"]
    if "checkpointing" not in change:
        plain.append("training.gradient_checkpointing=false")
    before = estimate("deepspeed=zero2", "training.gradient_checkpointing=false")
    assert estimate(*plain, change)["gpu_memory_gib"] < before["gpu_memory_gib"] - 0.01


def test_offload_moves_memory_to_the_host_and_costs_time(estimate):
    plain, offloaded = (estimate(f"deepspeed={name}", "resources.memory=100G") for name in ("zero3", "zero3_offload"))
    assert offloaded["host_memory_gib"] > 18 * LLAMA_2_7B / GIB > plain["host_memory_gib"]
    assert offloaded["step_s"] > 2 * plain["step_s"]
    assert "resources.memory" in offloaded["warnings"][0]
    assert not plain["warnings"]


def test_dpo_holds_a_reference_unless_the_model_can_be_its_own(estimate, project):
    project.write("pairs.jsonl", '{"prompt": "a", "chosen": "b", "rejected": "c"}\n')

    def reference(*overrides):
        result = estimate("task=dpo", "data.train=pairs.jsonl", "deepspeed=zero2", *overrides)
        return result["gpu_memory_parts_gib"]["reference"] * GIB

    assert reference() == pytest.approx(2 * LLAMA_2_7B)
    assert reference("deepspeed=zero3") == pytest.approx(2 * LLAMA_2_7B / 8)
    assert reference("model.lora.r=8") == reference("training.precompute_ref_log_probs=true") == 0


def test_users_own_loss_is_handed_the_whole_logits(estimate):
    plain = ("model.lora.r=8", "training.max_length=512")
    logits_gib = estimate(*plain, "trainer.loss=own:loss")["gpu_memory_parts_gib"]["logits"]
    assert logits_gib > 4 * estimate(*plain)["gpu_memory_parts_gib"]["logits"]
    assert logits_gib == pytest.approx(3 * 4 * (4 * 512) * 32000 / GIB)


def test_experts_all_take_memory_but_only_the_chosen_take_time(estimate):
    dense, sparse = (estimate("model.lora.r=8", model=name) for name in ("mistral-7b", "mixtral-8x7b"))
    assert sparse["gpu_memory_parts_gib"]["weights"] > 6 * dense["gpu_memory_parts_gib"]["weights"]
    assert 1.5 < sparse["step_s"] / dense["step_s"] < 3


def test_grpo_counts_its_generations(estimate, project):
    project.write("prompts.jsonl", '{"prompt": "Why?"}\n' * 100)
    grpo = ("task=grpo", "data.train=prompts.jsonl", "rewards=[think_format]", "model.lora.r=8")
    plain = estimate(*grpo)
    longer = estimate(*grpo, "training.max_completion_length=2048")
    with_vllm = estimate(*grpo, "training.use_vllm=true")
    assert plain["steps"] == 100 * 8 // 32
    assert longer["step_s"] > 3 * plain["step_s"] > 3 * with_vllm["step_s"]
    assert with_vllm["gpu_memory_parts_gib"]["generation"] == pytest.approx(0.3 * with_vllm["gpu_capacity_gib"])


@pytest.mark.parametrize(
    ("overrides", "steps"),
    [
        ([], 32),
        (["training.num_train_epochs=2.5"], 80),
        (["training.max_steps=7"], 7),
        (["training.global_batch_size=128"], 8),
        (["data.holdout=0.5"], 16),
        (["data.train={name: rows.jsonl, fraction: 0.25}"], 8),
        (["training.packing=true", "training.max_length=2000"], 8),
        (["task=pretrain", "training.max_length=100"], 157),
        (["data.train=[{name: rows.jsonl, weight: 3}, {name: rows.jsonl, weight: 1}]"], 125),
    ],
)
def test_steps_follow_the_data_and_the_batch(estimate, overrides, steps):
    assert estimate(*overrides)["steps"] == steps


def test_disk_counts_the_checkpoints_that_are_kept(estimate):
    def kept(*overrides):
        result = estimate("training.max_steps=100", "training.save_steps=10", "recovery.save_every=off", *overrides)
        return result["disk_gib"] / result["checkpoint_gib"]

    assert kept() == pytest.approx(10)
    assert kept("training.save_total_limit=2") == pytest.approx(3)
    assert kept("training.save_total_limit=2", "data.holdout=0.1") == pytest.approx(4)
    assert kept("training.save_total_limit=2", "checkpoints.milestone_steps=25") == pytest.approx(3 + 4 / 3)


def test_gpu_hours_cover_evaluation_jobs_and_whole_nodes(estimate):
    alone = estimate("resources.gpus=2")
    assert alone["gpu_hours"]["expected"] == pytest.approx(2 * alone["wall_time_s"]["expected"] / 3600)
    assert 2 < alone["gpu_hours"]["high"] / alone["gpu_hours"]["low"] <= 3
    evaluated = estimate("resources.gpus=2", "data.eval=rows.jsonl", "evaluation.slurm_eval=true")
    assert evaluated["wall_time_s"] == alone["wall_time_s"]
    assert evaluated["gpu_hours"]["expected"] > alone["gpu_hours"]["expected"]
    whole = estimate("resources.gpus=2", profile="whole_nodes: true\nresources: {gpus_per_node: 8}")
    assert whole["gpu_hours"]["expected"] == pytest.approx(4 * alone["gpu_hours"]["expected"])


def test_slow_network_slows_only_runs_on_several_nodes(estimate):
    def slowdown(per_node):
        shape = ("deepspeed=zero3", f"resources.gpus_per_node={per_node}")
        return estimate(*shape, profile="network_gbit: 10")["step_s"] / estimate(*shape)["step_s"]

    assert slowdown(8) == 1
    assert slowdown(4) > 5


@pytest.mark.parametrize(
    ("names", "known"),
    [
        (["a100_80gb"], "a100-80"),
        (["NVIDIA A100-SXM4-40GB"], "a100-40"),
        (["v100", "v100-32g"], "v100-32"),
        (["NVIDIA H100 80GB HBM3"], "h100"),
        (["gpu_h200"], "h200"),
        (["a100"], "a100"),
        *(([name], None) for name in ("gh200", "a100_3g.40gb", "rtx_a1000", "l40s", "a100|h100")),
    ],
)
def test_gpu_is_told_from_a_sites_names(names, known):
    assert getattr(gpus.named(*names), "name", None) == known


def test_a100_of_unknown_size_gets_a_verdict_only_where_both_sizes_agree(estimate):
    def fits(*overrides):
        return estimate("resources.gpu_type=a100", *overrides)["fits"]

    between = ("deepspeed=zero2", "resources.gpus=4")
    assert (fits("deepspeed=zero3"), fits(*between), fits()) == (True, None, False)
    assert fits(*between, "resources.constraint=a100_80") is True


def test_unknown_gpu_has_memory_but_no_verdict_or_time_until_the_profile_describes_it(estimate):
    result = estimate("resources.gpu_type=l40s", "deepspeed=zero3")
    assert result["gpu_memory_gib"] == estimate("deepspeed=zero3")["gpu_memory_gib"]
    assert [result[key] for key in ("fits", "wall_time_s", "gpu_hours", "remedy")] == [None] * 4
    sized = estimate("resources.gpu_type=l40s", "deepspeed=zero3", profile="gpu_types: {l40s: {memory_gib: 44}}")
    assert sized["fits"]
    assert sized["gpu_hours"] is None
    whole = estimate("resources.gpu_type=l40s", profile="gpu_types: {l40s: {memory_gib: 44, tflops: 362}}")
    assert whole["fits"] is False
    assert whole["gpu_hours"]


def test_data_of_unknown_size_leaves_steps_and_hours_open(estimate):
    result = estimate("data.train=org/data")
    assert [result[key] for key in ("steps", "disk_gib", "gpu_hours")] == [None] * 3
    assert result["gpu_memory_gib"] == estimate()["gpu_memory_gib"]
    assert estimate("data.train=org/data", "training.max_steps=10", "training.packing=true")["gpu_hours"]


@pytest.mark.parametrize(
    ("overrides", "model", "changed"),
    [
        ([], "llama-2-7b", {"deepspeed"}),
        (
            ["deepspeed=zero3", "training.gradient_checkpointing=false", "training.per_device_train_batch_size=64"],
            "llama-2-7b",
            {"deepspeed", "training"},
        ),
        (["resources.gpus=1", "resources.gpu_type=v100-16"], "llama-2-7b", {"deepspeed", "resources"}),
        (["deepspeed=zero3", "training.global_batch_size=1024"], "llama-2-70b", {"resources", "training"}),
        (
            [
                "model.lora.r=8",
                "model.quantization=4bit",
                "resources.gpu_type=a100-40",
                "training.per_device_train_batch_size=256",
            ],
            "qwen-14b",
            {"training"},
        ),
    ],
)
def test_remedy_fits_when_it_is_applied_and_keeps_the_batch(estimate, overrides, model, changed):
    before = estimate(*overrides, model=model)
    remedy = before["remedy"]
    after = estimate(*overrides, *remedy["overrides"], model=model)
    assert (before["fits"], after["fits"], after["remedy"], after["warnings"]) == (False, True, None, [])
    assert after["gpu_memory_gib"] == pytest.approx(remedy["gpu_memory_gib"])
    assert after["gpu_hours"] == pytest.approx(remedy["gpu_hours"])
    assert after["steps"] == before["steps"]
    assert changed <= yaml.safe_load("\n".join(remedy["lines"])).keys() <= changed | {"training"}
    assert max(map(len, estimates.lines(before))) <= 80


def test_run_that_nothing_makes_fit_says_so(estimate):
    result = estimate("task=pretrain", "training.max_length=1000000", "training.max_steps=1")
    assert (result["fits"], result["remedy"]) == (False, None)
    assert "lower training.max_length" in " ".join(" ".join(estimates.lines(result)).split())


@pytest.mark.parametrize(
    ("model", "overrides", "reason"),
    [
        ({"model_type": "llama", "hidden_size": "large"}, [], "no usable hidden_size"),
        ({"model_type": "llama", "quantization_config": {"bits": 4}}, [], "quantized"),
        ({}, [], "no model_type"),
        (None, [], "could not be read"),
        ("flan-t5-xl", [], "task: sft is not for"),
        ("llama-2-7b", ["model.lora.target_modules=[nothing]"], "names none"),
        ("llama-2-7b", ["data.train=org/data", "training.max_length=null"], "lengths are not known"),
    ],
)
def test_what_is_not_known_gets_no_estimate(estimate, model, overrides, reason):
    with pytest.raises(NoEstimate, match=reason):
        estimate(*overrides, model=model)
