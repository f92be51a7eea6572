"""Loading a model and its adapter through Unsloth. What it cannot be given is refused at submission."""

from typing import Any

import torch

from jobctl.core.store.files import Json
from jobctl.ranks.worker import models


def load_model(settings: Json, dtype: str, max_length: int | None) -> Any:
    from unsloth import FastLanguageModel

    quantization = settings["quantization"]
    options = {}
    is_8bit = quantization == "8bit"
    if isinstance(quantization, dict):
        options["quantization_config"] = models.quantization_config(quantization, dtype)
        is_8bit = bool(quantization.get("load_in_8bit"))
    torch_dtype = None
    if dtype != "auto":
        torch_dtype = getattr(torch, dtype)
    model, _ = FastLanguageModel.from_pretrained(
        model_name=settings["name"],
        revision=settings["revision"],
        max_seq_length=max_length or 2048,
        dtype=torch_dtype,
        load_in_4bit=bool(quantization) and not is_8bit,
        load_in_8bit=is_8bit,
        full_finetuning=settings["lora"] is None,
        trust_remote_code=settings["trust_remote_code"],
        use_exact_model_name=True,
        **options,
    )
    return model


def with_adapter(model: Any, lora: Json, seed: int) -> Any:
    from unsloth import FastLanguageModel

    return FastLanguageModel.get_peft_model(model, **({"random_state": seed} | lora))
