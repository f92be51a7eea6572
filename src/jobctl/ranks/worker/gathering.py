"""Sharded weights while a training job generates."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled

from jobctl.ranks.worker import compat

if TYPE_CHECKING:
    from jobctl.ranks.worker.tasks.base import Task

_SHARE_OF_FREE_MEMORY = 0.7  # the rest is for the keys and values


@contextlib.contextmanager
def for_generation(task: "Task") -> Iterator[bool]:
    """Enter on every rank. Gives whether the weights stay sharded, so that the ranks must generate in step."""
    trainer = task.trainer
    if trainer.is_fsdp_enabled:
        with fsdp1_root_gathered(trainer.model_wrapped):
            yield task.context.world_size > 1
    elif not is_deepspeed_zero3_enabled():
        yield False
    elif _may_gather(task):
        with _zero3_gathered(trainer.model_wrapped):
            yield False
    else:
        yield task.context.world_size > 1


def fsdp1_root_gathered(model: Any) -> Any:
    """A block in which FSDP1's outermost weights are whole.

    `generate` passes by the wrapper that would gather the embeddings. FSDP2 has a hook on `generate` itself.
    """
    from torch.distributed.fsdp import FullyShardedDataParallel  # slow to import

    if not isinstance(model, FullyShardedDataParallel):
        return contextlib.nullcontext()
    return FullyShardedDataParallel.summon_full_params(model, recurse=False, writeback=False)


def _may_gather(task: "Task") -> bool:
    is_allowed = getattr(task.args, "ds3_gather_for_generation", True)
    is_too_large = task.on_gpu and not has_room_for(task.trainer.model)
    return not task.context.agreement.is_true_on_any_rank(is_too_large or not is_allowed)


def has_room_for(model: Any) -> bool:
    """Whether this rank's GPU has room for all of a ZeRO-3 model's weights."""
    sharded = [weight for weight in model.parameters() if hasattr(weight, "ds_numel")]
    if not sharded:
        raise compat.unsupported("ZeRO-3's weights have no ds_numel")
    whole_bytes = sum(weight.ds_numel * weight.element_size() for weight in sharded)
    cached_bytes = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    unreserved_bytes, _ = torch.cuda.mem_get_info()
    free_bytes = unreserved_bytes + cached_bytes
    return bool(whole_bytes <= _SHARE_OF_FREE_MEMORY * free_bytes)


@contextlib.contextmanager
def _zero3_gathered(engine: Any) -> Iterator[None]:
    """Gathers the weights once for all tokens. DeepSpeed's hooks would gather and release each layer for every one."""
    import deepspeed  # both are slow to import
    from trl.models import utils

    compat.require(utils, "remove_hooks", "add_hooks")
    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        utils.remove_hooks(engine)
        yield
        utils.add_hooks(engine)
