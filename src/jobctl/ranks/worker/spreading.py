"""A model that is too large for one GPU, in a job that only runs it. One rank then takes its neighbours' GPUs."""

import os
from pathlib import Path

import torch
import transformers

from jobctl.core.catalog import model_size
from jobctl.core.store.files import Json
from jobctl.ranks.session.context import RankContext
from jobctl.ranks.worker import devices, models, ranks

_USABLE_SHARE = 0.9  # of a GPU, beside CUDA itself


def claim_gpus(
    context: RankContext, settings: Json, checkpoint: Path | None, gpus_per_node: int, *, computes_in_half: bool
) -> Json:
    """The arguments of from_pretrained that spread the model, or none. A rank that gives up its GPU exits here.

    Call on every rank, before accelerate has counted them.
    """
    count = ranks.on_first(lambda: _gpus_for_a_model(context, settings, checkpoint, gpus_per_node, computes_in_half))
    if count == 1:
        return {}
    is_spare = context.rank % count != 0
    devices.keep_every_nth_rank(context, count)
    if is_spare:
        context.leave(stopping=False)
        raise SystemExit(0)
    os.environ["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"  # it takes DPO's reference for a model to be trained
    first = int(os.environ["LOCAL_RANK"])
    return placement(range(first, first + count))


def placement(gpus: range) -> Json:
    sizes_bytes = gpu_sizes()
    max_memory = {index: int(_USABLE_SHARE * sizes_bytes[index]) for index in gpus}
    return {"device_map": "balanced", "max_memory": max_memory}


def gpu_sizes() -> list[int]:
    """The memory in bytes of each GPU that this rank sees. Empty if it runs on the CPU."""
    if not torch.cuda.is_initialized():
        return []
    return [torch.cuda.get_device_properties(index).total_memory for index in range(torch.cuda.device_count())]


def _gpus_for_a_model(
    context: RankContext, settings: Json, checkpoint: Path | None, gpus_per_node: int, computes_in_half: bool
) -> int:
    """The number of GPUs for one copy of the model. It divides the node's GPUs, so all nodes have the same groups."""
    sizes = gpu_sizes()
    if gpus_per_node < 2 or not sizes:
        return 1
    weights_bytes = _weights_bytes(settings, checkpoint, computes_in_half)
    needed = model_size.fewest_gpus(weights_bytes * model_size.copies(context.spec.task, settings), min(sizes))
    if needed == 1:
        return 1
    if len(sizes) < gpus_per_node:
        print(
            f"jobctl: warning: the model needs {needed} GPUs, but a rank sees {len(sizes)}; set srun's gpu-bind: none"
        )
        return 1
    count = min(needed, gpus_per_node)
    while gpus_per_node % count != 0:
        count += 1
    print(f"the model is spread over {count} GPUs")
    return count


def _weights_bytes(settings: Json, checkpoint: Path | None, computes_in_half: bool) -> float:
    """The model's size, found by building it without its weights. 0 for one that only its own class can build."""
    place, revision = models.place_of_config(settings, checkpoint)
    trust = settings["trust_remote_code"]
    try:
        config = transformers.AutoConfig.from_pretrained(place, revision=revision, trust_remote_code=trust)
        with torch.device("meta"):
            body = transformers.AutoModel.from_config(config, trust_remote_code=trust)
    except ValueError as error:
        print(f"jobctl: warning: the model's size is not known, so each GPU holds all of it: {error}")
        return 0
    weights = body.num_parameters()
    has_own_head = not getattr(config, "tie_word_embeddings", False)
    if has_own_head:
        text_config = config.get_text_config()
        weights += getattr(text_config, "vocab_size", 0) * getattr(text_config, "hidden_size", 0)
    bytes_per_weight = model_size.bytes_per_weight(settings, config.to_dict(), computes_in_half=computes_in_half)
    return float(weights * bytes_per_weight)
