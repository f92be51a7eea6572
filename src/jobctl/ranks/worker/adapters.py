"""LoRA: the adapter's config, and merging an adapter into its model."""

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
from jobctl.ranks.worker import compat, models
from jobctl.ranks.worker.failure import Failure

CONFIG = "adapter_config.json"
AUTO_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
}


def arguments_for(model: Any, settings: Json, tokenizer: Any) -> Json:
    """model.lora, and what a new token needs: its embedding would else stay as it was drawn, and not be saved."""
    given: Json = settings["lora"]
    if "trainable_token_indices" in given or not models.has_new_tokens(settings, tokenizer):
        return given
    embeddings = (model.get_input_embeddings(), model.get_output_embeddings())
    modules = [name for name, module in model.named_modules() if any(module is each for each in embeddings)]
    names = [name.rpartition(".")[2] for name in modules]
    whole = list(given.get("modules_to_save") or [])
    if set(names) <= set(whole):
        return given
    is_tied = bool(getattr(model.config, "tie_word_embeddings", False)) and len(names) > 1
    return {"ensure_weight_tying": is_tied} | given | {"modules_to_save": list(dict.fromkeys([*whole, *names]))}


def new_config(arguments: Json, task_type: str, base_commit: str | None) -> Any:
    import peft

    try:
        return peft.LoraConfig(**({"task_type": task_type, "revision": base_commit} | arguments))
    except (TypeError, ValueError) as error:
        raise Failure("config_mismatch", f"PEFT refuses model.lora: {error}") from error


def saved_config(place: str | Path, revision: str | None = None) -> Any:
    """The experiment does not tell all of it: Unsloth has other defaults than PEFT, and PEFT's may change."""
    import peft

    config = peft.PeftConfig.from_pretrained(str(place), revision=revision)
    config.inference_mode = False
    return config


def load_weights(model: Any, place: str | Path, revision: str | None = None) -> None:
    """PEFT itself passes over weights that do not fit."""
    import peft

    saved = peft.load_peft_weights(str(place), device="cpu", revision=revision)
    missing = peft.get_peft_model_state_dict(model, save_embedding_layers=False).keys() - saved.keys()
    # PEFT saves resized embeddings that it has trained under a second name too.
    twins = {key for key in saved if ".modules_to_save." in key and key.replace(".modules_to_save.", ".") in saved}
    unused = set(peft.set_peft_model_state_dict(model, saved).unexpected_keys) - twins
    if missing:
        raise Failure("bad_checkpoint", f"the adapter in {place} lacks {min(missing)}, which the model has")
    if unused:
        raise Failure("bad_checkpoint", f"the adapter in {place} has {min(unused)}, which the model lacks")


def loaded_onto(model: Any, place: str | Path, revision: str | None = None) -> Any:
    adapted = applied(model, saved_config(place, revision))
    load_weights(adapted, place, revision)
    return adapted


def settings_of_base(settings: Json, adapter: Json, trained: TrainedWith) -> Json:
    """What loads the model that a saved adapter belongs to. `settings` name the adapter."""
    return settings | {
        "name": adapter["base_model_name_or_path"],
        "revision": models.base_of(adapter, settings).revision,
        "tokenizer_revision": settings["revision"],
        "tokenizer_path": settings["name"],
        "config": trained.config | (settings.get("config") or {}),
    }


def applied(model: Any, config: Any) -> Any:
    import peft

    # ZeRO-3 gathers parameters in flat groups of one type.
    return peft.get_peft_model(model, config, autocast_adapter_dtype=not zero.is_deepspeed_zero3_enabled())


def merge(
    adapter: Path, load_base: Callable[[Any], Any], processor: Any, target: Path, draft: Path | None = None
) -> None:
    """On the CPU of one rank, from the files, so that neither sharding nor quantization touches the result."""
    draft = draft or files.aside(target)
    with compat.replaced(zero, _hf_deepspeed_config_weak_ref=None), torch.random.fork_rng(devices=[]):
        merged = loaded_onto(load_base(models.tokenizer_of(processor)), adapter).merge_and_unload()
        align_special_tokens(merged, processor)
        merged.save_pretrained(draft)
    processor.save_pretrained(draft)
    if (adapter / trained_with.FILE).exists():
        shutil.copyfile(adapter / trained_with.FILE, draft / trained_with.FILE)
    for file in draft.glob("*.safetensors"):  # which are written 0600 whatever the umask
        shutil.copymode(draft / "config.json", file)
    checkpoints.flush(draft)
    if not (target / "config.json").exists():  # what a purge has left of it
        checkpoints.discard(target)
    try:
        draft.rename(target)
    except OSError:
        if not (target / "config.json").exists():
            raise
        shutil.rmtree(draft)  # training and an evaluation job have both merged it
