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
from jobctl.ranks.failure import Failure
from jobctl.ranks.worker import compat, devices

AUTO_CLASS_WITH_IMAGES = "AutoModelForImageTextToText"


def commit_of(settings: Json) -> str | None:
    """The model's commit on the hub, by the cache that has just been used. None for a folder."""
    if os.path.exists(settings["name"]):
        return None
    return cached_commit(settings["name"], settings["revision"])


def cached_commit(name: str, revision: str | None) -> str | None:
    """The commit that a model's revision stands for in the hub's cache."""
    config_path = try_to_load_from_cache(name, "config.json", revision=revision)
    if not isinstance(config_path, str):
        return None
    return Path(config_path).parent.name


def must_download(settings: Json) -> bool:
    """Whether the model is on the hub, and its weights are not in the cache."""
    if os.path.exists(settings["name"]) or settings["from_scratch"]:
        return False
    config_path = try_to_load_from_cache(settings["name"], "config.json", revision=settings["revision"])
    if not isinstance(config_path, str):
        return True
    return not any(path.suffix in (".safetensors", ".bin") for path in Path(config_path).parent.iterdir())


def stored_config(place: str | Path, revision: str | None) -> Json:
    config: Json = transformers.PreTrainedConfig.get_config_dict(place, revision=revision)[0]
    return config


def base_of(adapter: Json, settings: Json) -> Repository:
    """The model that an adapter's config names, at the run's commit."""
    named = Repository("model", adapter["base_model_name_or_path"], adapter.get("revision"))
    return named._replace(revision=settings["commits"].get(named.key) or named.revision)


def place_of_config(settings: Json, checkpoint: Path | None) -> tuple[str | Path, str | None]:
    """The folder or repository that has the model's config, and its revision. For an adapter, that is its base's."""
    place = checkpoint or settings["name"]
    adapter = files.read_json(Path(place, "adapter_config.json"))
    if adapter:
        base = base_of(adapter, settings)
        return base.name, base.revision
    return place, settings["revision"]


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
    place, revision = _place_of_tokenizer(settings, checkpoint)
    loader = transformers.AutoProcessor if with_images else transformers.AutoTokenizer
    processor = loader.from_pretrained(place, revision=revision, trust_remote_code=settings["trust_remote_code"])
    if settings["chat_template"]:
        processor.chat_template = settings["chat_template"]
    tokenizer = tokenizer_of(processor)
    if settings["special_tokens"] and not checkpoint:
        _add_special_tokens(tokenizer, settings["special_tokens"])
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return processor


def _place_of_tokenizer(settings: Json, checkpoint: Path | None) -> tuple[str | Path, str | None]:
    if checkpoint:
        return checkpoint, None
    if settings["tokenizer_path"]:
        return settings["tokenizer_path"], settings["tokenizer_revision"]
    return settings["name"], settings["revision"]


def _add_special_tokens(tokenizer: Any, special_tokens: Json | list[str]) -> None:
    """model.special_tokens is a list, or a mapping from roles such as pad_token."""
    if isinstance(special_tokens, dict):
        by_role = dict(special_tokens)
    else:
        by_role = {"extra_special_tokens": special_tokens}
    without_role = []
    for key in ("additional_special_tokens", "extra_special_tokens"):  # the first is the older name
        tokens = by_role.pop(key, [])
        if isinstance(tokens, str):
            tokens = [tokens]
        without_role += tokens
    tokenizer.add_special_tokens(by_role | {"extra_special_tokens": without_role}, replace_extra_special_tokens=False)


def tokenizer_of(processor: Any) -> Any:
    if isinstance(processor, transformers.ProcessorMixin):
        return processor.tokenizer
    return processor


def model_class(name: str) -> Any:
    if references.is_reference(name):
        return references.load(name)
    if not hasattr(transformers, name):
        raise Failure("config_mismatch", f"model.class: transformers has no {name}; {suggest(name, dir(transformers))}")
    return getattr(transformers, name)


def load_model(
    model_class: Any,
    settings: Json,
    checkpoint: Path | None,
    tokenizer: Any,
    options: Json,
    report: Json | None = None,
) -> Any:
    """Call after the training arguments exist: under ZeRO-3 they make the weights load in shards.

    `report` gets the names of the weights that did not load.
    """
    options = _loading_options(settings, checkpoint, options)

    def load(all_options: Json) -> Any:
        if settings["from_scratch"] and not checkpoint:
            return _from_scratch(model_class, settings["name"], tokenizer, all_options)
        place = checkpoint or settings["name"]
        if report is None:
            return model_class.from_pretrained(place, **all_options)
        model, loading_info = model_class.from_pretrained(place, output_loading_info=True, **all_options)
        report.update(loading_info)
        return model

    try:
        model = load(_flash_attention_if_it_fits(settings, checkpoint, options) | options)
    except ValueError as error:
        # transformers has no error of its own for an architecture without FlashAttention.
        if "attn_implementation" in options or "flash" not in str(error).lower():
            raise
        model = load(options)
    compat.keep_4bit_layers_trainable(model)
    if settings["special_tokens"] or settings["tokenizer_path"]:
        return with_room_for(model, tokenizer)
    return model


def _loading_options(settings: Json, checkpoint: Path | None, given: Json) -> Json:
    """The arguments of from_pretrained."""
    options = given | {"trust_remote_code": settings["trust_remote_code"]}
    if settings["attn_implementation"]:
        options["attn_implementation"] = settings["attn_implementation"]
    if settings.get("config") and not checkpoint:  # which was saved with them
        options |= _changed_config(settings)
    if settings["revision"] and not checkpoint:
        options["revision"] = settings["revision"]
    if settings["quantization"]:
        options["quantization_config"] = quantization_config(settings["quantization"], options["dtype"])
        device = torch.cuda.current_device() if torch.cuda.is_initialized() else "cpu"
        options.setdefault("device_map", {"": device})
    if options["dtype"] != "auto":
        options["dtype"] = getattr(torch, options["dtype"])
    return options


def has_new_tokens(settings: Json, tokenizer: Any) -> bool:
    """Whether the tokenizer has tokens that the model was not trained on. They may fit in its spare rows."""
    if settings["special_tokens"]:
        return True
    if not settings["tokenizer_path"]:
        return False
    try:
        models_tokenizer = load_processor(settings | {"tokenizer_path": None}, None, with_images=False)
    except (OSError, ValueError):  # it comes without a tokenizer, so only its size tells
        config = stored_config(settings["name"], settings["revision"])
        return bool(len(tokenizer) > config.get("text_config", config)["vocab_size"])
    are_all_known = tokenizer.get_vocab().items() <= models_tokenizer.get_vocab().items()
    return not are_all_known


def with_room_for(model: Any, tokenizer: Any) -> Any:
    """The model with an embedding for each token. It never shrinks: many models have spare rows, for speed."""
    if len(tokenizer) > model.config.get_text_config().vocab_size:
        model.resize_token_embeddings(len(tokenizer))
    return model


def _flash_attention_if_it_fits(settings: Json, checkpoint: Path | None, options: Json) -> Json:
    fits = (
        options["dtype"] in (torch.bfloat16, torch.float16)
        and torch.cuda.is_initialized()
        and devices.is_ampere_or_later()
        and transformers.utils.is_flash_attn_2_available()
    )
    # In Gemma 3 and others, an image's tokens attend both ways. That takes a mask, and FlashAttention has none.
    if not fits or takes_images(settings, checkpoint):
        return {}
    return {"attn_implementation": "flash_attention_2"}


def quantization_config(choice: str | Json, dtype: str) -> Any:
    """`choice` is "4bit", "8bit" or the arguments of BitsAndBytesConfig. 4 bits default to QLoRA's settings."""
    if isinstance(choice, dict):
        given = choice
    else:
        given = {"load_in_8bit": choice == "8bit"}
    if given.get("load_in_8bit"):
        return transformers.BitsAndBytesConfig(**given)
    if dtype == "auto":
        dtype = "bfloat16" if torch.cuda.is_initialized() else "float32"
    qlora = {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
        "bnb_4bit_compute_dtype": dtype,
    }
    return transformers.BitsAndBytesConfig(**(qlora | given))


def _changed_config(settings: Json) -> Json:
    """model.config, as arguments of from_pretrained. Given directly, an older name such as rope_theta would be lost."""
    name = settings["name"]
    revision = settings["revision"]
    stored = stored_config(name, revision)
    usual = transformers.AutoConfig.from_pretrained(
        name, revision=revision, trust_remote_code=settings["trust_remote_code"]
    )
    config_class = type(usual)
    unknown = list(_unknown_keys(settings["config"], stored, usual))
    if unknown:
        raise Failure(
            "config_mismatch", f"model.config.{unknown[0]} is not a value of {config_class.__name__}; remove it"
        )
    overridden = model_config.overridden(stored, settings["config"])
    before = config_class.from_dict(copy.deepcopy(stored)).to_dict()
    after = config_class.from_dict(copy.deepcopy(overridden)).to_dict()
    return {key: value for key, value in after.items() if value != before.get(key)}


def _unknown_keys(overrides: Json, stored: Json, config: Any) -> Iterator[str]:
    for key, value in overrides.items():
        inner = getattr(config, key, None)
        if isinstance(inner, transformers.PreTrainedConfig) and isinstance(value, dict):
            for inner_key in _unknown_keys(value, stored.get(key) or {}, inner):
                yield f"{key}.{inner_key}"
        elif key not in stored and not hasattr(config, key):
            yield key


def _from_scratch(model_class: Any, name: str, tokenizer: Any, options: Json) -> Any:
    """A model with random weights, of the architecture that `name` has."""
    config_options = dict(options)
    model_options = {}
    for key in ("dtype", "attn_implementation"):
        if config_options.get(key) not in (None, "auto"):
            model_options[key] = config_options.pop(key)
    config_options.pop("dtype", None)
    config = transformers.AutoConfig.from_pretrained(name, **config_options)
    config.vocab_size = max(config.vocab_size, len(tokenizer))
    config.bos_token_id = tokenizer.bos_token_id
    config.eos_token_id = tokenizer.eos_token_id
    config.pad_token_id = tokenizer.pad_token_id
    if hasattr(model_class, "from_config"):  # only the Auto classes have it
        return model_class.from_config(config, trust_remote_code=options["trust_remote_code"], **model_options)
    return compat.get(model_class, "_from_config")(config, **model_options)


def end_token_ids(model: Any, tokenizer: Any) -> list[int]:
    models_ids = model.generation_config.eos_token_id
    if not isinstance(models_ids, list):
        models_ids = [models_ids]
    return sorted({*models_ids, tokenizer.eos_token_id} - {None})
