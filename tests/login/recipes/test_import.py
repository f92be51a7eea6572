import json
import re
import shutil

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from project import REPOSITORY

import jobctl
from jobctl.login.checks.job_python import JobPython
from jobctl.login.config.load import load
from jobctl.ranks.scores import weighing

TRL = "model_name_or_path: org/model\ndataset_name: org/rows\n"
HANDBOOK = """
    model_name_or_path: org/base
    torch_dtype: bfloat16
    chat_template: "{% for turn in messages %}\\n${{ turn.content }}\\n{% endfor %}"
    dataset_mixture:
      datasets:
        - {id: org/chats, config: long, split: train_sft, columns: [messages], weight: 0.25}
        - {id: org/maths, columns: [messages], weight: 1.0, licence: mit}
        - {id: org/unused, columns: [messages], weight: 0}
      seed: 3
      test_split_size: 200
    eval_strategy: epoch
    eval_steps: 50
    gradient_accumulation_steps: 3
    per_device_train_batch_size: 2
    learning_rate: 3e-5
    max_seq_length: 512
    output_dir: out/helper-sft
    overwrite_output_dir: true
    push_to_hub: true
    warmup_ratio: 0.05
"""
OLD_HANDBOOK = """
    model_name_or_path: org/tuned
    use_peft: true
    load_in_4bit: true
    lora_r: 4
    dataset_mixer: {org/pairs: 0.5, org/more: 1.0}
    dataset_splits: [train_prefs, test_prefs]
    preprocessing_num_workers: 2
    beta: 0.2
    bf16: true
    evaluation_strategy: steps
    eval_steps: 7
    max_prompt_length: 64
"""
OPEN_R1 = """
    model_name_or_path: org/reasoner
    dataset_name: org/sums
    dataset_prompt_column: the question
    system_prompt: Think first.
    num_generations: 4
    reward_funcs: [format, tag_count, cosine]
    reward_weights: [2, 0.5, 1]
    cosine_max_len: 99
    wandb_project: sums
    benchmarks: [aime]
"""
ZERO3 = """
    distributed_type: DEEPSPEED
    deepspeed_config: {zero_stage: 3, zero3_init_flag: true, offload_param_device: none, gradient_clipping: 0.5}
    mixed_precision: bf16
    num_machines: 2
    num_processes: 4
    rdzv_backend: static
    dynamo_config: {dynamo_backend: INDUCTOR}
"""
FSDP = """
    distributed_type: FSDP
    fsdp_config: {fsdp_sharding_strategy: FULL_SHARD, fsdp_state_dict_type: SHARDED_STATE_DICT}
    num_processes: 8
"""


@pytest.fixture
def imported(project):
    def run(recipe, *overrides, accelerate=None, **options):
        project.write("recipe.yaml", recipe)
        if accelerate:
            options["accelerate"] = project.write("launch.yaml", accelerate)
        return jobctl.import_recipe("recipe.yaml", overrides, output="exp.yaml", force=True, **options)

    return run


def fates(result):
    return {outcome.key: outcome.fate for outcome in result.keys}


def leaves(value, path=()):
    """The dotted key of each plain value, and of each empty mapping or list."""
    children = []
    if isinstance(value, dict):
        children = value.items()
    elif isinstance(value, list):
        children = enumerate(value)
    keys = []
    for key, child in children:
        keys += leaves(child, (*path, str(key)))
    return keys or [".".join(path)]


@pytest.mark.parametrize(
    ("recipe", "accelerate"),
    [(TRL, FSDP), (HANDBOOK, ZERO3), (OLD_HANDBOOK, ZERO3), (OLD_HANDBOOK, FSDP), (OPEN_R1, ZERO3)],
    ids=["trl", "handbook", "qlora-zero3", "qlora-fsdp", "open-r1"],
)
def test_every_key_is_accounted_for_once_and_the_result_passes_plan(imported, project, recipe, accelerate):
    result = imported(recipe, accelerate=accelerate)
    for file, text in (("recipe.yaml", recipe), ("launch.yaml", accelerate)):
        keys = [outcome.key for outcome in result.keys if outcome.where.startswith(file)]
        for leaf in leaves(yaml.safe_load(text)):
            assert sum(f"{leaf}.".startswith(f"{key}.") for key in keys) == 1, leaf
    written = leaves(yaml.safe_load(result.text))
    report = "\n".join(result.report())
    for outcome in result.keys:
        if outcome.fate != "carried":
            assert outcome.key in report
            assert outcome.reason in report
        if outcome.fate == "lost":
            assert outcome.key in result.text.partition("\nname:")[0]
        if outcome.to:
            assert any(f"{leaf}.".startswith(f"{outcome.to}.") for leaf in written), outcome
    project.plan()


def test_the_global_batch_is_that_of_accelerates_processes_and_outlasts_another_gpu_count(imported, project):
    result = imported(HANDBOOK, accelerate=ZERO3)
    assert result.experiment["resources"] == {"nodes": 2, "gpus": 4}
    assert result.experiment["training"]["max_grad_norm"] == 0.5
    for gpus, accumulation in ((4, 3), (2, 6)):
        training = project.plan(f"resources.gpus={gpus}", check=False).experiment["training"]
        assert (training["global_batch_size"], training["gradient_accumulation_steps"]) == (24, accumulation)


@pytest.mark.parametrize(
    ("lines", "options", "gpus"),
    [
        ("", {"accelerate": ZERO3, "num_processes": 16}, 16),
        ("num_processes: 6", {"accelerate": ZERO3}, 6),
        ("nproc_per_node: 4\nnnodes: 3", {}, 12),
        ("accelerate_config: zero2", {}, 8),
        ("", {"accelerate": "distributed_type: 'NO'\nnum_processes: 8"}, 1),
    ],
)
def test_the_ranks_are_those_that_the_launcher_would_start(imported, lines, options, gpus):
    experiment = imported(TRL + lines, **options).experiment
    assert (experiment["resources"]["gpus"], experiment["training"]["global_batch_size"]) == (gpus, 8 * gpus)


def test_no_global_batch_is_made_up_and_a_comment_that_disagrees_is_noted(imported):
    result = imported(TRL + "gradient_accumulation_steps: 2")
    assert "global_batch_size" not in result.experiment["training"]
    assert any("16 for each GPU" in note for note in result.notes)
    assert any("8 nodes" in note for note in imported("# For 8 nodes\n" + TRL, accelerate=ZERO3).notes)


def test_the_handbooks_weight_is_the_share_kept(imported):
    assert imported(HANDBOOK).experiment["data"] == {
        "train": [
            {"name": "org/chats", "config": "long", "split": "train_sft", "fraction": 0.25},
            {"name": "org/maths", "split": "train"},
        ],
        "columns": {"messages": "messages"},
        "holdout": 200,
    }


def test_trls_fraction_is_a_share_of_the_mix(imported):
    result = imported(TRL + "datasets: [{path: org/a, fraction: 0.75}, {path: org/b, fraction: 0.25}]")
    assert [(source["name"], source["weight"]) for source in result.experiment["data"]["train"]] == [
        ("org/a", 0.75),
        ("org/b", 0.25),
    ]
    assert fates(result).items() >= {"datasets.0.fraction": "changed", "dataset_name": "unneeded"}.items()


def test_the_older_handbooks_mixer_thins_only_training_splits_and_brings_its_defaults(imported):
    experiment = imported(OLD_HANDBOOK).experiment
    sources = experiment["data"]["train"] + experiment["data"]["eval"]
    assert [(source["split"], source.get("fraction")) for source in sources] == [
        ("train_prefs", 0.5),
        ("train_prefs", None),
        ("test_prefs", None),
        ("test_prefs", None),
    ]
    assert experiment["task"] == "dpo"
    assert experiment["training"].items() >= {"optim": "rmsprop", "truncation_mode": "keep_end"}.items()
    assert experiment["model"]["lora"] == {"r": 4, "lora_alpha": 32, "lora_dropout": 0.05}
    assert experiment["model"]["quantization"] == {"load_in_4bit": True, "bnb_4bit_use_double_quant": False}


def test_open_r1_keeps_its_conversation_and_the_defaults_of_its_trl(imported):
    experiment = imported(OPEN_R1).experiment
    assert experiment["data"]["preprocess"] == {"prompt": "chat(`the question`)"}
    assert experiment["data"]["system_prompt"] == "Think first."
    assert experiment["training"].items() >= {"beta": 0.04, "loss_type": "bnpo", "bf16": False}.items()
    assert experiment["env"] == {"WANDB_PROJECT": "sums"}
    assert imported(OPEN_R1, "beta=0").experiment["training"]["beta"] == 0
    assert "beta" not in imported(TRL + "reward_funcs: [think_format_reward]").experiment["training"]


def test_a_recipe_without_telling_keys_belongs_to_the_checkout_that_it_lies_in(project):
    recipe = project.write("open-r1/recipes/sft.yaml", TRL + "packing: true")
    assert jobctl.import_recipe(recipe).experiment["training"]["packing_strategy"] == "wrapped"
    assert "packing_strategy" not in jobctl.import_recipe(recipe, project="trl").experiment["training"]


def test_open_r1s_sft_does_not_train_on_its_system_prompt(imported):
    result = imported(TRL + "system_prompt: Be brief.")
    assert "system_prompt" not in result.experiment["data"]
    assert fates(result)["system_prompt"] == "unneeded"


@pytest.mark.parametrize(
    ("completion", "well_formed", "tags"),
    [
        ("<think>\na\nb\n</think>\n<answer>\n4\n</answer>", 1, 4),
        ("<think>\na\n</think>\n<answer>\n4\n</answer>\nmore", 1, 4),
        ("Well.\n<think>\na\n</think>\n<answer>\n4\n</answer>", 0, 4),
        ("<think>\n<think>\na\n</think>\n4", 0, 1),
        ("4", 0, 0),
    ],
)
def test_open_r1s_format_rewards_score_the_same_without_its_package(imported, completion, well_formed, tags):
    result = imported(OPEN_R1)
    rewards = [
        {"name": each.pop("name"), "weight": each.pop("weight"), "args": each} for each in result.experiment["rewards"]
    ]
    (total,) = weighing.totals(rewards, [{"prompt": "", "extras": "{}"}], [completion], [[]])
    assert total == 2 * well_formed + 0.5 * tags / 4
    assert fates(result).items() >= {"reward_funcs.2": "lost", "cosine_max_len": "lost"}.items()


def test_a_reward_in_the_users_module_is_found_from_the_new_file(imported, project):
    project.write("scoring.py", "def short(completions, **_): return [0] * len(completions)")
    project.write("recipe.yaml", TRL + "reward_funcs: [scoring.short, think_format_reward]\nreward_weights: [3, 1]")
    result = jobctl.import_recipe("recipe.yaml", output="jobs/exp.yaml")
    assert result.experiment["rewards"] == [
        {"name": "../scoring.py:short", "weight": 3},
        "trl.rewards:think_format_reward",
    ]
    jobctl.plan("jobs/exp.yaml")


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("learning_rate: '2e-5'\nmax_steps: 1_000\npacking: yes", {"learning_rate": 2e-5, "max_steps": 1000}),
        ("gradient_checkpointing_kwargs: {use_reentrant: no}", {"gradient_checkpointing_kwargs": {"use_reentrant": 0}}),
        ("save_strategy: no\nsave_steps: 5", {"save_strategy": "no", "save_steps": "absent"}),
        ("eval_steps: 5", {"eval_steps": "absent"}),
        ("warmup_ratio: 0.1\nwarmup_steps: 9", {"warmup_steps": 9}),
        ("max_seq_length: 7\nmax_length: 9", {"max_length": 7}),
        ("max_length: null", {"max_length": None}),
        ("packing_strategy: ffd", {"packing_strategy": "bfd"}),
        ("group_by_length: true", {"train_sampling_strategy": "group_by_length"}),
        ("", {"bf16": True}),
        ("fp16: true", {"fp16": True, "bf16": "absent"}),
        ("bf16: false\nmixed_precision: fp16", {"fp16": True}),
    ],
)
def test_arguments_mean_what_they_meant_to_the_trainer(imported, project, lines, expected):
    training = imported(TRL + lines).experiment["training"]
    assert {name: training.get(name, "absent") for name in expected} == expected
    project.plan(check=False)


def test_what_cannot_be_carried_is_listed_with_its_line_and_reason(imported, project):
    imported(TRL + "learning_rte: 1\nresume_from_checkpoint: out\nuse_liger_kernel: false\nhub_model_id: me/it")
    listed = project.cli("import", "recipe.yaml").stderr.partition("Not carried over:\n")[2]
    assert "recipe.yaml:3: learning_rte: SFTConfig has no such argument; did you mean learning_rate?" in listed
    assert "recipe.yaml:4: resume_from_checkpoint" in listed
    assert "jobctl resume" in listed
    assert "hub_model_id" not in listed


@pytest.mark.parametrize(
    ("installed", "expected", "fate"),
    [(True, ("flash_attention_2", True, "colocate"), "carried"), (False, (None, None, None), "lost")],
)
def test_a_speed_up_is_kept_where_its_package_is_installed(imported, monkeypatch, installed, expected, fate):
    monkeypatch.setattr(JobPython, "has", lambda *_: installed)
    lines = "    attn_implementation: flash_attention_2\n    use_liger_kernel: true\n    use_vllm: true"
    result = imported(OPEN_R1 + lines)
    training = result.experiment["training"]
    model = result.experiment["model"]
    kept = model.get("attn_implementation"), training.get("use_liger_kernel"), training.get("vllm_mode")
    assert kept == expected
    assert fates(result)["use_liger_kernel"] == fate


def test_a_deepspeed_file_brings_its_batch_precision_and_schedule(imported, project):
    config = {
        "zero_optimization": {"stage": 2},
        "fp16": {"enabled": True},
        "gradient_accumulation_steps": 5,
        "train_micro_batch_size_per_gpu": "auto",
        "scheduler": {"type": "WarmupLR", "params": {}},
    }
    project.write("configs/ds.json", json.dumps(config))
    result = imported(TRL + "deepspeed: configs/ds.json\nlr_scheduler_type: cosine", num_processes=2)
    assert fates(result)["lr_scheduler_type"] == "changed"
    plan = project.plan()
    assert (plan.deepspeed["train_batch_size"], plan.deepspeed["fp16"]["enabled"]) == (80, True)


def test_an_offload_that_no_preset_has_is_kept(imported, project):
    section = "{zero_stage: 3, offload_optimizer_device: nvme, offload_optimizer_nvme_path: /nvme}"
    imported(TRL, accelerate=f"distributed_type: DEEPSPEED\ndeepspeed_config: {section}")
    zero = project.plan(check=False).deepspeed["zero_optimization"]
    assert zero["offload_optimizer"] == {"device": "nvme", "nvme_path": "/nvme"}
    assert "offload_param" not in zero


@pytest.mark.parametrize(
    "names",
    [
        "train-1.jsonl train-2.jsonl my_eval.jsonl valid.jsonl contest.jsonl",
        "training/a.jsonl training/test.jsonl test_set/b.jsonl train.jsonl",
    ],
)
def test_a_folders_splits_are_the_files_that_datasets_takes(imported, project, names):
    from datasets.data_files import get_data_patterns, resolve_pattern

    for name in names.split():
        project.write(f"rows/{name}", '{"text": "a"}')
    imported("model_name_or_path: org/model\ndataset_name: rows\neval_strategy: epoch")
    inputs = load("exp.yaml").inputs
    folder = str(project.dir / "rows")
    for split, sources in (("train", inputs.train_data), ("test", inputs.eval_data[""])):
        theirs = set()
        for pattern in get_data_patterns(folder)[split]:
            try:
                theirs.update(resolve_pattern(pattern, folder))
            except FileNotFoundError:
                continue
        assert {file.path for source in sources for file in source.files} == theirs


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25)
@given(st.lists(st.sampled_from(["${name}", "$${", "$", "\n", " ", "\t", "'", "#", "é", "\r", ": ", "12"])))
def test_text_arrives_as_it_was_written(imported, project, parts):
    project.home.mkdir(exist_ok=True)
    text = "{{ a }}" + "".join(parts)
    imported(TRL + f"chat_template: {json.dumps(text)}\nrun_name: {json.dumps(text[7:])}")
    loaded = load("exp.yaml")
    assert (loaded.inputs.chat_template, loaded.experiment.training["run_name"]) == (text, text[7:])


def test_a_secrets_value_is_not_copied(imported):
    result = imported(TRL + "hub_token: tok-one\nenv: {WANDB_API_KEY: tok-two, NCCL_DEBUG: INFO, RANK: 0}")
    assert "tok-" not in repr(result)
    assert result.experiment["secrets"] == ["WANDB_API_KEY", "HF_TOKEN"]
    assert result.experiment["env"] == {"NCCL_DEBUG": "INFO"}


@pytest.mark.parametrize(
    ("recipe", "accelerate", "message"),
    [
        (TRL + "learning_rate: fast", None, "recipe.yaml:3: learning_rate must be a number"),
        (TRL + "eval_strategy: STEPS", None, "recipe.yaml:3: eval_strategy cannot be 'STEPS'\n  did you mean steps"),
        (TRL + "warmup_ratio: 10", None, "recipe.yaml:3: warmup_ratio cannot be 10"),
        (TRL + "load_in_4bit: true", None, "recipe.yaml:3: load_in_4bit is on, but .*\n  add use_peft"),
        (TRL + "beta: 0.1\noutput_dir: out/my-orpo", None, "is for ORPO.*\n.*--task"),
        (TRL + "reward_funcs: [formt]", None, "recipe.yaml:3: .*\n  did you mean format"),
        (TRL + "reward_funcs: [format]\nreward_weights: [1, 2]", None, "recipe.yaml:4: reward_weights does not"),
        (HANDBOOK.replace("0.25", "2"), None, "recipe.yaml:6: dataset_mixture.datasets.0.weight cannot be 2"),
        (TRL.replace("org/rows", "./rows"), None, "recipe.yaml:2: dataset_name names ./rows, which does not exist"),
        ("dataset_name: org/rows", None, "model_name_or_path is missing"),
        (ZERO3, None, "recipe.yaml:1: this is not a recipe, but an accelerate config"),
        (TRL, "zero_optimization: {}", "launch.yaml:1: this is no accelerate config"),
        (TRL + "max_grad_norm: 1", ZERO3, "launch.yaml:2: .*gradient_clipping is 0.5, but .* at recipe.yaml:3"),
        (TRL + "num_processes: 3", ZERO3, "recipe.yaml:3: num_processes is 3, which 2 machines cannot share"),
    ],
    ids=range(14),
)
def test_a_mistake_is_refused_at_its_line_and_nothing_is_written(imported, project, recipe, accelerate, message):
    with pytest.raises(jobctl.InputError) as caught:
        imported(recipe, accelerate=accelerate)
    assert re.search(message, str(caught.value))
    assert not (project.dir / "exp.yaml").exists()


KEYS = sorted({key for recipe in (HANDBOOK, OLD_HANDBOOK, OPEN_R1) for key in yaml.safe_load(recipe)})
KEYS += ["datasets", "env", "fsdp", "fsdp_config", "deepspeed", "model_init_kwargs", "num_processes", "a.b"]
NAMES = st.sampled_from(["datasets", "id", "path", "weight", "fraction", "data_files", "dtype", "a.b", ""])
VALUES = st.recursive(
    st.none() | st.booleans() | st.sampled_from([0, 2, 0.5, "", ".", "json", "a\nb", "format"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=2),
    max_leaves=4,
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=100)
@given(st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=3))
def test_any_recipe_is_refused_or_accounted_for(imported, project, changes):
    project.home.mkdir(exist_ok=True)  # for the cache of the trainer's arguments
    recipe = yaml.safe_load(TRL) | changes
    try:
        result = imported(json.dumps(recipe))
    except jobctl.InputError:
        return
    assert all(any(f"{key}.".startswith(f"{name}.") for key in fates(result)) for name in recipe)


def test_the_command_replaces_no_file_unless_told(project):
    shutil.copytree(REPOSITORY / "jobs/data", project.dir / "data")
    project.write("recipe.yaml", "model_name_or_path: org/model\ndataset_name: data")
    mine = project.write("jobs/exp.yaml", "mine")
    assert "--force" in project.cli("import", "recipe.yaml", "-o", mine, code=2).stderr
    assert "the recipe itself" in project.cli("import", "recipe.yaml", "-o", "recipe.yaml", "--force", code=2).stderr
    assert mine.read_text() == "mine"
    result = project.json("import", "recipe.yaml", "seed=5", "-o", mine, "--force")
    assert result["file"] == str(mine)
    assert result["experiment"] == yaml.safe_load(mine.read_text())
    assert result["experiment"]["data"]["train"] == "../data/train.jsonl"
    assert result["experiment"]["training"]["seed"] == 5
