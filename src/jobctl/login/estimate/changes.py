"""The difference between two ways to train, in an experiment's keys."""

import json
from typing import Any

from jobctl.core.store.files import Json
from jobctl.login.config.document import Node
from jobctl.login.estimate.search import LORA
from jobctl.login.estimate.training import Training


def between(old: Training, new: Training, experiment: Node) -> Json:
    """The new values by dotted key. The keys that the user wrote in `experiment` must still agree afterwards."""
    checkpointing_key = "training.gradient_checkpointing"
    if experiment.find("training", "activation_checkpointing") is not None:
        checkpointing_key = "training.activation_checkpointing"
    values = {
        "deepspeed": (old.sharding, new.sharding),
        "training.per_device_train_batch_size": (old.batch_size, new.batch_size),
        "training.gradient_accumulation_steps": (old.accumulation, new.accumulation),
        "training.global_batch_size": (old.global_batch_size, new.global_batch_size),
        checkpointing_key: (old.checkpointing, new.checkpointing),
    }
    changed: Json = {key: after for key, (before, after) in values.items() if after != before}
    if new.adapter != old.adapter:
        changed |= {f"model.lora.{name}": value for name, value in LORA.items()}
    if new.ranks != old.ranks:
        changed["resources.nodes"] = new.nodes
        changed["resources.gpus_per_node"] = new.ranks_per_node
        if experiment.find("resources", "gpus"):
            changed["resources.gpus"] = new.ranks
        if experiment.find("training", "per_device_train_batch_size") is None:  # it would be derived anew
            changed["training.per_device_train_batch_size"] = new.batch_size
    return changed


def as_overrides(changed: Json) -> list[str]:
    return [f"{key}={_as_yaml_value(value)}" for key, value in changed.items()]


def as_yaml_lines(changed: Json) -> list[str]:
    lines: list[str] = []
    for key in sorted(changed):
        *sections, name = key.split(".")
        indent = ""
        for section in sections:
            heading = f"{indent}{section}:"
            if heading not in lines:
                lines.append(heading)
            indent += "  "
        lines.append(f"{indent}{name}: {_as_yaml_value(changed[key])}")
    return lines


def _as_yaml_value(value: Any) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value)
