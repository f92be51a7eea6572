"""The difference between two ways to train, in an experiment's keys."""

import json
from typing import Any

from jobctl.core.store.files import Json
from jobctl.login.config.document import Node
from jobctl.login.estimate.search import LORA
from jobctl.login.estimate.training import Training


def between(old: Training, new: Training, written: Node) -> Json:
    """By dotted key. `written` is the user's experiment, whose own keys must still agree afterwards."""
    renamed = written.find("training", "activation_checkpointing") is not None
    values = {
        "deepspeed": (old.sharding, new.sharding),
        "training.per_device_train_batch_size": (old.batch_size, new.batch_size),
        "training.gradient_accumulation_steps": (old.accumulation, new.accumulation),
        "training.global_batch_size": (old.global_batch_size, new.global_batch_size),
        f"training.{'activation' if renamed else 'gradient'}_checkpointing": (old.checkpointing, new.checkpointing),
    }
    changed: Json = {key: now for key, (before, now) in values.items() if now != before}
    if new.adapter != old.adapter:
        changed |= {f"model.lora.{name}": value for name, value in LORA.items()}
    if new.ranks != old.ranks:
        changed |= {"resources.nodes": new.nodes, "resources.gpus_per_node": new.ranks_per_node}
        changed |= {"resources.gpus": new.ranks} if written.find("resources", "gpus") else {}
        if written.find("training", "per_device_train_batch_size") is None:  # it would be derived anew
            changed["training.per_device_train_batch_size"] = new.batch_size
    return changed


def as_overrides(changed: Json) -> list[str]:
    return [f"{key}={_word(value)}" for key, value in changed.items()]


def as_lines(changed: Json) -> list[str]:
    """YAML, to merge into the experiment."""
    lines: list[str] = []
    for key in sorted(changed):
        *sections, name = key.split(".")
        lines += [line for depth, each in enumerate(sections) if (line := f"{'  ' * depth}{each}:") not in lines]
        lines.append(f"{'  ' * len(sections)}{name}: {_word(changed[key])}")
    return lines


def _word(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
