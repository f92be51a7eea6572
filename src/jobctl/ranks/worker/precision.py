"""The type of the weights. torch's optimizers step in that type, and in 16 bits most small updates round to nothing."""

from pathlib import Path
from typing import Any

import torch

from jobctl.core.store import files

_HALF = ("bfloat16", "float16")


def loading_dtype(args: Any, chosen: str | None, *, frozen: bool, is_training: bool) -> str:
    """`chosen` is the user's. Frozen weights, and those with a float32 copy elsewhere, may have 16 bits."""
    computed_in = _mixed_precision_dtype(args)
    if not is_training and not frozen:
        return chosen or computed_in or "auto"
    if computed_in is None:
        return "float32"
    if frozen or args.deepspeed:
        return chosen or computed_in
    if args.fsdp:  # accelerate makes the copy. Until then, the ranks of a node share the mapped files
        return chosen or "auto"
    return "float32"


def _mixed_precision_dtype(args: Any) -> str | None:
    if args.bf16:
        return "bfloat16"
    if args.fp16:
        return "float16"
    return None


def keep_master_weights(model: Any, args: Any) -> None:
    """Casts the trained weights to float32, unless DeepSpeed or FSDP keeps such a copy.

    PEFT leaves whole modules that it trains in the frozen weights' type, and TRL casts QLoRA's adapter down.
    """
    if args.deepspeed or args.fsdp:
        return
    for weight in model.parameters():
        if weight.requires_grad and weight.dtype in (torch.bfloat16, torch.float16):
            weight.data = weight.data.float()


def declare_dtype(folder: Path, dtype: str | None) -> None:
    """Has from_pretrained open a checkpoint in the type that the user chose. Its files keep float32 for resuming."""
    config = files.read_json(folder / "config.json")
    if config and dtype in _HALF and config.get("dtype") != dtype:
        files.write_json(folder / "config.json", config | {"dtype": dtype})
