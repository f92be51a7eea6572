"""What LoRA adds to a model."""

import re
from typing import Any, NamedTuple

from jobctl.core.store.files import Json
from jobctl.login.estimate import NoEstimate
from jobctl.login.estimate.model import Linear, Model

_PEFTS_RANK = 8
_PEFTS_TARGETS = "q_proj v_proj qkv_proj c_attn query_key_value q v query value q_lin v_lin Wqkv"
_EMBEDDINGS = {"embed_tokens", "embed_in", "wte", "word_embeddings", "shared"}
_HEADS = {"lm_head", "embed_out"}
# PEFT takes the names that experts had as modules for the two tensors that now hold them all.
_EXPERT_NAMES = {"gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"), "down_proj": ("w2",)}


class Adapter(NamedTuple):
    parameters: int
    targets: frozenset[str]
    dropout: bool
    trains_head: bool


def of(model: Model, lora: Json, *, new_tokens: bool = False) -> Adapter:
    """`lora` has PEFT's names. With `new_tokens` the worker trains both embeddings whole."""
    rank = lora.get("r", _PEFTS_RANK)
    if type(rank) is not int or rank < 1:
        raise NoEstimate("model.lora.r is not a whole number above 0")
    wanted = lora.get("target_modules") or _PEFTS_TARGETS.split() + ["fc1", "fc2"] * (model.architecture == "phi")
    tensors = _names(lora.get("target_parameters"))
    targets, parameters = set(), 0
    for layers in model.stacks:
        for linear in layers.linears:
            if _is_target(linear, wanted) or (linear.experts and _is_target(linear, tensors)):
                targets.add(linear.name)
                both = bool(linear.experts) and linear.name.endswith("gate_up_proj")  # with a rank for each half
                size = rank * (1 + both) * (linear.inputs + linear.outputs) + linear.outputs * bool(
                    lora.get("use_dora")
                )
                parameters += layers.depth * (linear.experts or 1) * size
    for ends in (_EMBEDDINGS, _HEADS):
        parameters += rank * (model.vocabulary + model.hidden) * bool(ends.intersection(_names(wanted)))
    if not parameters:
        raise NoEstimate(
            f"model.lora.target_modules names none of the layers that jobctl knows in {model.architecture}"
        )
    whole = set(_names(lora.get("modules_to_save")))
    if new_tokens and "trainable_token_indices" not in lora:
        whole |= _EMBEDDINGS | (_HEADS if model.head and not model.labels else set())
    parameters += model.embedding * (bool(whole & _EMBEDDINGS) + bool(whole & _HEADS))
    parameters += model.head if model.labels else 0
    return Adapter(parameters, frozenset(targets), bool(lora.get("lora_dropout")), bool(whole & _HEADS))


def _names(value: Any) -> list[str]:
    return [str(name) for name in value] if isinstance(value, list) else []


def _is_target(linear: Linear, wanted: Any) -> bool:
    if wanted == "all-linear":
        return True
    path = f"model.layers.0.{linear.name}"
    if isinstance(wanted, str):
        try:
            return bool(re.fullmatch(wanted, path))
        except re.error:
            raise NoEstimate("model.lora.target_modules is not a regular expression") from None
    older = _EXPERT_NAMES[path.rpartition(".")[2]] if linear.experts else ()
    return any(path.endswith(f".{name}") or name in older for name in _names(wanted))
