"""LoRA: the adapter's config, and merging an adapter into its model.

peft is slow to import and only LoRA needs it, so each function imports it for itself.
"""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers.integrations import deepspeed as zero
from transformers.trainer_utils import align_special_tokens

from jobctl.core.store import checkpoints, files, trained_with
from jobctl.core.store.files import Json
from jobctl.core.store.trained_with import TrainedWith
from jobctl.ranks.failure import Failure
from jobctl.ranks.worker import compat, models

CONFIG = "adapter_config.json"
AUTO_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
}


def arguments_for(model: Any, settings: Json, tokenizer: Any) -> Json:
    """model.lora, with the embeddings trained whole if there are new tokens.

    A new token's embedding would else stay as it was drawn, and not be saved.
    """
    given: Json = settings["lora"]
    if "trainable_token_indices" in given or not models.has_new_tokens(settings, tokenizer):
        return given
    embedding_names = _embedding_names(model)
    trained_whole = list(given.get("modules_to_save") or [])
    if set(embedding_names) <= set(trained_whole):
        return given
    is_tied = bool(getattr(model.config, "tie_word_embeddings", False)) and len(embedding_names) > 1
    modules_to_save = list(dict.fromkeys([*trained_whole, *embedding_names]))
    return {"ensure_weight_tying": is_tied} | given | {"modules_to_save": modules_to_save}


def _embedding_names(model: Any) -> list[str]:
    """The last part of the names of the model's input and output embeddings."""
    input_embeddings = model.get_input_embeddings()
    output_embeddings = model.get_output_embeddings()
    names = []
    for name, module in model.named_modules():
        if module is input_embeddings or module is output_embeddings:
            names.append(name.rpartition(".")[2])
    return names


def new_config(arguments: Json, task_type: str, base_commit: str | None) -> Any:
    import peft

    try:
        return peft.LoraConfig(**({"task_type": task_type, "revision": base_commit} | arguments))
    except (TypeError, ValueError) as error:
        raise Failure("config_mismatch", f"PEFT refuses model.lora: {error}") from error


def saved_config(place: str | Path, revision: str | None = None) -> Any:
    """A saved adapter's config. model.lora does not tell it all: Unsloth's defaults differ, and PEFT's may change."""
    import peft

    config = peft.PeftConfig.from_pretrained(str(place), revision=revision)
    config.inference_mode = False
    return config


def load_weights(model: Any, place: str | Path, revision: str | None = None) -> None:
    """Loads an adapter's weights, and refuses those that do not fit. PEFT itself passes over them."""
    import peft

    saved = peft.load_peft_weights(str(place), device="cpu", revision=revision)
    expected = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    missing = expected.keys() - saved.keys()
    # PEFT saves resized embeddings that it has trained under a second name too.
    twins = {key for key in saved if ".modules_to_save." in key and key.replace(".modules_to_save.", ".") in saved}
    load_result = peft.set_peft_model_state_dict(model, saved)
    unused = set(load_result.unexpected_keys) - twins
    if missing:
        raise Failure("bad_checkpoint", f"the adapter in {place} lacks {min(missing)}, which the model has")
    if unused:
        raise Failure("bad_checkpoint", f"the adapter in {place} has {min(unused)}, which the model lacks")


def with_saved_adapter(model: Any, place: str | Path, revision: str | None = None) -> Any:
    adapted = with_new_adapter(model, saved_config(place, revision))
    load_weights(adapted, place, revision)
    return adapted


def settings_of_base(settings: Json, adapter: Json, trained: TrainedWith) -> Json:
    """The settings that load the model that a saved adapter belongs to. `settings` name the adapter."""
    return settings | {
        "name": adapter["base_model_name_or_path"],
        "revision": models.base_of(adapter, settings).revision,
        "tokenizer_revision": settings["revision"],
        "tokenizer_path": settings["name"],
        "config": trained.config | (settings.get("config") or {}),
    }


def with_new_adapter(model: Any, config: Any) -> Any:
    import peft

    # ZeRO-3 gathers parameters in flat groups of one type.
    return peft.get_peft_model(model, config, autocast_adapter_dtype=not zero.is_deepspeed_zero3_enabled())


def merge(
    adapter: Path, load_base: Callable[[Any], Any], processor: Any, target: Path, draft: Path | None = None
) -> None:
    """Writes the base model, with the adapter merged into it, to `target`.

    It works on the CPU of one rank, from the files, so that neither sharding nor quantization touches the result.
    """
    draft = draft or files.aside(target)
    with compat.replaced(zero, _hf_deepspeed_config_weak_ref=None), torch.random.fork_rng(devices=[]):
        base = load_base(models.tokenizer_of(processor))
        merged = with_saved_adapter(base, adapter).merge_and_unload()
        align_special_tokens(merged, processor)
        merged.save_pretrained(draft)
    processor.save_pretrained(draft)
    if (adapter / trained_with.FILE).exists():
        shutil.copyfile(adapter / trained_with.FILE, draft / trained_with.FILE)
    for file in draft.glob("*.safetensors"):  # which are written 0600 whatever the umask
        shutil.copymode(draft / "config.json", file)
    checkpoints.flush(draft)
    _move_into_place(draft, target)


def _move_into_place(draft: Path, target: Path) -> None:
    if not (target / "config.json").exists():  # what a purge has left of it
        checkpoints.discard(target)
    try:
        draft.rename(target)
    except OSError:
        if not (target / "config.json").exists():
            raise
        shutil.rmtree(draft)  # training and an evaluation job have both merged it
