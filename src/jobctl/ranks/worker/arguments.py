"""The trainer's arguments: jobctl's defaults, the user's, and those that jobctl overrules."""

import copy
import dataclasses
from typing import Any

from jobctl.core.catalog import TASKS
from jobctl.core.store.files import Json
from jobctl.core.store.rank_variables import RankVariables
from jobctl.ranks.failure import Failure
from jobctl.ranks.session.context import RankContext
from jobctl.ranks.worker import devices, fsdp, restore


def build(config_class: Any, context: RankContext, task_arguments: Json, *, on_gpu: bool) -> Any:
    spec = context.spec
    training = {name: value for name, value in spec.training.items() if name not in TASKS[spec.task].own_arguments}
    training.pop("model_init_kwargs", None)
    training.pop("regroup", None)
    defaults = {
        "disable_tqdm": True,
        "run_name": spec.name,
        "logging_nan_inf_filter": False,
        "logging_steps": 10,
        "dataloader_pin_memory": on_gpu,
    }
    overruled = {
        "output_dir": str(context.run.checkpoints_dir),
        "save_strategy": "no",
        "eval_strategy": "no",
        "use_cpu": not on_gpu,
        "hub_token": None,  # it would be pickled into every checkpoint
        **devices.precision(training, on_gpu),
        **task_arguments,
    }
    if context.eval_step is None:
        smaller_batches = _smaller_batches(training)
        overruled |= smaller_batches | _recomputing(config_class)
        overruled["deepspeed"] = _deepspeed_config(context, smaller_batches, on_gpu)
        overruled |= fsdp.arguments(spec.accelerate, on_gpu)
    else:
        overruled |= {"report_to": "none", "use_liger_kernel": False}
    try:
        return config_class(**(defaults | training | overruled))
    except (TypeError, ValueError) as error:
        raise Failure("config_mismatch", f"the trainer refuses its arguments: {error}") from error


def _smaller_batches(training: Json) -> Json:
    """The batch sizes that the supervisor has chosen, after a run out of memory. The global batch stays."""
    micro_batch = RankVariables.read().micro_batch
    if micro_batch is None:
        return {}
    rows_a_rank = training["per_device_train_batch_size"] * training["gradient_accumulation_steps"]
    return {"per_device_train_batch_size": micro_batch, "gradient_accumulation_steps": rows_a_rank // micro_batch}


def _recomputing(config_class: Any) -> Json:
    if not RankVariables.read().recomputes:
        return {}
    return {field.name: True for field in dataclasses.fields(config_class) if field.name in fsdp.CHECKPOINTING}


def _deepspeed_config(context: RankContext, smaller_batches: Json, on_gpu: bool) -> Json | None:
    config = copy.deepcopy(context.spec.deepspeed)
    if config is None:
        return None
    if smaller_batches:
        config |= {"train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": "auto"}
    if not on_gpu:
        config.setdefault("zero_force_ds_cpu_optimizer", False)  # CPUAdam takes a minute to compile
    if restore.changes_rank_count(context):
        config.setdefault("checkpoint", {})["load_universal"] = True
    return config


def data_seed(args: Any) -> int:
    """The seed for the order of the rows."""
    if args.data_seed is None:
        return int(args.seed)
    return int(args.data_seed)
