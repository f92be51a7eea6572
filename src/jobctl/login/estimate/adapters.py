"""What LoRA adds to a model."""

import re
from typing import Any, NamedTuple

from jobctl.core.store.files import Json
from jobctl.login.estimate import NoEstimate
from jobctl.login.estimate.model import Linear, Model

_PEFT_DEFAULT_RANK = 8
_PEFT_DEFAULT_TARGETS = (
    "q_proj", "v_proj", "qkv_proj", "c_attn", "query_key_value", "q", "v", "query", "value", "q_lin", "v_lin", "Wqkv",
)  # fmt: skip
_EMBEDDINGS = {"embed_tokens", "embed_in", "wte", "word_embeddings", "shared"}
_HEADS = {"lm_head", "embed_out"}
# PEFT takes the names that experts had as modules for the two tensors that now hold them all.
_EXPERT_NAMES = {"gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"), "down_proj": ("w2",)}


class Adapter(NamedTuple):
    parameters: int
    targets: frozenset[str]
    dropout: bool
    trains_head: bool


def from_lora(model: Model, lora: Json, *, new_tokens: bool = False) -> Adapter:
    """The adapter for `lora`, which has PEFT's names. With `new_tokens` the worker trains both embeddings whole."""
    rank = lora.get("r", _PEFT_DEFAULT_RANK)
    if type(rank) is not int or rank < 1:
        raise NoEstimate("model.lora.r is not a whole number above 0")
    target_modules = lora.get("target_modules") or _default_targets(model)
    target_parameters = _names(lora.get("target_parameters"))

    targets = set()
    parameters = 0
    for layers in model.all_stacks:
        for linear in layers.linears:
            path = f"{layers.path}.{linear.name}"
            is_named_as_module = linear.is_module and _is_target(linear, path, target_modules)
            is_named_as_parameter = linear.experts and _is_target(linear, path, target_parameters)
            if is_named_as_module or is_named_as_parameter:
                targets.add(linear.name)
                parameters += layers.depth * _added_parameters(linear, rank, dora=bool(lora.get("use_dora")))
    for names in (_EMBEDDINGS, _HEADS):
        if names.intersection(_names(target_modules)):
            parameters += rank * (model.vocabulary + model.hidden)
    if not parameters:
        raise NoEstimate(
            f"model.lora.target_modules names none of the layers that jobctl knows in {model.architecture}"
        )

    trained_whole = _modules_trained_whole(model, lora, new_tokens=new_tokens)
    trains_head = bool(trained_whole & _HEADS)
    if trained_whole & _EMBEDDINGS:
        parameters += model.embedding
    if trains_head:
        parameters += model.embedding
    if model.labels:
        parameters += model.head
    return Adapter(parameters, frozenset(targets), dropout=bool(lora.get("lora_dropout")), trains_head=trains_head)


def _default_targets(model: Model) -> list[str]:
    if model.architecture == "phi":
        return [*_PEFT_DEFAULT_TARGETS, "fc1", "fc2"]
    return list(_PEFT_DEFAULT_TARGETS)


def _added_parameters(linear: Linear, rank: int, *, dora: bool) -> int:
    if linear.experts and linear.is_module and linear.name.endswith("gate_up_proj"):
        rank *= 2  # a rank for each half
    parameters = rank * (linear.inputs + linear.outputs)
    if dora:
        parameters += linear.outputs
    return (linear.experts or 1) * parameters


def _modules_trained_whole(model: Model, lora: Json, *, new_tokens: bool) -> set[str]:
    modules = set(_names(lora.get("modules_to_save")))
    if new_tokens and "trainable_token_indices" not in lora:
        modules |= _EMBEDDINGS
        if model.head and not model.labels:
            modules |= _HEADS
    return modules


def _names(value: Any) -> list[str]:
    if not isinstance(value, list):
        return []
    return [str(name) for name in value]


def _is_target(linear: Linear, path: str, wanted: Any) -> bool:
    if wanted == "all-linear":
        return True
    if isinstance(wanted, str):
        try:
            return bool(re.fullmatch(wanted, path))
        except re.error:
            raise NoEstimate("model.lora.target_modules is not a regular expression") from None
    older_names: tuple[str, ...] = ()
    if linear.experts:
        older_names = _EXPERT_NAMES.get(path.rpartition(".")[2], ())
    return any(path.endswith(f".{name}") or name in older_names for name in _names(wanted))
