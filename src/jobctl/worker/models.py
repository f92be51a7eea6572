"""Loading the model and its tokenizer."""

import os
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from transformers import AutoModelForCausalLM, AutoTokenizer

from jobctl.runs.files import Json


def load_tokenizer(settings: Json, checkpoint: Path | None) -> Any:
    """A checkpoint has the tokenizer as training left it, chat template included."""
    trust = settings["trust_remote_code"]
    own = checkpoint or settings["tokenizer_path"]
    revision = None if own else settings["revision"]
    tokenizer = AutoTokenizer.from_pretrained(own or settings["name"], revision=revision, trust_remote_code=trust)
    if settings["chat_template"]:
        tokenizer.chat_template = settings["chat_template"]
    return tokenizer


def load_model(settings: Json, checkpoint: Path | None, default_dtype: str, extra: Json) -> Any:
    """Call after the training arguments exist: under ZeRO-3 they make the weights load in shards."""
    dtype = settings["dtype"] or default_dtype
    options = {
        "revision": None if checkpoint else settings["revision"],
        "dtype": dtype if dtype == "auto" else getattr(torch, dtype),
        "attn_implementation": settings["attn_implementation"],
        "trust_remote_code": settings["trust_remote_code"],
    }
    given = {name: value for name, value in options.items() if value is not None}
    return AutoModelForCausalLM.from_pretrained(checkpoint or settings["name"], **(extra | given))


def loaded_commit(settings: Json) -> str | None:
    """What the model's revision stood for on the hub, by the cache that has just been used. None for a folder."""
    if os.path.isdir(settings["name"]):
        return None
    config = try_to_load_from_cache(settings["name"], "config.json", revision=settings["revision"])
    return Path(config).parent.name if isinstance(config, str) else None
