"""The DeepSpeed config or the accelerate config that an experiment names. The second may hold the first."""

import functools
import json
import os
import pkgutil
import sys
from pathlib import Path
from typing import NamedTuple

from jobctl.core.catalog import DEEPSPEED_PRESETS, references
from jobctl.core.errors import InputError, suggest
from jobctl.core.store.files import Json
from jobctl.login.config import document
from jobctl.login.config.compose import absolute
from jobctl.login.config.document import Node
from jobctl.login.config.findings import Findings
from jobctl.login.config.missing import report_missing
from jobctl.login.config.schema import Experiment


class Sharding(NamedTuple):
    deepspeed: Json | None = None
    accelerate: Json | None = None


def read(experiment: Experiment, findings: Findings) -> Sharding:
    deepspeed = _read_deepspeed(experiment.deepspeed, findings)
    accelerate = experiment.accelerate
    if deepspeed is not None and accelerate is not None:
        findings.add(("accelerate",), "deepspeed and accelerate are both set", "remove one")
        return Sharding(deepspeed)
    if deepspeed and "distributed_type" in deepspeed:  # an accelerate config, under the other key
        return _from_accelerate(deepspeed, "deepspeed", findings)
    if accelerate is None:
        return Sharding(deepspeed)
    if isinstance(accelerate, str):
        accelerate = _read_config("accelerate", accelerate, findings)
    return _from_accelerate(accelerate or {}, "accelerate", findings)


def _read_deepspeed(choice: str | Json, findings: Findings) -> Json | None:
    if isinstance(choice, dict):
        return choice
    if choice.lower() in ("none", "false", "off"):
        return None
    if choice in DEEPSPEED_PRESETS:
        return _preset(choice)
    if _names_a_function(choice):
        return _call_own_preset(choice, findings)
    if os.path.isabs(choice):
        return _read_config("deepspeed", choice, findings)
    remedy = suggest(choice, [*DEEPSPEED_PRESETS, "none"])
    findings.add(("deepspeed",), f"there is no DeepSpeed preset {choice!r}", remedy)
    return None


def _preset(name: str) -> Json:
    config: Json = json.loads(_preset_text(name))
    return config


@functools.cache
def _preset_text(name: str) -> bytes:
    return pkgutil.get_data("jobctl", f"deepspeed_configs/{name}.json") or b""


def _names_a_function(choice: str) -> bool:
    if references.is_reference(choice):
        return True
    return not os.path.isabs(choice) and choice in references.entry_points("presets", sys.path)


def _call_own_preset(name: str, findings: Findings) -> Json:
    """It runs here, so that the record holds what it gave."""
    try:
        returned = references.load(name, "presets")()
        config: Json = json.loads(json.dumps(dict(returned)))
    except Exception as error:
        findings.add(("deepspeed",), f"the preset failed: {type(error).__name__}: {error}", "it must return a mapping")
        return {}
    return config


def _read_config(key: str, path: str, findings: Findings) -> Json | None:
    """From here on, a problem under `key` gets its line in that file."""
    if not os.path.isfile(path):
        report_missing((key,), path, findings)
        return None
    try:
        node = document.read_file(Path(path), findings.problems)
    except InputError as error:
        findings.problems.extend(error.problems)
        return None
    entries = findings.root.entries
    entries[key] = Node(node.value, entries[key].origin)
    config: Json = node.as_data()
    return config


def _from_accelerate(config: Json, key: str, findings: Findings) -> Sharding:
    if "distributed_type" not in config and not findings.has_problem(key):
        findings.add((key,), "the accelerate config lacks distributed_type", "write it with `accelerate config`")
    if config.get("distributed_type") != "DEEPSPEED":
        return Sharding(accelerate=config)
    section = config.get("deepspeed_config") or {}
    file = findings.root.find(key, "deepspeed_config", "deepspeed_config_file")
    if file is None:
        return Sharding(_from_accelerates_keys(section), config)
    path = absolute(str(file.value), file.origin.folder)
    if not path.exists():  # accelerate itself starts at the working directory
        path = Path(os.path.abspath(str(file.value)))
    section["deepspeed_config_file"] = str(path)
    return Sharding(_read_config(key, str(path), findings), config)


def _from_accelerates_keys(section: Json) -> Json:
    stage = section.get("zero_stage", 2)
    config: Json = {"zero_optimization": {"stage": stage}}
    if f"zero{stage}" in DEEPSPEED_PRESETS:
        config = _preset(f"zero{stage}")
    for part in ("optimizer", "param"):
        device = section.get(f"offload_{part}_device")
        if device in (None, "none"):
            continue
        offload = {"device": device}
        if device == "nvme":
            offload["nvme_path"] = section.get(f"offload_{part}_nvme_path")
        config["zero_optimization"][f"offload_{part}"] = offload
    for name in ("gradient_accumulation_steps", "gradient_clipping"):
        if name in section:
            config[name] = section[name]
    return config
