"""What the launcher decided: the number of ranks, and so the batch, and the sharding and precision."""

import re
from pathlib import Path
from typing import Any

from jobctl.core.errors import InputError, Problem, suggest
from jobctl.core.store.files import Json
from jobctl.login.config import readers, values
from jobctl.login.config.compose import absolute
from jobctl.login.config.document import Node, Origin
from jobctl.login.config.findings import Findings
from jobctl.login.config.readers import boolean, one_of
from jobctl.login.recipes.draft import Draft
from jobctl.login.recipes.ledger import Ledger
from jobctl.login.recipes.origin import OPEN_R1

_PLUMBING = (
    "compute_environment debug downcast_bf16 enable_cpu_affinity gpu_ids machine_rank main_process_ip "
    "main_process_port main_training_function rdzv_backend same_network tpu_env tpu_use_cluster tpu_use_sudo"
)
_DEEPSPEED_PLUMBING = (
    "deepspeed_multinode_launcher deepspeed_hostfile deepspeed_exclusion_filter deepspeed_inclusion_filter"
)
_OFFLOADS = {(1, "cpu", "none"), (2, "cpu", "none"), (3, "cpu", "cpu")}  # those of the presets
_STRATEGIES = ("full_shard", "shard_grad_op", "hybrid_shard", "hybrid_shard_zero2", "no_shard")
_QUANTIZED = "jobctl does not shard quantized weights, so each GPU holds them all"
_TRAINERS_BATCH = 8


def convert(draft: Draft, accelerate: str | None, deepspeed: str | None) -> None:
    config = _accelerate_config(draft, accelerate)
    kinds = one_of("NO", "MULTI_GPU", "MULTI_CPU", "DEEPSPEED", "FSDP")
    kind = config.take("distributed_type", "resources", kinds)
    within = config.within("deepspeed_config") if kind == "DEEPSPEED" else _nothing()
    own = _deepspeed_file(draft, within, deepspeed)
    if own is not None:
        _yield_to_deepspeed(draft, own, config, within)
    elif kind == "DEEPSPEED":
        _zero(draft, within)
    elif kind == "FSDP" or draft.recipe.get("fsdp", _fsdp_options):
        _fsdp(draft, config)
    if kind in ("DEEPSPEED", "FSDP"):
        config.carried("distributed_type", "deepspeed" if draft.get("deepspeed") else "accelerate")
    own = own or _nothing()
    _batch(draft, _ranks(draft, config, kind), within, own)
    _precision(draft, config, own)
    if (clipping := _agreed(draft, "max_grad_norm", _number, (within, "gradient_clipping"))) is not None:
        draft.set("training.max_grad_norm", clipping)
    for key in _PLUMBING.split():
        config.unneeded(key, "jobctl starts the ranks")
    if config.get("use_cpu", boolean):
        config.lost("use_cpu", "set device: cpu in the cluster profile")
    else:
        config.unneeded("use_cpu", "it is off")


def _nothing() -> Ledger:
    return Ledger(Findings(Node({}, Origin("", Path())), [], []))


_number = readers.scalar(values.number, "a number")


def _file_named(draft: Draft, option: str, given: str | None, *places: tuple[Ledger, str]) -> tuple[str, str] | None:
    """The name and where it stands. An option counts over the recipe, as on the trainer's command line."""
    found = (given, option) if given else None
    for ledger, key in places:
        if key in ledger and found:
            ledger.changed(key, None, f"{found[0]} is used instead")
        elif name := ledger.take(key, option.removeprefix("--")):
            found = name, ledger.where(key)
    return found


def _accelerate_config(draft: Draft, given: str | None) -> Ledger:
    places = [(draft.recipe, key) for key in ("accelerate_config", "config_file")]
    if (named := _file_named(draft, "--accelerate", given, *places)) is None:
        return _nothing()
    name, where = named
    trl = draft.installed.trl
    shipped = {path.stem: path for path in trl.glob("accelerate_configs/*.yaml")} if trl else {}
    file = draft.find(name) or shipped.get(name)
    if file is None:
        remedy = f"check the path; or, of TRL's own, {suggest(name, shipped)}" if shipped else "check the path"
        raise InputError(Problem(where, f"there is no accelerate config {name}", remedy))
    config = draft.open(file, where)
    if "distributed_type" not in config:
        remedy = "name the file that `accelerate launch --config_file` took; DeepSpeed's own goes after --deepspeed"
        raise InputError(Problem(config.where(), "this is no accelerate config: it lacks distributed_type", remedy))
    return config


def _deepspeed_file(draft: Draft, within: Ledger, given: str | None) -> Ledger | None:
    recipe = draft.recipe
    if (node := recipe.node("deepspeed")) and isinstance(node.value, dict) and not given:
        draft.carry("deepspeed", "deepspeed", values.passed_on)
        return recipe.within("deepspeed")
    named = _file_named(draft, "--deepspeed", given, (recipe, "deepspeed"), (within, "deepspeed_config_file"))
    if named is None:
        return None
    file = draft.find(named[0]) or absolute(named[0], Path.cwd())
    own = draft.open(file, named[1])
    if "distributed_type" in own:
        raise InputError(Problem(own.where(), "this is an accelerate config", "pass it as --accelerate"))
    draft.set("deepspeed", draft.relative(file))
    for key in own.open_keys():
        own.carried(key, "deepspeed")
    return own


def _yield_to_deepspeed(draft: Draft, own: Ledger, config: Ledger, within: Ledger) -> None:
    for key in within.open_keys():
        within.unneeded(key, "the DeepSpeed config says that itself")
    if "fsdp_config" in config:
        config.lost("fsdp_config", "DeepSpeed is used instead")
    if draft.get("model.quantization") and (stage := own.node("zero_optimization", "stage")) and stage.text == "3":
        own.refuse("zero_optimization", "has stage 3, but jobctl does not shard quantized weights", "set stage 2")
    # The trainer lets these win without a word, where jobctl would refuse the pair.
    for section, keys in {"optimizer": ["optim"], "scheduler": ["lr_scheduler_type", "lr_scheduler_kwargs"]}.items():
        for key in keys if section in own else []:
            draft.recipe.changed(key, None, f"the DeepSpeed config's {section} counts instead, as it did there")


def _zero(draft: Draft, within: Ledger) -> None:
    stage = within.take("zero_stage", "deepspeed", readers.whole_number(0, 3), 2)
    devices = one_of("none", "cpu", "nvme")
    optimizer, weights = (
        within.take(f"offload_{each}_device", "deepspeed", devices, "none") for each in ("optimizer", "param")
    )
    if stage == 3 and draft.get("model.quantization"):
        stage = 2
        within.changed("zero_stage", "deepspeed", f"it is 2: {_QUANTIZED}")
    if stage < 3 and weights != "none":
        weights = "none"
        within.unneeded("offload_param_device", "only ZeRO-3 offloads weights")
    if stage and (optimizer, weights) == ("none", "none"):
        draft.set("deepspeed", f"zero{stage}")
    elif (stage, optimizer, weights) in _OFFLOADS:
        draft.set("deepspeed", f"zero{stage}_offload")
    else:
        section = {"zero_stage": stage, "offload_optimizer_device": optimizer, "offload_param_device": weights}
        paths = ("offload_optimizer_nvme_path", "offload_param_nvme_path")
        section |= {key: within.take(key, "accelerate") for key in paths if key in within}
        draft.set("accelerate", {"distributed_type": "DEEPSPEED", "deepspeed_config": section})
    for key in ("zero3_init_flag", "zero3_save_16bit_model"):
        within.unneeded(key, "under ZeRO-3, jobctl always loads weights in shards and saves them whole")
    for key in _DEEPSPEED_PLUMBING.split():
        within.unneeded(key, "jobctl starts the ranks")


def _fsdp_options(node: Node, *rest: Any) -> list[str]:
    """The trainer's `fsdp`: true, or words such as "full_shard auto_wrap"."""
    words = " ".join(readers.listed(readers.text)(node, *rest)).lower().split()
    return [word for word in words if word != "false"]


def _fsdp(draft: Draft, config: Ledger) -> None:
    recipe = draft.recipe
    if draft.get("model.quantization"):
        draft.set("deepspeed", "zero2")
        for ledger, key in ((config, "fsdp_config"), (recipe, "fsdp"), (recipe, "fsdp_config")):
            ledger.changed(key, "deepspeed", f"ZeRO-2 stands in for FSDP: {_QUANTIZED}")
        return
    section: Json = config.take("fsdp_config", "accelerate.fsdp_config", values.passed_on, {})
    for word in recipe.take("fsdp", "accelerate.fsdp_config", _fsdp_options, []):
        section |= {"fsdp_sharding_strategy": word.upper()} if word in _STRATEGIES else {}
        section |= {"fsdp_offload_params": True} if word == "offload" else {}
    node, own = recipe.node("fsdp_config"), _nothing()
    if node and node.text:
        recipe.carried("fsdp_config", "accelerate.fsdp_config")
        own = draft.open(draft.find(node.text) or absolute(node.text, Path.cwd()), recipe.where("fsdp_config"))
    elif node:
        own = recipe.within("fsdp_config")
    for key in own.open_keys():
        name = "fsdp_" + key.removeprefix("fsdp_").replace("cpu_offload", "offload_params")
        section[name] = own.take(key, f"accelerate.fsdp_config.{name}", lambda each, *_: readers.passed_through(each))
    if section.pop("fsdp_state_dict_type", "FULL_STATE_DICT") != "FULL_STATE_DICT":
        draft.notes.append("FSDP saves a full state dict, since the trainer saves no model from a sharded one")
    draft.set("accelerate", {"distributed_type": "FSDP", "fsdp_config": section})


def _ranks(draft: Draft, config: Ledger, kind: str | None) -> int | None:
    """The recipe's own keys are the launcher's options, and so count over its file."""
    recipe, count = draft.recipe, values.count

    def first(key: str, *places: tuple[Ledger, str]) -> int | None:
        stated = [(ledger, name) for ledger, name in places if name in ledger]
        for ledger, name in stated[1:]:
            ledger.unneeded(name, f"{stated[0][1]} at {stated[0][0].where(stated[0][1])} counts instead")
        return stated[0][0].take(stated[0][1], key, count) if stated else None

    nodes = first("resources.nodes", (recipe, "nnodes"), (recipe, "num_machines"), (config, "num_machines")) or 1
    places = (recipe, "num_processes"), (recipe, "nproc_per_node"), (config, "num_processes")
    ranks = first("resources.gpus", *places)
    if "num_processes" not in recipe and "nproc_per_node" in recipe:
        ranks = ranks and ranks * nodes
    elif "num_processes" not in recipe and kind == "NO":
        ranks = 1
        config.unneeded("num_processes", "distributed_type: NO starts one process")
    if ranks is not None and ranks % nodes:
        ledger, key = next(place for place in places if place[1] in place[0])
        ledger.refuse(key, f"is {ranks}, which {nodes} machines cannot share", "give the total over all machines")
    if nodes > 1:
        draft.set("resources.nodes", nodes)
    if ranks is not None:
        draft.set("resources.gpus", ranks)
    said = re.search(rb"^\s*#.*?\b(\d+) nodes?\b", draft.file.read_bytes(), re.M | re.I)
    if said and int(said[1]) != nodes and "num_processes" not in recipe:
        draft.notes.append(
            f"a comment in the recipe speaks of {int(said[1])} nodes; if so, pass all their GPUs as --num-processes"
        )
    return ranks


def _agreed(draft: Draft, key: str, reader: readers.Reader, *others: tuple[Ledger, str]) -> Any:
    """A value that the recipe and DeepSpeed's settings may both state. The trainer refuses two that differ."""
    agreed, source = draft.recipe.take(key, f"training.{key}", reader), draft.recipe.where(key)
    for ledger, name in others:
        if (node := ledger.node(name)) and node.text == "auto":
            ledger.carried(name, f"training.{key}")
        elif (value := ledger.take(name, f"training.{key}", reader)) is not None:
            if agreed not in (None, value):
                ledger.refuse(
                    name, f"is {value}, but {key} is {agreed} at {source}", 'make them equal, or write "auto"'
                )
            agreed, source = value, ledger.where(name)
    return agreed


def _batch(draft: Draft, ranks: int | None, within: Ledger, own: Ledger) -> None:
    size_key, steps_key = "per_device_train_batch_size", "gradient_accumulation_steps"
    older = (draft.recipe, "per_gpu_train_batch_size")
    size = _agreed(draft, size_key, values.count, older, (own, "train_micro_batch_size_per_gpu"))
    steps = _agreed(draft, steps_key, values.count, (within, steps_key), (own, steps_key))
    draft.set(f"training.{size_key}", size or _TRAINERS_BATCH)
    if ranks is None:
        draft.set(f"training.{steps_key}", steps or 1)
        draft.notes.append(
            f"the global batch is {(size or _TRAINERS_BATCH) * (steps or 1)} for each GPU, and nothing says how many "
            "the recipe was meant for; pass --accelerate or --num-processes to fix it"
        )
        return
    # The accumulation is left to be derived, so that another number of GPUs keeps the batch.
    draft.set("training.global_batch_size", (size or _TRAINERS_BATCH) * (steps or 1) * ranks)
    draft.recipe.carried(steps_key, "training.global_batch_size")


def _precision(draft: Draft, config: Ledger, own: Ledger) -> None:
    """Always written out, since jobctl's default depends on the GPU."""
    recipe, names = draft.recipe, ("bf16", "fp16")
    stated = {name: recipe.take(name, f"training.{name}", boolean) for name in names}
    for name in names:
        switch = own.node(name, "enabled")
        if stated[name] is None and switch and switch.text in ("true", "false"):
            stated[name] = switch.text == "true"
    if all(stated.values()):
        recipe.refuse("fp16", "and bf16 are both on", "choose one")
    by_default = stated["bf16"] is None and draft.project != OPEN_R1 and "dataset_mixer" not in recipe
    precisions = one_of("no", "bf16", "fp16", "fp8")
    launched = recipe.get("mixed_precision", precisions) or config.get("mixed_precision", precisions)
    chosen = next((name for name in names if stated[name]), "bf16" if by_default else launched)
    key, value = (chosen, True) if chosen in names else ("bf16", False)
    if key in recipe or stated[key] is not None or launched == chosen is not None:
        draft.set(f"training.{key}", value)
    else:
        draft.add(f"training.{key}", value, "the recipe's default; jobctl would choose by the GPU")
    for ledger in (config, recipe):
        if (own_choice := ledger.get("mixed_precision")) == "fp8":
            ledger.lost("mixed_precision", "jobctl has no fp8")
        elif own_choice == chosen:
            ledger.carried("mixed_precision", f"training.{key}")
        else:
            ledger.unneeded("mixed_precision", f"the trainer's {key} counts instead, as it did there")
