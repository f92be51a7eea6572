"""TRL's ModelConfig as `model`."""

import re
from typing import Annotated, Any, NamedTuple

from jobctl.login.config.values import AnyValue, Count, Listed, Number, one_of
from jobctl.login.recipes.draft import Draft
from jobctl.login.recipes.ledger import Place
from jobctl.login.recipes.origin import TRL


class _Option(NamedTuple):
    name: str  # PEFT's or bitsandbytes'
    kind: Any
    trls_default: Any = None  # where it is not the library's own


_LORA: dict[str, _Option] = {
    "lora_r": _Option("r", Count, 16),
    "lora_alpha": _Option("lora_alpha", Count, 32),
    "lora_dropout": _Option("lora_dropout", Number, 0.05),
    "lora_target_modules": _Option("target_modules", Listed[str], None),
    "lora_target_parameters": _Option("target_parameters", Listed[str], None),
    "lora_modules_to_save": _Option("modules_to_save", Listed[str], None),
    "lora_task_type": _Option("task_type", str),
    "use_rslora": _Option("use_rslora", bool),
    "use_dora": _Option("use_dora", bool),
}
_FOUR_BITS: dict[str, _Option] = {
    "bnb_4bit_quant_type": _Option("bnb_4bit_quant_type", Annotated[str, one_of("nf4", "fp4")], None),
    "use_bnb_nested_quant": _Option("bnb_4bit_use_double_quant", bool, False),
    "bnb_4bit_quant_storage": _Option("bnb_4bit_quant_storage", str),
}
_DTYPES = Annotated[str, one_of("auto", "float32", "bfloat16", "float16")]
_PRECISION_OF_DTYPE = {"bfloat16": "bf16", "float16": "fp16"}


def convert(draft: Draft) -> None:
    recipe = draft.recipe
    if "model_name_or_path" not in recipe:
        recipe.refuse("model_name_or_path", "is missing", "add it, or pass model_name_or_path=NAME after the file")
    for key, to in (("model_name_or_path", "model.name"), ("tokenizer_name_or_path", "model.tokenizer_path")):
        name = recipe.take(key, to)
        if name:
            draft.set(to, draft.hub_or_path(name))
    draft.carry("model_revision", "model.revision")
    draft.carry("trust_remote_code", "model.trust_remote_code", bool)
    _convert_attention(draft)
    _convert_lora(draft)
    _convert_quantization(draft)
    draft.carry("chat_template", "model.chat_template")
    if draft.task == "sft" and draft.project != TRL and "chat_template" not in recipe:
        draft.notes.append(
            "if the tokenizer has no chat template, set model.chat_template: the recipe's script would make one up"
        )


def convert_dtype(draft: Draft) -> None:
    """Sets model.dtype and model_init_kwargs, once the precision and the sharding are known."""
    recipe = draft.recipe
    init_kwargs = recipe.within("model_init_kwargs")
    places = [
        Place(init_kwargs, "dtype"),
        Place(init_kwargs, "torch_dtype"),
        Place(recipe, "dtype"),
        Place(recipe, "torch_dtype"),
    ]
    stated = [place for place in places if place.is_set]
    if stated:
        first, *overruled = stated
        for ledger, key in overruled:
            ledger.unneeded(key, f"{first.where} counts instead")
        dtype = first.ledger.take(first.key, "model.dtype", _DTYPES)
        if _can_load_as(draft, dtype):
            draft.set("model.dtype", dtype)
        else:
            reason = f"jobctl does not train {dtype} weights this way, and loads them as it needs"
            first.ledger.changed(first.key, None, reason)
    elif draft.get("model.lora") and not _uses_deepspeed(draft):
        draft.add("model.dtype", "float32", "TRL's default; without it the frozen weights take half the memory")
    for key in init_kwargs.open_keys():
        to = f"training.model_init_kwargs.{key}"
        draft.set(to, init_kwargs.take(key, to, AnyValue))


def _uses_deepspeed(draft: Draft) -> bool:
    return bool(draft.get("deepspeed") or draft.get("accelerate.deepspeed_config"))


def _can_load_as(draft: Draft, dtype: str) -> bool:
    """Whether jobctl trains weights of this type with the draft's precision and sharding."""
    if dtype not in _PRECISION_OF_DTYPE:
        return True
    if dtype == "float16" and not _uses_deepspeed(draft):
        return False
    precision = next((name for name in ("bf16", "fp16") if draft.get(f"training.{name}")), None)
    if precision is None:
        return not _uses_deepspeed(draft)
    return precision == _PRECISION_OF_DTYPE[dtype]


def _convert_attention(draft: Draft) -> None:
    recipe = draft.recipe
    to = "model.attn_implementation"
    key = "attn_implementation"
    choice = recipe.take(key, to)
    if recipe.take("use_flash_attention_2", to, bool):
        key = "use_flash_attention_2"
        choice = "flash_attention_2"
    if choice == "flash_attention_2" and draft.installed.lacks("flash_attn"):
        recipe.changed(key, None, "flash-attn is not installed; jobctl uses it by itself once it is")
    elif choice:
        draft.set(to, choice)


def _convert_lora(draft: Draft) -> None:
    if not draft.recipe.take("use_peft", "model.lora", bool, False):
        for key in _LORA:
            draft.recipe.unneeded(key, "use_peft is off")
        return
    _carry_options(draft, _LORA, "model.lora")
    modules = draft.get("model.lora.target_modules") or []
    if len(modules) == 1 and not re.fullmatch(r"[\w.]+", modules[0]):  # all-linear, or a pattern
        draft.set("model.lora.target_modules", modules[0])


def _convert_quantization(draft: Draft) -> None:
    recipe = draft.recipe
    chosen = [key for key in ("load_in_4bit", "load_in_8bit") if recipe.take(key, "model.quantization", bool)]
    if len(chosen) > 1:
        recipe.refuse(chosen[1], "and load_in_4bit are both on", "choose one")
    elif chosen and not draft.get("model.lora"):
        recipe.refuse(chosen[0], "is on, but quantized weights cannot be trained", "add use_peft: true")
    if chosen:
        draft.set(f"model.quantization.{chosen[0]}", True)
    if chosen == ["load_in_4bit"]:
        _carry_options(draft, _FOUR_BITS, "model.quantization")
    else:
        for key in _FOUR_BITS:
            draft.recipe.unneeded(key, "load_in_4bit is off")


def _carry_options(draft: Draft, options: dict[str, _Option], section: str) -> None:
    for key, option in options.items():
        to = f"{section}.{option.name}"
        if key in draft.recipe:
            draft.carry(key, to, option.kind)
        elif option.trls_default is not None:
            draft.add(to, option.trls_default, "TRL's default")
