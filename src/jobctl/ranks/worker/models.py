"""Loading the model and its tokenizer."""

import copy
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import try_to_load_from_cache

from jobctl.core.catalog import model_config, references
from jobctl.core.errors import suggest
from jobctl.core.store import files
from jobctl.core.store.files import Json
from jobctl.core.store.hub_commits import Repository
from jobctl.ranks.worker.failure import Failure


def commit_of(settings: Json) -> str | None:
    """What the revision stood for on the hub, by the cache that has just been used. None for a folder."""
    if os.path.exists(settings["name"]):
        return None
    config = try_to_load_from_cache(settings["name"], "config.json", revision=settings["revision"])
    return Path(config).parent.name if isinstance(config, str) else None


def stored_config(place: str | Path, revision: str | None) -> Json:
    config: Json = transformers.PreTrainedConfig.get_config_dict(place, revision=revision)[0]
    return config


def base_of(adapter: Json, settings: Json) -> Repository:
    """The model that an adapter's config names, at the run's commit."""
    named = Repository("model", adapter["base_model_name_or_path"], adapter.get("revision"))
    return named._replace(revision=settings["commits"].get(named.key) or named.revision)


def place_of_config(settings: Json, checkpoint: Path | None) -> tuple[str | Path, str | None]:
    """With its revision. For an adapter, that of its base model."""
    place, revision = checkpoint or settings["name"], settings["revision"]
    if adapter := files.read_json(Path(place, "adapter_config.json")):
        _, place, revision = base_of(adapter, settings)
    return place, revision


def takes_images(settings: Json, checkpoint: Path | None) -> bool:
    return "vision_config" in stored_config(*place_of_config(settings, checkpoint))


def classifier_options(labels: list[str]) -> Json:
    return {
        "id2label": dict(enumerate(labels)),
        "label2id": {name: index for index, name in enumerate(labels)},
        "num_labels": len(labels),
        "problem_type": "single_label_classification",
        "ignore_mismatched_sizes": True,
    }


def load_processor(settings: Json, checkpoint: Path | None, *, with_images: bool) -> Any:
    """The tokenizer, or for images the processor. A checkpoint has it as training left it, chat template included."""
    own = checkpoint or settings["tokenizer_path"]
    loader = transformers.AutoProcessor if with_images else transformers.AutoTokenizer
    processor = loader.from_pretrained(
        own or settings["name"],
        revision=None if checkpoint else settings["tokenizer_revision" if own else "revision"],
        trust_remote_code=settings["trust_remote_code"],
    )
    if settings["chat_template"]:
        processor.chat_template = settings["chat_template"]
    tokenizer = tokenizer_of(processor)
    if (special := settings["special_tokens"]) and not checkpoint:
        roles = dict(special) if isinstance(special, dict) else {"extra_special_tokens": special}
        extra = [roles.pop(f"{name}_special_tokens", []) for name in ("additional", "extra")]
        added = [token for tokens in extra for token in ([tokens] if isinstance(tokens, str) else tokens)]
        tokenizer.add_special_tokens(roles | {"extra_special_tokens": added}, replace_extra_special_tokens=False)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return processor


def tokenizer_of(processor: Any) -> Any:
    return processor.tokenizer if isinstance(processor, transformers.ProcessorMixin) else processor


def model_class(name: str) -> Any:
    if references.is_reference(name):
        return references.load(name)
    if not hasattr(transformers, name):
        raise Failure("config_mismatch", f"model.class: transformers has no {name}; {suggest(name, dir(transformers))}")
    return getattr(transformers, name)


def load_model(
    kind: Any, settings: Json, checkpoint: Path | None, tokenizer: Any, options: Json, report: Json | None = None
) -> Any:
    """Call after the training arguments exist: under ZeRO-3 they make the weights load in shards.

    `report` gets the names of the weights that did not load.
    """
    options = options | {"trust_remote_code": settings["trust_remote_code"]}
    if settings["attn_implementation"]:
        options["attn_implementation"] = settings["attn_implementation"]
    if settings.get("config") and not checkpoint:  # which was saved with them
        options |= _changed_config(settings)
    if settings["revision"] and not checkpoint:
        options["revision"] = settings["revision"]
    if settings["quantization"]:
        options["quantization_config"] = quantization_config(settings["quantization"], options["dtype"])
        options.setdefault("device_map", {"": torch.cuda.current_device() if torch.cuda.is_initialized() else "cpu"})
    if options["dtype"] != "auto":
        options["dtype"] = getattr(torch, options["dtype"])

    def load(**chosen: Any) -> Any:
        if settings["from_scratch"] and not checkpoint:
            return _from_scratch(kind, settings["name"], tokenizer, chosen | options)
        if report is None:
            return kind.from_pretrained(checkpoint or settings["name"], **(chosen | options))
        model, found = kind.from_pretrained(
            checkpoint or settings["name"], output_loading_info=True, **(chosen | options)
        )
        report.update(found)
        return model

    try:
        model = load(**_flash_attention_if_it_fits(settings, checkpoint, options))
    except ValueError as error:
        if "attn_implementation" in options or "flash" not in str(error).lower():
            raise
        model = load()  # this architecture has none
    return with_room_for(model, tokenizer) if settings["special_tokens"] or settings["tokenizer_path"] else model


def has_new_tokens(settings: Json, tokenizer: Any) -> bool:
    """Whether the model was not trained on some of them. They may fit in spare rows of its embeddings."""
    if settings["special_tokens"]:
        return True
    if not settings["tokenizer_path"]:
        return False
    try:
        own = load_processor(settings | {"tokenizer_path": None}, None, with_images=False)
    except (OSError, ValueError):  # it comes without a tokenizer, so only its size tells
        config = stored_config(settings["name"], settings["revision"])
        return bool(len(tokenizer) > config.get("text_config", config)["vocab_size"])
    return not tokenizer.get_vocab().items() <= own.get_vocab().items()


def with_room_for(model: Any, tokenizer: Any) -> Any:
    """Never shrinks it: many models have spare rows, for speed."""
    if len(tokenizer) > model.config.get_text_config().vocab_size:
        model.resize_token_embeddings(len(tokenizer))
    return model


def _flash_attention_if_it_fits(settings: Json, checkpoint: Path | None, options: Json) -> Json:
    fits = (
        options["dtype"] in (torch.bfloat16, torch.float16)
        and torch.cuda.is_initialized()
        and torch.cuda.get_device_capability()[0] >= 8
        and transformers.utils.is_flash_attn_2_available()
    )
    # In Gemma 3 and others, an image's tokens attend both ways. That takes a mask, and FlashAttention has none.
    if not fits or takes_images(settings, checkpoint):
        return {}
    return {"attn_implementation": "flash_attention_2"}


def quantization_config(choice: str | Json, dtype: str) -> Any:
    compute = "bfloat16" if dtype == "auto" and torch.cuda.is_initialized() else "float32" if dtype == "auto" else dtype
    qlora = {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
        "bnb_4bit_compute_dtype": compute,
    }
    given = choice if isinstance(choice, dict) else {"load_in_8bit": choice == "8bit"}
    return transformers.BitsAndBytesConfig(**(given if given.get("load_in_8bit") else qlora | given))


def _changed_config(settings: Json) -> Json:
    """model.config, as arguments of from_pretrained. Given directly, an older name such as rope_theta would be lost."""
    name, revision = settings["name"], settings["revision"]
    stored = stored_config(name, revision)
    usual = transformers.AutoConfig.from_pretrained(
        name, revision=revision, trust_remote_code=settings["trust_remote_code"]
    )
    for key in _unknown_keys(settings["config"], stored, usual):
        raise Failure("config_mismatch", f"model.config.{key} is not a value of {type(usual).__name__}; remove it")
    before = type(usual).from_dict(copy.deepcopy(stored)).to_dict()
    after = type(usual).from_dict(copy.deepcopy(model_config.overridden(stored, settings["config"]))).to_dict()
    return {key: value for key, value in after.items() if value != before.get(key)}


def _unknown_keys(overrides: Json, stored: Json, config: Any) -> Iterator[str]:
    for key, value in overrides.items():
        inner = getattr(config, key, None)
        if isinstance(inner, transformers.PreTrainedConfig) and isinstance(value, dict):
            yield from (f"{key}.{each}" for each in _unknown_keys(value, stored.get(key) or {}, inner))
        elif key not in stored and not hasattr(config, key):
            yield key


def _from_scratch(kind: Any, name: str, tokenizer: Any, options: Json) -> Any:
    building = {
        key: options.pop(key) for key in ("dtype", "attn_implementation") if options.get(key) not in (None, "auto")
    }
    options.pop("dtype", None)
    config = transformers.AutoConfig.from_pretrained(name, **options)
    config.vocab_size = max(config.vocab_size, len(tokenizer))
    for role in ("bos", "eos", "pad"):
        setattr(config, f"{role}_token_id", getattr(tokenizer, f"{role}_token_id"))
    if hasattr(kind, "from_config"):
        return kind.from_config(config, trust_remote_code=options["trust_remote_code"], **building)
    return kind._from_config(config, **building)


def end_token_ids(model: Any, tokenizer: Any) -> list[int]:
    own = model.generation_config.eos_token_id
    return sorted({*(own if isinstance(own, list) else [own]), tokenizer.eos_token_id} - {None})
