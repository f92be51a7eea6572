"""Keeping a DeepSpeed config and the training arguments in agreement.

A value that only one of them states is taken over by the other. Two different values are an error.
"""

import copy
from collections.abc import Iterator
from typing import Any

from jobctl.core.store.files import Json
from jobctl.login.config.findings import Findings, dotted

_AUTO = "auto"
_BATCH = {
    ("train_micro_batch_size_per_gpu",): "per_device_train_batch_size",
    ("gradient_accumulation_steps",): "gradient_accumulation_steps",
    ("train_batch_size",): "global_batch_size",
}
_ALWAYS = {("gradient_clipping",): "max_grad_norm", ("bf16", "enabled"): "bf16", ("fp16", "enabled"): "fp16"}
_OPTIMIZER = {
    ("optimizer", "params", "lr"): "learning_rate",
    ("optimizer", "params", "eps"): "adam_epsilon",
    ("optimizer", "params", "weight_decay"): "weight_decay",
}
_SCHEDULER = {
    ("scheduler", "params", "warmup_max_lr"): "learning_rate",
    ("scheduler", "params", "warmup_num_steps"): "warmup_steps",
    ("scheduler", "params", "total_num_steps"): "max_steps",
}
_BETAS = ("optimizer", "params", "betas")
_SCHEDULER_TYPE = ("scheduler", "type")
_SCHEDULES = {"WarmupLR": "constant_with_warmup", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
_GATHER = "stage3_gather_16bit_weights_on_model_save"
_SECTIONS = (
    ("optimizer",),
    ("optimizer", "params"),
    ("scheduler",),
    ("scheduler", "params"),
    ("bf16",),
    ("fp16",),
    ("zero_optimization",),
)


def is_sound(config: Json, findings: Findings) -> bool:
    """Whether it has the outline that the other functions count on."""
    for path in _SECTIONS:
        if not isinstance(_get(config, path), dict | None):
            cause = f"DeepSpeed's {dotted(path)} must be a mapping"
            findings.add(("deepspeed", *path), cause, "see DeepSpeed's manual")
            return False
    if stage_of(config) not in (0, 1, 2, 3):
        findings.add(("deepspeed", "zero_optimization", "stage"), "the ZeRO stage must be 0, 1, 2 or 3", "choose one")
        return False
    return True


def stage_of(config: Json | None) -> Any:
    return _get(config, ("zero_optimization", "stage")) or 0


def adopted(config: Json, training: Json, findings: Findings) -> Json:
    """The training arguments, with what only the config states."""
    training = dict(training)
    for path, name, value in _shared_values(config):
        if value is None or value == _AUTO:
            continue
        if training.get(name) is None:
            training[name] = value
        elif training[name] != value:
            _report_difference(config, path, name, training[name], findings)
    own_optimizer = _get(config, ("optimizer", "type"))
    optim = training.get("optim")
    are_both_adamw = str(own_optimizer).lower() in ("adam", "adamw") and _is_plain_adamw(optim)
    if own_optimizer and optim and not are_both_adamw:
        cause = f"training.optim is {optim}, but the DeepSpeed config brings its own optimizer, {own_optimizer}"
        findings.add(("training", "optim"), cause, "remove one of the two")
    return training


def _shared_values(config: Json) -> Iterator[tuple[tuple[str, ...], str, Any]]:
    """Each one's path in the config, its name among the training arguments, and the value for that."""
    for path, name in (_BATCH | _ALWAYS | _OPTIMIZER | _SCHEDULER | {("bfloat16", "enabled"): "bf16"}).items():
        yield path, name, _get(config, path)
    betas = _get(config, _BETAS)
    if isinstance(betas, list):
        for name, beta in zip(("adam_beta1", "adam_beta2"), betas, strict=False):
            yield _BETAS, name, beta
    yield _SCHEDULER_TYPE, "lr_scheduler_type", _SCHEDULES.get(str(_get(config, _SCHEDULER_TYPE)))


def _report_difference(config: Json, path: tuple[str, ...], name: str, value: Any, findings: Findings) -> None:
    in_config = f"{dotted(path)} is {_get(config, path)} at {findings.where(('deepspeed', *path))}"
    remedy = 'make them equal, or write "auto" there'
    if path == _SCHEDULER_TYPE:
        remedy = "make them equal, or remove its scheduler section"
    findings.add(("training", name), f"training.{name} is {value}, but DeepSpeed's {in_config}", remedy)


def released(config: Json) -> Json:
    """The config with every shared value left to the trainer, which fills in "auto" from its arguments."""
    config = copy.deepcopy(config)
    if "bfloat16" in config:
        config["bf16"] = config.pop("bfloat16")
    paths: list[tuple[str, ...]] = [*_BATCH, *_ALWAYS]
    paths += [path for path in _SCHEDULER if _get(config, path) is not None]
    if "optimizer" in config:
        # A missing value would be DeepSpeed's default, whatever the training arguments say.
        is_adam = "adam" in str(_get(config, ("optimizer", "type"))).lower()
        of_optimizer = (*_OPTIMIZER, _BETAS)
        paths += [path for path in of_optimizer if is_adam or path[-1] == "lr" or _get(config, path) is not None]
    if _get(config, _SCHEDULER_TYPE) in ("WarmupLR", "WarmupDecayLR"):
        paths += [("scheduler", "params", "warmup_max_lr"), ("scheduler", "params", "warmup_num_steps")]
    for path in paths:
        _set(config, path, _AUTO)
    return config


def completed(config: Json, training: Json, findings: Findings) -> Json:
    """What the job uses. Precision stays "auto" unless it was chosen, since it depends on the GPU."""
    config = released(config)
    for path, name in (_BATCH | _ALWAYS | _OPTIMIZER).items():
        if training.get(name) is not None and _get(config, path) == _AUTO:
            _set(config, path, training[name])
    zero = config.get("zero_optimization") or {"stage": 0}  # the trainer insists on one
    config["zero_optimization"] = zero
    if zero.get("stage") == 3 and zero.get(_GATHER) is not True:
        zero[_GATHER] = True
        findings.notes.append(f"{_GATHER} is turned on, since without it ZeRO-3 saves no weights that can be opened")
    if "offload_optimizer" in zero and not _is_plain_adamw(training.get("optim") or "adamw_torch"):
        config.setdefault("zero_force_ds_cpu_optimizer", False)  # else CPUAdam would replace it without a word
    return config


def _is_plain_adamw(optim: Any) -> bool:
    return optim in ("adamw_torch", "adamw_torch_fused", "adamw_apex_fused")


def _get(config: Any, path: tuple[str, ...]) -> Any:
    for key in path:
        if not isinstance(config, dict):
            return None
        config = config.get(key)
    return config


def _set(config: Json, path: tuple[str, ...], value: Any) -> None:
    for key in path[:-1]:
        config[key] = config.get(key) or {}
        config = config[key]
    config[path[-1]] = value
