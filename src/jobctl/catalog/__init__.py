"""The names that an experiment may use. Import strings keep the training stack off the login node."""

from typing import NamedTuple


class Task(NamedTuple):
    module: str  # has train(session) and evaluate(session, step)
    config_module: str
    config_class: str


class Metric(NamedTuple):
    higher_is_better: bool


SCRIPT_TASK = "script"

TASKS = {"sft": Task("jobctl.worker.sft", "trl.trainer.sft_config", "SFTConfig")}

METRICS = {"loss": Metric(higher_is_better=False), "perplexity": Metric(higher_is_better=False)}

DEEPSPEED_PRESETS = ("zero1", "zero2", "zero3", "zero1_offload", "zero2_offload", "zero3_offload")
