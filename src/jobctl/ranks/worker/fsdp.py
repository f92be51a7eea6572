"""FSDP, as an accelerate config describes it."""

import dataclasses
from typing import Any

from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import patch_environment
from transformers import TrainingArguments

from jobctl.core.store.files import Json
from jobctl.ranks.worker import compat

CHECKPOINTING = ("activation_checkpointing", "gradient_checkpointing")  # the second is the older name


def is_asked_for(accelerate: Json | None) -> bool:
    return accelerate is not None and accelerate.get("distributed_type") == "FSDP"


def arguments(accelerate: Json | None, on_gpu: bool) -> Json:
    """The trainer's arguments for FSDP. Empty unless the config asks for it."""
    if accelerate is None or not is_asked_for(accelerate):
        return {}
    config = _in_trainers_names(accelerate.get("fsdp_config") or {})
    config["state_dict_type"] = "FULL_STATE_DICT"  # with a sharded one, the trainer saves no model, and says nothing
    _fit_strategy_to_version(config, on_gpu)
    if not on_gpu:
        config["version"] = 2
        _allow_on_cpus()
    if int(config.get("version", 2)) == 2:  # else every rank makes a float32 copy of the whole model
        config.setdefault("cpu_ram_efficient_loading", True)

    trainer_arguments = {"fsdp": True, "fsdp_config": config}
    if str(config.get("activation_checkpointing")).lower() == "true":
        # The trainer refuses its own beside FSDP's, and TRL turns its own on.
        for field in dataclasses.fields(TrainingArguments):
            if field.name in CHECKPOINTING:
                trainer_arguments[field.name] = False
    return trainer_arguments


def _in_trainers_names(fsdp_config: Json) -> Json:
    config = {name.removeprefix("fsdp_"): value for name, value in fsdp_config.items() if value not in (None, "")}
    config["cpu_offload"] = config.pop("offload_params", False)
    if "sharding_strategy" in config:
        config.setdefault("reshard_after_forward", config.pop("sharding_strategy"))
    layers = config.get("transformer_layer_cls_to_wrap")
    if isinstance(layers, str):
        config["transformer_layer_cls_to_wrap"] = [name.strip() for name in layers.split(",")]
    return config


def _fit_strategy_to_version(config: Json, on_gpu: bool) -> None:
    """FSDP1 takes a sharding strategy's name or number, and FSDP2 only a boolean."""
    strategy = config.get("reshard_after_forward")
    if isinstance(strategy, bool) or not isinstance(strategy, str | int):
        return
    name = str(strategy).upper()
    if "HYBRID" in name and on_gpu:
        config.setdefault("version", 1)
    elif config.get("version", 2) == 2 or not on_gpu:
        config["reshard_after_forward"] = name in ("FULL_SHARD", "HYBRID_SHARD", "1", "TRUE")


def loading_on_every_rank() -> Any:
    """A block in which every rank loads the weights.

    transformers would give most ranks empty weights, and nothing fills those of a reference model.
    """
    return patch_environment(FSDP_CPU_RAM_EFFICIENT_LOADING="false")


def _allow_on_cpus() -> None:
    """Makes accelerate use FSDP on CPUs, where it would train as plain DDP without a word."""
    from torch.distributed.fsdp import CPUOffloadPolicy  # slow to import

    set_up = AcceleratorState.__init__

    def set_up_with_fsdp(state: Any, *args: Any, fsdp_plugin: Any = None, **kwargs: Any) -> None:
        set_up(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is None:
            return
        compat.replace(state, "distributed_type", DistributedType.FSDP)
        compat.get(PartialState, "_shared_state")["distributed_type"] = DistributedType.FSDP
        state.fsdp_plugin = fsdp_plugin  # accelerate sets this only under FSDP, and fails if it then lacks it
        if state.mixed_precision != "no":
            fsdp_plugin.set_mixed_precision(state.mixed_precision)
        if isinstance(fsdp_plugin.cpu_offload, CPUOffloadPolicy):
            fsdp_plugin.cpu_offload = CPUOffloadPolicy(pin_memory=False)  # pinning takes a GPU

    compat.replace(AcceleratorState, "__init__", set_up_with_fsdp)
