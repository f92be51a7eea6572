"""TRL's ModelConfig as `model`."""

import re
from typing import Any

from jobctl.login.config import readers, values
from jobctl.login.config.readers import boolean, listed, one_of, text
from jobctl.login.recipes.draft import Draft
from jobctl.login.recipes.origin import TRL

_number = readers.scalar(values.number, "a number")
# PEFT's name, the reader, and TRL's default where it is not PEFT's.
_LORA: dict[str, tuple[str, readers.Reader, Any]] = {
    "lora_r": ("r", values.count, 16),
    "lora_alpha": ("lora_alpha", values.count, 32),
    "lora_dropout": ("lora_dropout", _number, 0.05),
    "lora_target_modules": ("target_modules", listed(text), None),
    "lora_target_parameters": ("target_parameters", listed(text), None),
    "lora_modules_to_save": ("modules_to_save", listed(text), None),
    "lora_task_type": ("task_type", text, None),
    "use_rslora": ("use_rslora", boolean, None),
    "use_dora": ("use_dora", boolean, None),
}
_FOUR_BITS: dict[str, tuple[str, readers.Reader, Any]] = {
    "bnb_4bit_quant_type": ("bnb_4bit_quant_type", one_of("nf4", "fp4"), None),
    "use_bnb_nested_quant": ("bnb_4bit_use_double_quant", boolean, False),
    "bnb_4bit_quant_storage": ("bnb_4bit_quant_storage", text, None),
}
_DTYPES = one_of("auto", "float32", "bfloat16", "float16")
_PRECISION_OF_DTYPE = {"bfloat16": "bf16", "float16": "fp16"}


def convert(draft: Draft) -> None:
    recipe = draft.recipe
    if "model_name_or_path" not in recipe:
        recipe.refuse("model_name_or_path", "is missing", "add it, or pass model_name_or_path=NAME after the file")
    for key, to in (("model_name_or_path", "model.name"), ("tokenizer_name_or_path", "model.tokenizer_path")):
        if name := recipe.take(key, to):
            draft.set(to, draft.hub_or_path(name))
    draft.carry("model_revision", "model.revision")
    draft.carry("trust_remote_code", "model.trust_remote_code", boolean)
    _attention(draft)
    _lora(draft)
    _quantization(draft)
    draft.carry("chat_template", "model.chat_template")
    if draft.task == "sft" and draft.project != TRL and "chat_template" not in recipe:
        draft.notes.append(
            "if the tokenizer has no chat template, set model.chat_template: the recipe's script would make one up"
        )


def convert_dtype(draft: Draft) -> None:
    """Once the precision and the sharding are known."""
    recipe, options = draft.recipe, draft.recipe.within("model_init_kwargs")
    places = [(ledger, key) for ledger in (options, recipe) for key in ("dtype", "torch_dtype") if key in ledger]
    under_deepspeed = bool(draft.get("deepspeed") or draft.get("accelerate.deepspeed_config"))
    for ledger, key in places[1:]:
        ledger.unneeded(key, f"{places[0][0].where(places[0][1])} counts instead")
    if places:
        ledger, key = places[0]
        dtype = ledger.take(key, "model.dtype", _DTYPES)
        precision = next((name for name in ("bf16", "fp16") if draft.get(f"training.{name}")), None)
        implied = _PRECISION_OF_DTYPE.get(dtype, precision)
        if (implied != precision and (precision or under_deepspeed)) or (dtype == "float16" and not under_deepspeed):
            ledger.changed(key, None, f"jobctl does not train {dtype} weights this way, and loads them as it needs")
        else:
            draft.set("model.dtype", dtype)
    elif draft.get("model.lora") and not under_deepspeed:
        draft.add("model.dtype", "float32", "TRL's default; without it the frozen weights take half the memory")
    for key in options.open_keys():
        to = f"training.model_init_kwargs.{key}"
        draft.set(to, options.take(key, to, lambda node, *_: readers.passed_through(node)))


def _attention(draft: Draft) -> None:
    recipe, key, to = draft.recipe, "attn_implementation", "model.attn_implementation"
    choice = recipe.take(key, to)
    if recipe.take("use_flash_attention_2", to, boolean):
        key, choice = "use_flash_attention_2", "flash_attention_2"
    if choice == "flash_attention_2" and draft.installed.lacks("flash_attn"):
        recipe.changed(key, None, "flash-attn is not installed; jobctl uses it by itself once it is")
    elif choice:
        draft.set(to, choice)


def _lora(draft: Draft) -> None:
    is_on = draft.recipe.take("use_peft", "model.lora", boolean, False)
    _table(draft, _LORA, "model.lora", None if is_on else "use_peft is off")
    modules = draft.get("model.lora.target_modules") or []
    if len(modules) == 1 and not re.fullmatch(r"[\w.]+", modules[0]):  # all-linear, or a pattern
        draft.set("model.lora.target_modules", modules[0])


def _quantization(draft: Draft) -> None:
    recipe = draft.recipe
    chosen = [key for key in ("load_in_4bit", "load_in_8bit") if recipe.take(key, "model.quantization", boolean)]
    if len(chosen) > 1:
        recipe.refuse(chosen[1], "and load_in_4bit are both on", "choose one")
    elif chosen and not draft.get("model.lora"):
        recipe.refuse(chosen[0], "is on, but quantized weights cannot be trained", "add use_peft: true")
    if chosen:
        draft.set(f"model.quantization.{chosen[0]}", True)
    _table(draft, _FOUR_BITS, "model.quantization", None if chosen == ["load_in_4bit"] else "load_in_4bit is off")


def _table(draft: Draft, table: dict[str, tuple[str, readers.Reader, Any]], section: str, off: str | None) -> None:
    for key, (name, reader, default) in table.items():
        if off:
            draft.recipe.unneeded(key, off)
        elif key in draft.recipe:
            draft.carry(key, f"{section}.{name}", reader)
        elif default is not None:
            draft.add(f"{section}.{name}", default, "TRL's default")
