"""An accelerate config file, which may stand in for a DeepSpeed one."""

import os

from jobctl.core.store.files import Json
from jobctl.login.config import inputs
from jobctl.login.config.compose import absolute
from jobctl.login.config.findings import Findings
from jobctl.login.config.schema import Experiment


def read_either(experiment: Experiment, findings: Findings) -> tuple[Json | None, Json | None]:
    """The DeepSpeed config, which may come from the accelerate config, and that."""
    deepspeed, choice, key = inputs.read_deepspeed(experiment.deepspeed, findings), experiment.accelerate, "accelerate"
    if deepspeed is not None and choice is not None:
        findings.add((key,), "deepspeed and accelerate are both set", "remove one")
        return deepspeed, None
    if deepspeed and "distributed_type" in deepspeed:
        config, choice, key = deepspeed, experiment.deepspeed, "deepspeed"
    elif choice is None:
        return deepspeed, None
    else:
        config = (inputs.read_config(key, choice, findings) if isinstance(choice, str) else choice) or {}
    if "distributed_type" not in config and not findings.spoils(key):
        findings.add((key,), "the accelerate config lacks distributed_type", "write it with `accelerate config`")
    if config.get("distributed_type") != "DEEPSPEED":
        return None, config
    return _deepspeed_within(config.get("deepspeed_config") or {}, key, findings), config


def _deepspeed_within(section: Json, key: str, findings: Findings) -> Json | None:
    if node := findings.root.find(key, "deepspeed_config", "deepspeed_config_file"):
        path = absolute(str(node.value), node.origin.folder)
        section["deepspeed_config_file"] = str(path if path.exists() else os.path.abspath(str(node.value)))
        return inputs.read_config(key, section["deepspeed_config_file"], findings)
    stage = section.get("zero_stage", 2)
    config = (
        inputs.read_deepspeed(f"zero{stage}", findings)
        if stage in (1, 2, 3)
        else {"zero_optimization": {"stage": stage}}
    )
    assert config is not None
    for part in ("optimizer", "param"):
        if (device := section.get(f"offload_{part}_device")) not in (None, "none"):
            nvme = {"nvme_path": section.get(f"offload_{part}_nvme_path")} if device == "nvme" else {}
            config["zero_optimization"][f"offload_{part}"] = {"device": device, **nvme}
    return config | {
        name: section[name] for name in ("gradient_accumulation_steps", "gradient_clipping") if name in section
    }
