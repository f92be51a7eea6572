"""How many GPUs hold a model that is only run, not trained. The submission asks for them, and the job uses them."""

from typing import Any

_WEIGHTS_SHARE = 0.8  # of a GPU; the rest is for CUDA itself and a batch
# With their scales, and the embeddings that stay as they are.
_FOUR_BIT_BYTES, _EIGHT_BIT_BYTES = 0.7, 1.2


def bytes_per_weight(model: dict[str, Any], config: dict[str, Any], *, computes_in_half: bool) -> float:
    """`model` is the experiment's section, and `config` the model's config.json."""
    if quantization := model.get("quantization") or config.get("quantization_config"):
        is_mapping = isinstance(quantization, dict)
        has_eight = quantization.get("load_in_8bit") or quantization.get("bits") == 8 if is_mapping else False
        is_fp8 = is_mapping and quantization.get("quant_method") == "fp8"
        return _EIGHT_BIT_BYTES if has_eight or is_fp8 or quantization == "8bit" else _FOUR_BIT_BYTES
    dtype = model.get("dtype")
    if dtype is None and computes_in_half:
        return 2
    if dtype in (None, "auto"):
        dtype = config.get("dtype") or config.get("torch_dtype")
    return 2 if dtype in ("bfloat16", "float16") else 4


def copies(task: str, model: dict[str, Any]) -> int:
    """DPO is scored against its reference, which under LoRA is the same weights."""
    return 2 if task == "dpo" and model.get("lora") is None else 1


def fewest_gpus(weights_bytes: float, gpu_bytes: float) -> int:
    return int(weights_bytes // (_WEIGHTS_SHARE * gpu_bytes)) + 1
