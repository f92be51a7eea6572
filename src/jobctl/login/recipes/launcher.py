"""What the launcher decided: the number of ranks, and so the batch, and the sharding and precision."""

import re
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, Field

from jobctl.core.errors import InputError, Problem, suggest
from jobctl.core.store.files import Json
from jobctl.login.config.compose import absolute
from jobctl.login.config.values import AnyValue, Count, Listed, Number, PassedOn, one_of
from jobctl.login.recipes.draft import Draft
from jobctl.login.recipes.ledger import Ledger, Place
from jobctl.login.recipes.origin import OPEN_R1

_PLUMBING = (
    "compute_environment", "debug", "downcast_bf16", "enable_cpu_affinity", "gpu_ids", "machine_rank",
    "main_process_ip", "main_process_port", "main_training_function", "rdzv_backend", "same_network", "tpu_env",
    "tpu_use_cluster", "tpu_use_sudo",
)  # fmt: skip
_DEEPSPEED_PLUMBING = (
    "deepspeed_multinode_launcher", "deepspeed_hostfile", "deepspeed_exclusion_filter", "deepspeed_inclusion_filter",
)  # fmt: skip
# The stage, and the devices for the optimizer and for the weights, of each preset that offloads.
_OFFLOAD_PRESETS = {(1, "cpu", "none"), (2, "cpu", "none"), (3, "cpu", "cpu")}
# The trainer's arguments that a section of DeepSpeed's config replaces.
_REPLACED_BY_SECTION = {"optimizer": ["optim"], "scheduler": ["lr_scheduler_type", "lr_scheduler_kwargs"]}
_FSDP_STRATEGIES = ("full_shard", "shard_grad_op", "hybrid_shard", "hybrid_shard_zero2", "no_shard")
_QUANTIZED = "jobctl does not shard quantized weights, so each GPU holds them all"
_DEFAULT_BATCH_SIZE = 8  # the trainer's
_HALF_PRECISIONS = ("bf16", "fp16")
_NODES_IN_COMMENT = re.compile(rb"^\s*#.*?\b(\d+) nodes?\b", re.MULTILINE | re.IGNORECASE)


class _NamedFile(NamedTuple):
    name: str
    named_at: str


def convert(draft: Draft, accelerate_file: str | None, deepspeed_file: str | None) -> None:
    accelerate = _accelerate_config(draft, accelerate_file)
    kind = accelerate.take(
        "distributed_type", "resources", Annotated[str, one_of("NO", "MULTI_GPU", "MULTI_CPU", "DEEPSPEED", "FSDP")]
    )
    plugin = Ledger.empty()  # accelerate's section for DeepSpeed
    if kind == "DEEPSPEED":
        plugin = accelerate.within("deepspeed_config")
    deepspeed = _deepspeed_config(draft, plugin, deepspeed_file)
    if deepspeed is not None:
        _yield_to_deepspeed(draft, deepspeed, accelerate, plugin)
    elif kind == "DEEPSPEED":
        _convert_zero(draft, plugin)
    elif kind == "FSDP" or draft.recipe.get("fsdp", Annotated[Listed[str], AfterValidator(_fsdp_words)]):
        _convert_fsdp(draft, accelerate)
    if kind in ("DEEPSPEED", "FSDP"):
        accelerate.carried("distributed_type", "deepspeed" if draft.get("deepspeed") else "accelerate")

    if deepspeed is None:
        deepspeed = Ledger.empty()
    ranks = _convert_ranks(draft, accelerate, kind)
    _convert_batch(draft, ranks, plugin, deepspeed)
    _convert_precision(draft, accelerate, deepspeed)
    max_grad_norm = _agreed_value(draft, "max_grad_norm", Number, Place(plugin, "gradient_clipping"))
    if max_grad_norm is not None:
        draft.set("training.max_grad_norm", max_grad_norm)
    for key in _PLUMBING:
        accelerate.unneeded(key, "jobctl starts the ranks")
    if accelerate.get("use_cpu", bool):
        accelerate.lost("use_cpu", "set device: cpu in the cluster profile")
    else:
        accelerate.unneeded("use_cpu", "it is off")


def _named_file(option: str, option_value: str | None, *places: Place) -> _NamedFile | None:
    """The file that the option or the first of the places names. An option counts over the recipe, as in TRL."""
    file = None
    if option_value:
        file = _NamedFile(option_value, option)
    for ledger, key in places:
        if file and key in ledger:
            ledger.changed(key, None, f"{file.name} is used instead")
            continue
        name = ledger.take(key, option.removeprefix("--"))
        if name:
            file = _NamedFile(name, ledger.where(key))
    return file


def _accelerate_config(draft: Draft, option_value: str | None) -> Ledger:
    recipe = draft.recipe
    named = _named_file("--accelerate", option_value, Place(recipe, "accelerate_config"), Place(recipe, "config_file"))
    if named is None:
        return Ledger.empty()
    trls_configs = {}
    if draft.installed.trl:
        trls_configs = {path.stem: path for path in draft.installed.trl.glob("accelerate_configs/*.yaml")}
    file = draft.find(named.name) or trls_configs.get(named.name)
    if file is None:
        remedy = "check the path"
        if trls_configs:
            remedy += f"; or, of TRL's own, {suggest(named.name, trls_configs)}"
        raise InputError(Problem(named.named_at, f"there is no accelerate config {named.name}", remedy))
    config = draft.open(file, named.named_at)
    if "distributed_type" not in config:
        remedy = "name the file that `accelerate launch --config_file` took; DeepSpeed's own goes after --deepspeed"
        raise InputError(Problem(config.where(), "this is no accelerate config: it lacks distributed_type", remedy))
    return config


def _deepspeed_config(draft: Draft, plugin: Ledger, option_value: str | None) -> Ledger | None:
    """DeepSpeed's own config, which the recipe holds or a file does."""
    recipe = draft.recipe
    node = recipe.node("deepspeed")
    if node and isinstance(node.value, dict) and not option_value:
        draft.carry("deepspeed", "deepspeed", PassedOn)
        return recipe.within("deepspeed")
    named = _named_file("--deepspeed", option_value, Place(recipe, "deepspeed"), Place(plugin, "deepspeed_config_file"))
    if named is None:
        return None
    file = draft.find(named.name) or absolute(named.name, Path.cwd())
    config = draft.open(file, named.named_at)
    if "distributed_type" in config:
        raise InputError(Problem(config.where(), "this is an accelerate config", "pass it as --accelerate"))
    draft.set("deepspeed", draft.relative(file))
    for key in config.open_keys():
        config.carried(key, "deepspeed")
    return config


def _yield_to_deepspeed(draft: Draft, deepspeed: Ledger, accelerate: Ledger, plugin: Ledger) -> None:
    for key in plugin.open_keys():
        plugin.unneeded(key, "the DeepSpeed config says that itself")
    if "fsdp_config" in accelerate:
        accelerate.lost("fsdp_config", "DeepSpeed is used instead")
    stage = deepspeed.node("zero_optimization", "stage")
    if draft.get("model.quantization") and stage and stage.text == "3":
        deepspeed.refuse("zero_optimization", "has stage 3, but jobctl does not shard quantized weights", "set stage 2")
    # The trainer lets these win without a word, where jobctl would refuse the pair.
    for section, keys in _REPLACED_BY_SECTION.items():
        if section in deepspeed:
            for key in keys:
                draft.recipe.changed(key, None, f"the DeepSpeed config's {section} counts instead, as it did there")


def _convert_zero(draft: Draft, plugin: Ledger) -> None:
    stage = plugin.take("zero_stage", "deepspeed", Annotated[int, Field(ge=0, le=3)], 2)
    devices = Annotated[str, one_of("none", "cpu", "nvme")]
    optimizer_device = plugin.take("offload_optimizer_device", "deepspeed", devices, "none")
    weights_device = plugin.take("offload_param_device", "deepspeed", devices, "none")
    if stage == 3 and draft.get("model.quantization"):
        stage = 2
        plugin.changed("zero_stage", "deepspeed", f"it is 2: {_QUANTIZED}")
    if stage < 3 and weights_device != "none":
        weights_device = "none"
        plugin.unneeded("offload_param_device", "only ZeRO-3 offloads weights")

    if stage and optimizer_device == weights_device == "none":
        draft.set("deepspeed", f"zero{stage}")
    elif (stage, optimizer_device, weights_device) in _OFFLOAD_PRESETS:
        draft.set("deepspeed", f"zero{stage}_offload")
    else:
        section = {
            "zero_stage": stage,
            "offload_optimizer_device": optimizer_device,
            "offload_param_device": weights_device,
        }
        for key in ("offload_optimizer_nvme_path", "offload_param_nvme_path"):
            if key in plugin:
                section[key] = plugin.take(key, "accelerate")
        draft.set("accelerate", {"distributed_type": "DEEPSPEED", "deepspeed_config": section})
    for key in ("zero3_init_flag", "zero3_save_16bit_model"):
        plugin.unneeded(key, "under ZeRO-3, jobctl always loads weights in shards and saves them whole")
    for key in _DEEPSPEED_PLUMBING:
        plugin.unneeded(key, "jobctl starts the ranks")


def _fsdp_words(texts: list[str]) -> list[str]:
    """The trainer's `fsdp` is true, or words such as "full_shard auto_wrap"."""
    words = " ".join(texts).lower().split()
    return [word for word in words if word != "false"]


def _convert_fsdp(draft: Draft, accelerate: Ledger) -> None:
    recipe = draft.recipe
    if draft.get("model.quantization"):
        draft.set("deepspeed", "zero2")
        for ledger, key in ((accelerate, "fsdp_config"), (recipe, "fsdp"), (recipe, "fsdp_config")):
            ledger.changed(key, "deepspeed", f"ZeRO-2 stands in for FSDP: {_QUANTIZED}")
        return

    section: Json = accelerate.take("fsdp_config", "accelerate.fsdp_config", PassedOn, {})
    for word in recipe.take("fsdp", "accelerate.fsdp_config", Annotated[Listed[str], AfterValidator(_fsdp_words)], []):
        if word in _FSDP_STRATEGIES:
            section["fsdp_sharding_strategy"] = word.upper()
        elif word == "offload":
            section["fsdp_offload_params"] = True
    trainers_config = _trainers_fsdp_config(draft)
    for key in trainers_config.open_keys():
        name = "fsdp_" + key.removeprefix("fsdp_").replace("cpu_offload", "offload_params")
        section[name] = trainers_config.take(key, f"accelerate.fsdp_config.{name}", AnyValue)
    if section.pop("fsdp_state_dict_type", "FULL_STATE_DICT") != "FULL_STATE_DICT":
        draft.notes.append("FSDP saves a full state dict, since the trainer saves no model from a sharded one")
    draft.set("accelerate", {"distributed_type": "FSDP", "fsdp_config": section})


def _trainers_fsdp_config(draft: Draft) -> Ledger:
    """The recipe's `fsdp_config`, which is a mapping or the name of a file."""
    recipe = draft.recipe
    node = recipe.node("fsdp_config")
    if node is None:
        return Ledger.empty()
    if not node.text:
        return recipe.within("fsdp_config")
    recipe.carried("fsdp_config", "accelerate.fsdp_config")
    file = draft.find(node.text) or absolute(node.text, Path.cwd())
    return draft.open(file, recipe.where("fsdp_config"))


def _convert_ranks(draft: Draft, accelerate: Ledger, kind: str | None) -> int | None:
    """Sets the nodes and GPUs, and returns the number of ranks if anything states it."""
    recipe = draft.recipe
    # The recipe's own keys are the launcher's options, and so count over its file.
    node_places = [Place(recipe, "nnodes"), Place(recipe, "num_machines"), Place(accelerate, "num_machines")]
    rank_places = [Place(recipe, "num_processes"), Place(recipe, "nproc_per_node"), Place(accelerate, "num_processes")]
    nodes = _take_first_count("resources.nodes", node_places) or 1
    ranks = _take_first_count("resources.gpus", rank_places)
    if "num_processes" not in recipe:
        if "nproc_per_node" in recipe:
            if ranks:
                ranks *= nodes
        elif kind == "NO":
            ranks = 1
            accelerate.unneeded("num_processes", "distributed_type: NO starts one process")
        _note_nodes_in_comment(draft, nodes)
    if ranks is not None and ranks % nodes:
        ledger, key = next(place for place in rank_places if place.is_set)
        ledger.refuse(key, f"is {ranks}, which {nodes} machines cannot share", "give the total over all machines")
    if nodes > 1:
        draft.set("resources.nodes", nodes)
    if ranks is not None:
        draft.set("resources.gpus", ranks)
    return ranks


def _take_first_count(to: str, places: list[Place]) -> int | None:
    stated = [place for place in places if place.is_set]
    if not stated:
        return None
    first, *overruled = stated
    for ledger, key in overruled:
        ledger.unneeded(key, f"{first.key} at {first.where} counts instead")
    count: int | None = first.ledger.take(first.key, to, Count)
    return count


def _note_nodes_in_comment(draft: Draft, nodes: int) -> None:
    comment = _NODES_IN_COMMENT.search(draft.file.read_bytes())
    if comment and int(comment[1]) != nodes:
        draft.notes.append(
            f"a comment in the recipe speaks of {int(comment[1])} nodes; if so, pass all their GPUs as --num-processes"
        )


def _agreed_value(draft: Draft, key: str, kind: Any, *others: Place) -> Any:
    """A value that the recipe and DeepSpeed's settings may both state. The trainer refuses two that differ."""
    to = f"training.{key}"
    agreed = draft.recipe.take(key, to, kind)
    stated_at = draft.recipe.where(key)
    for ledger, name in others:
        node = ledger.node(name)
        if node and node.text == "auto":
            ledger.carried(name, to)
            continue
        value = ledger.take(name, to, kind)
        if value is None:
            continue
        if agreed is not None and agreed != value:
            ledger.refuse(name, f"is {value}, but {key} is {agreed} at {stated_at}", 'make them equal, or write "auto"')
        agreed = value
        stated_at = ledger.where(name)
    return agreed


def _convert_batch(draft: Draft, ranks: int | None, plugin: Ledger, deepspeed: Ledger) -> None:
    size_key = "per_device_train_batch_size"
    steps_key = "gradient_accumulation_steps"
    size_places = [Place(draft.recipe, "per_gpu_train_batch_size"), Place(deepspeed, "train_micro_batch_size_per_gpu")]
    batch_size = _agreed_value(draft, size_key, Count, *size_places) or _DEFAULT_BATCH_SIZE
    steps_places = [Place(plugin, steps_key), Place(deepspeed, steps_key)]
    accumulation = _agreed_value(draft, steps_key, Count, *steps_places) or 1
    draft.set(f"training.{size_key}", batch_size)
    if ranks is None:
        draft.set(f"training.{steps_key}", accumulation)
        draft.notes.append(
            f"the global batch is {batch_size * accumulation} for each GPU, and nothing says how many "
            "the recipe was meant for; pass --accelerate or --num-processes to fix it"
        )
        return
    # The accumulation is left to be derived, so that another number of GPUs keeps the batch.
    draft.set("training.global_batch_size", batch_size * accumulation * ranks)
    draft.recipe.carried(steps_key, "training.global_batch_size")


def _convert_precision(draft: Draft, accelerate: Ledger, deepspeed: Ledger) -> None:
    """Sets bf16 or fp16 in every case, since jobctl's default depends on the GPU."""
    recipe = draft.recipe
    switches = {name: _precision_switch(recipe, deepspeed, name) for name in _HALF_PRECISIONS}
    if all(switches.values()):
        recipe.refuse("fp16", "and bf16 are both on", "choose one")
    precisions = Annotated[str, one_of("no", "bf16", "fp16", "fp8")]
    launchers_choice = recipe.get("mixed_precision", precisions) or accelerate.get("mixed_precision", precisions)
    defaults_to_bf16 = switches["bf16"] is None and draft.project != OPEN_R1 and "dataset_mixer" not in recipe
    if switches["bf16"]:
        precision = "bf16"
    elif switches["fp16"]:
        precision = "fp16"
    elif defaults_to_bf16:
        precision = "bf16"
    else:
        precision = launchers_choice

    key = "fp16" if precision == "fp16" else "bf16"
    is_on = precision in _HALF_PRECISIONS
    is_launchers = precision is not None and precision == launchers_choice
    if key in recipe or switches[key] is not None or is_launchers:
        draft.set(f"training.{key}", is_on)
    else:
        draft.add(f"training.{key}", is_on, "the recipe's default; jobctl would choose by the GPU")
    for ledger in (accelerate, recipe):
        stated = ledger.get("mixed_precision")
        if stated == "fp8":
            ledger.lost("mixed_precision", "jobctl has no fp8")
        elif stated == precision:
            ledger.carried("mixed_precision", f"training.{key}")
        else:
            ledger.unneeded("mixed_precision", f"the trainer's {key} counts instead, as it did there")


def _precision_switch(recipe: Ledger, deepspeed: Ledger, name: str) -> bool | None:
    """Whether bf16 or fp16 is on, by the recipe or else by DeepSpeed's config. None if neither says."""
    is_on: bool | None = recipe.take(name, f"training.{name}", bool)
    enabled = deepspeed.node(name, "enabled")
    if is_on is None and enabled and enabled.text in ("true", "false"):
        return enabled.text == "true"
    return is_on
