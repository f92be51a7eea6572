"""How many GPUs hold a model that is only run, not trained. The submission asks for them, and the job uses them."""

from typing import Any

_WEIGHTS_SHARE = 0.8  # of a GPU; the rest is for CUDA itself and a batch
# With their scales, and the embeddings that stay as they are.
_FOUR_BIT_BYTES = 0.7
_EIGHT_BIT_BYTES = 1.2


def bytes_per_weight(model: dict[str, Any], config: dict[str, Any], *, computes_in_half: bool) -> float:
    """`model` is the experiment's section, and `config` the model's config.json."""
    quantization = model.get("quantization") or config.get("quantization_config")
    if quantization and _has_eight_bits(quantization):
        return _EIGHT_BIT_BYTES
    if quantization:
        return _FOUR_BIT_BYTES
    dtype = model.get("dtype")
    if dtype is None and computes_in_half:
        return 2
    if dtype in (None, "auto"):
        dtype = config.get("dtype") or config.get("torch_dtype")
    if dtype in ("bfloat16", "float16"):
        return 2
    return 4


def _has_eight_bits(quantization: object) -> bool:
    if not isinstance(quantization, dict):
        return quantization == "8bit"
    if quantization.get("load_in_8bit"):
        return True
    return quantization.get("bits") == 8 or quantization.get("quant_method") == "fp8"


def copies(task: str, model: dict[str, Any]) -> int:
    """DPO is scored against its reference, which under LoRA is the same weights."""
    if task == "dpo" and model.get("lora") is None:
        return 2
    return 1


def fewest_gpus(weights_bytes: float, gpu_bytes: float) -> int:
    return int(weights_bytes // (_WEIGHTS_SHARE * gpu_bytes)) + 1
