"""Whether a run's batches may be divided in another way without changing what it learns."""

from typing import Any

import torch

from jobctl.core.store.batching import Batching
from jobctl.ranks.worker import fsdp
from jobctl.ranks.worker.batching.regrouping import Regrouping
from jobctl.ranks.worker.batching.task import BatchedTask

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_OWN_PARTS = {"collator": "collator", "loss": "loss", "class": "trainer class"}
_STEPPING_IN_BACKWARD = ("lomo", "_layerwise")
_BATCH_NORMS = (torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.BatchNorm3d, torch.nn.SyncBatchNorm)
_PLAIN_ORDERS = ("random", "sequential")


def why_micro_batches_matter(task: BatchedTask) -> str | None:
    """What would make the gradient depend on how a step is divided. None if nothing would."""
    for part, name in _OWN_PARTS.items():
        if task.spec.trainer.get(part):
            return f"the run has its own {name}"
    model = task.trainer.model
    if _has_experts(model.config.get_text_config()):
        return "a mixture of experts balances its router over each micro-batch"
    if any(isinstance(module, _BATCH_NORMS) for module in model.modules()):
        return "the model normalises over each micro-batch"
    order = getattr(task.args, "train_sampling_strategy", "random")
    if order not in _PLAIN_ORDERS:
        return f"train_sampling_strategy is {order}"
    if "accelerator_config" in task.spec.training:
        return "the run tells accelerate how to divide its batches"
    if task.spec.training.get("parallelism_config") or "tensor_parallel" in (task.spec.deepspeed or {}):
        return "several ranks share each batch"
    if str(task.spec.training.get("optim")).endswith(_STEPPING_IN_BACKWARD):
        return "the optimizer takes a step in each backward pass"
    if task.args.neftune_noise_alpha:
        return "NEFTune scales its noise by the length of each micro-batch"
    return task.why_loss_needs_its_batches()


def why_not_to_regroup(task: BatchedTask) -> str | None:
    if task.spec.training.get("regroup") is False:
        return "training.regroup is false"
    reason = why_micro_batches_matter(task)
    if reason:
        return reason
    if task.with_images:
        return "the rows have images"
    if task.settings["unsloth"] or task.args.use_liger_kernel:
        return "Unsloth and Liger bring kernels of their own"
    if getattr(task.trainer, "padding_free", False):
        return "TRL's padding_free is on"
    if task.spec.training.get("include_num_input_tokens_seen") not in (None, False, "no"):
        return "include_num_input_tokens_seen counts the trainer's own batches"
    return None


def describe(task: BatchedTask, regrouping: Regrouping | None) -> Batching:
    """Call once training has begun."""
    description = None
    if regrouping:
        description = regrouping.description
    elif task.regroups:
        description = f"the batches are the trainer's own, since {why_not_to_regroup(task)}"
    # The trainer's own loader would then drop other rows, and count other steps.
    drops_by_micro_batch = task.args.dataloader_drop_last and not regrouping
    fsdp_recomputes = task.args.fsdp and task.args.fsdp_config.get("activation_checkpointing")
    recomputes = fsdp_recomputes or any(vars(task.args).get(name) for name in fsdp.CHECKPOINTING)
    return Batching(
        description=description,
        is_regrouped=regrouping is not None,
        micro_batch=task.micro_batch,
        rows_a_rank=task.global_batch_size // task.context.world_size,
        may_shrink=not drops_by_micro_batch and why_micro_batches_matter(task) is None,
        may_recompute=task.trainer.model.supports_gradient_checkpointing and not recomputes,
    )


def _has_experts(config: Any) -> bool:
    if hasattr(config, "output_router_logits") and getattr(config, "enable_moe_block", True):
        return True
    return any(getattr(config, name, None) not in (None, 0, 1) for name in _EXPERT_COUNTS)
