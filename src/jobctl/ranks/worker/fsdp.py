"""FSDP, as an accelerate config describes it."""

import dataclasses
from typing import Any

from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import patch_environment
from transformers import TrainingArguments

from jobctl.core.store.files import Json
from jobctl.ranks.worker import compat

_CHECKPOINTING = ("activation_checkpointing", "gradient_checkpointing")  # the second is the older name


def is_asked_for(accelerate: Json | None) -> bool:
    return (accelerate or {}).get("distributed_type") == "FSDP"


def arguments(accelerate: Json | None, on_gpu: bool) -> Json:
    """For the trainer's config. Empty unless the config asks for FSDP."""
    if not accelerate or not is_asked_for(accelerate):
        return {}
    config = {
        name.removeprefix("fsdp_"): value
        for name, value in (accelerate.get("fsdp_config") or {}).items()
        if value not in (None, "")
    }
    config["cpu_offload"] = config.pop("offload_params", False)
    config["state_dict_type"] = "FULL_STATE_DICT"  # with a sharded one, the trainer saves no model, and says nothing
    if (strategy := config.pop("sharding_strategy", None)) is not None:
        config.setdefault("reshard_after_forward", strategy)
    if isinstance(layers := config.get("transformer_layer_cls_to_wrap"), str):
        config["transformer_layer_cls_to_wrap"] = [name.strip() for name in layers.split(",")]
    if isinstance(strategy := config.get("reshard_after_forward"), str | int) and not isinstance(strategy, bool):
        if "HYBRID" in str(strategy).upper() and on_gpu:
            config.setdefault("version", 1)
        elif config.get("version", 2) == 2 or not on_gpu:
            config["reshard_after_forward"] = str(strategy).upper() in ("FULL_SHARD", "HYBRID_SHARD", "1", "TRUE")
    if not on_gpu:
        config["version"] = 2
        _allow_on_cpus()
    if int(config.get("version", 2)) == 2:  # else every rank makes a float32 copy of the whole model
        config.setdefault("cpu_ram_efficient_loading", True)
    found = {"fsdp": True, "fsdp_config": config}
    if str(config.get("activation_checkpointing")).lower() == "true":
        # The trainer refuses its own beside FSDP's, and TRL turns its own on.
        known = {field.name for field in dataclasses.fields(TrainingArguments)}
        found |= dict.fromkeys(known.intersection(_CHECKPOINTING), False)
    return found


def loading_on_every_rank() -> Any:
    """transformers would give most ranks empty weights, and nothing fills those of a reference model."""
    return patch_environment(FSDP_CPU_RAM_EFFICIENT_LOADING="false")


def _allow_on_cpus() -> None:
    """There accelerate would train as plain DDP, without a word."""
    from torch.distributed.fsdp import CPUOffloadPolicy

    set_up = AcceleratorState.__init__

    def set_up_with_fsdp(state: Any, *args: Any, fsdp_plugin: Any = None, **kwargs: Any) -> None:
        set_up(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            state.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP
            state.fsdp_plugin = fsdp_plugin
            if state.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(state.mixed_precision)
            if isinstance(fsdp_plugin.cpu_offload, CPUOffloadPolicy):
                fsdp_plugin.cpu_offload = CPUOffloadPolicy(pin_memory=False)  # pinning takes a GPU

    compat.replace(AcceleratorState, "__init__", set_up_with_fsdp)
