"""The parts of the spec that a built-in task needs, and the settings that cannot go together."""

from jobctl.core.store.files import Json
from jobctl.login.config.load import LoadedExperiment
from jobctl.login.config.readers import as_data
from jobctl.login.jobspec import batch, deepspeed, schedule

_PRECISION_OF_DTYPE = {"bfloat16": "bf16", "float16": "fp16"}
_ITERATIVE = {"rounds": 3, "generations": 4, "keep": 1}
_TRAINERS_GENERATIONS = 8


def parts(loaded: LoadedExperiment, ranks: int) -> Json:
    experiment, findings = loaded.experiment, loaded.findings
    training, config = experiment.training, loaded.inputs.deepspeed
    if config is not None and not deepspeed.is_sound(config, findings):
        config = None
    if config is not None:
        deepspeed.adopt(config, training, findings)
    _adopt_accelerate(loaded, ranks)
    _settle_precision(loaded, under_deepspeed=config is not None)
    if not any(findings.spoils("resources", key) for key in ("nodes", "gpus", "gpus_per_node")):
        batch.settle(training, ranks, findings)
    _check_model(loaded, sharded=_is_fsdp(loaded) or ((config or {}).get("zero_optimization") or {}).get("stage") == 3)
    _check_data(loaded)
    if experiment.task == "grpo":
        _check_generation_batch(loaded)
    rewards = _rewards(loaded)
    return {
        "model": as_data(experiment.model) | {"chat_template": loaded.inputs.chat_template},
        "iterative": _iterative(loaded),
        "training": schedule.for_trainer(training, findings),
        "deepspeed": None if config is None else deepspeed.completed(config, training, findings),
        "data": experiment.data.options,
        "trainer": as_data(experiment.trainer),
        "rewards": rewards,
        "publishing": _publishing(loaded),
    }


def _publishing(loaded: LoadedExperiment) -> Json | None:
    training, findings = loaded.experiment.training, loaded.findings
    if not training.get("push_to_hub"):
        return None
    if not training.get("hub_model_id"):
        findings.add(("training", "push_to_hub"), "push_to_hub needs a name on the hub", "add hub_model_id: you/model")
    if training.get("hub_strategy") not in (None, "end"):
        findings.notes.append("only the final model is pushed to the hub, whatever hub_strategy says")
    keys = {"repository": "hub_model_id", "private": "hub_private_repo", "revision": "hub_revision"}
    return {key: training.get(name) for key, name in keys.items()}


def _is_fsdp(loaded: LoadedExperiment) -> bool:
    return (loaded.inputs.accelerate or {}).get("distributed_type") == "FSDP"


def _adopt_accelerate(loaded: LoadedExperiment, ranks: int) -> None:
    config, training, findings = loaded.inputs.accelerate or {}, loaded.experiment.training, loaded.findings
    if config.get("distributed_type") not in (None, "FSDP", "DEEPSPEED", "MULTI_GPU", "MULTI_CPU", "NO"):
        cause = f"a built-in task cannot run as {config['distributed_type']}"
        findings.add(("accelerate", "distributed_type"), cause, "use task: script with launcher: accelerate")
    if (precision := config.get("mixed_precision")) is not None:
        for name in ("bf16", "fp16"):
            if training.setdefault(name, precision == name) != (precision == name):
                cause = f"training.{name} is {training[name]}, but accelerate's mixed_precision is {precision}"
                findings.add(("training", name), cause, "remove one of the two")
    if config.get("num_processes") not in (None, ranks):
        findings.notes.append(f"resources gives {ranks} ranks, which counts over accelerate's num_processes")


def _settle_precision(loaded: LoadedExperiment, *, under_deepspeed: bool) -> None:
    training, dtype, findings = loaded.experiment.training, loaded.experiment.model.dtype, loaded.findings
    if training.get("bf16") is True and training.get("fp16") is True:
        findings.add(("training", "fp16"), "bf16 and fp16 are both on", "choose one; bf16 needs an A100 or newer")
        return
    implied = _PRECISION_OF_DTYPE.get(dtype or "")
    chosen = next((name for name in ("bf16", "fp16") if training.get(name) is True), None)
    if implied and (chosen not in (None, implied) or (under_deepspeed and training.get(implied) is False)):
        cause = f"model.dtype is {dtype}, but training is set to {chosen or 'fp32'}"
        findings.add(("model", "dtype"), cause, "remove model.dtype, or make the two agree")
    elif implied == "fp16" and not under_deepspeed:
        cause = "float16 weights cannot be trained without DeepSpeed, which keeps a float32 copy of them"
        findings.add(("model", "dtype"), cause, "remove model.dtype and set training.fp16: true")
    elif implied:
        training.setdefault(implied, True)


def _check_model(loaded: LoadedExperiment, *, sharded: bool) -> None:
    model, task = loaded.experiment.model, loaded.experiment.task
    adapts = model.lora is not None
    unknown_to_unsloth = {
        "model.class": model.class_,
        "model.config": model.config,
        "model.attn_implementation": model.attn_implementation,
        "model.from_scratch": model.from_scratch,
        "training.model_init_kwargs": loaded.experiment.training.get("model_init_kwargs"),
    }
    conflicts = [
        ("merge_lora", not adapts, "there is no adapter to merge", "add model.lora, or remove it"),
        ("quantization", not adapts, "quantized weights cannot be trained", "add model.lora: {r: 16}, for QLoRA"),
        ("quantization", sharded, "quantized weights are not sharded", "use deepspeed: zero2"),
        ("from_scratch", adapts, "an adapter on random weights learns little", "remove model.lora"),
        ("unsloth", sharded, "Unsloth does not shard weights", "use deepspeed: none"),
        *(
            ("unsloth", is_set, f"Unsloth would not be given {key}", f"remove {key}, or model.unsloth")
            for key, is_set in unknown_to_unsloth.items()
        ),
        ("unsloth", task in ("seq2seq", "classification"), f"Unsloth is not for task: {task}", "remove it"),
    ]
    for key, conflicting, cause, remedy in conflicts:
        if getattr(model, key) and conflicting:
            loaded.findings.add(("model", key), f"model.{key} is set, but {cause}", remedy)


def _check_data(loaded: LoadedExperiment) -> None:
    data, task, training, findings = (
        loaded.experiment.data,
        loaded.experiment.task,
        loaded.experiment.training,
        loaded.findings,
    )
    if data.labels and task != "classification":
        findings.add(("data", "labels"), f"task: {task} does not use data.labels", "remove it")
    if data.layout and task in ("pretrain", "classification"):
        findings.add(("data", "layout"), f"task: {task} has no prompts to lay out", "remove it")
    if data.layout == "chat" and task == "seq2seq":
        findings.add(("data", "layout"), "task: seq2seq uses no chat template", "write plain or text")
    if task == "dpo" and training.get("train_sampling_strategy") in ("batch_rebalance", "group_by_length"):
        cause = "the trainer cannot sort the pairs of task: dpo by length"
        findings.add(("training", "train_sampling_strategy"), cause, "remove it")
    if data.long_rows and task == "pretrain":
        findings.add(("data", "long_rows"), "task: pretrain cuts its text into blocks, and loses none", "remove it")
    if data.long_rows and task == "grpo":
        findings.add(("data", "long_rows"), "task: grpo has no max_length", "drop long prompts in data.preprocess")
    if not (data.streaming or task == "pretrain"):
        return
    if not (isinstance(training.get("max_steps"), int) and training["max_steps"] > 0) and not training.get(
        "num_train_epochs"
    ):
        remedy = "set training.max_steps, or num_train_epochs to have the data counted first"
        findings.add(("data", "streaming") if data.streaming else ("task",), "a stream has no end", remedy)
    if task == "iterative_sft" or training.get("precompute_ref_log_probs"):
        what = "task: iterative_sft" if task == "iterative_sft" else "precompute_ref_log_probs"
        findings.add(("data", "streaming"), f"{what} needs all the rows at hand", "remove data.streaming")
    if task == "classification" and not data.labels:
        findings.add(("data", "streaming"), "a stream's labels are not known ahead", "list them as data.labels")
    if data.holdout and data.holdout >= 1:
        findings.add(("data", "holdout"), "a stream's rows are not counted", "give a share, such as 0.001")
    if training.get("dataloader_num_workers"):
        cause = "a stream is read ahead by a thread of each rank, which knows its place in it"
        findings.add(("training", "dataloader_num_workers"), cause, "remove training.dataloader_num_workers")


def _check_generation_batch(loaded: LoadedExperiment) -> None:
    training = loaded.experiment.training
    keys = (
        "global_batch_size",
        "gradient_accumulation_steps",
        "num_generations",
        "generation_batch_size",
        "steps_per_generation",
    )
    if "global_batch_size" not in training or any(
        loaded.findings.spoils("training", key) or not isinstance(training.get(key), int | None) for key in keys
    ):
        return
    total, accumulation, generations, size, steps = (training.get(key) or 0 for key in keys)
    size, generations = size or total // accumulation * (steps or accumulation), generations or _TRAINERS_GENERATIONS
    if generations < 2 or size % generations:
        cause = f"a generation batch of {size} does not split into groups of {generations} generations, two or more"
        loaded.findings.add(
            ("training", "num_generations"), cause, "make global_batch_size a multiple of num_generations"
        )


def _rewards(loaded: LoadedExperiment) -> list[Json]:
    rewards, weights = loaded.experiment.rewards, loaded.experiment.training.pop("reward_weights", None)
    if weights is not None:
        if not isinstance(weights, list) or len(weights) != len(rewards) or any("weight" in each for each in rewards):
            cause = "training.reward_weights does not give the one weight of each reward"
            loaded.findings.add(("training", "reward_weights"), cause, "set weight on each entry of rewards instead")
        else:
            for reward, weight in zip(rewards, weights, strict=True):
                reward["weight"] = weight
    return [
        {
            "name": each["name"],
            "weight": each.get("weight", 1),
            "args": {k: v for k, v in each.items() if k not in ("name", "weight")},
        }
        for each in rewards
    ]


def _iterative(loaded: LoadedExperiment) -> Json:
    """Also writes the defaults into the experiment. A round counts as an epoch."""
    if loaded.experiment.task != "iterative_sft":
        return {}
    section, training = loaded.experiment.iterative, loaded.experiment.training
    for name, default in _ITERATIVE.items():
        setattr(section, name, getattr(section, name) or default)
    if (section.keep or 0) > (section.generations or 0):
        cause = f"iterative.keep is {section.keep}, of only {section.generations} generations"
        loaded.findings.add(("iterative", "keep"), cause, "lower it, or raise iterative.generations")
    if "save_steps" not in training:
        training.setdefault("save_strategy", "epoch")
    return as_data(section)
