"""Supervised fine-tuning with TRL's SFTTrainer."""

import copy
from pathlib import Path
from typing import Any

import transformers
from transformers.trainer_callback import PrinterCallback
from trl import SFTConfig, SFTTrainer

from jobctl.runs import checkpoints, files
from jobctl.session.participant import Participant
from jobctl.worker import data, devices, models, restore, scoring
from jobctl.worker.failure import Failure
from jobctl.worker.trainer import Conductor, Supervised


class Trainer(Supervised, SFTTrainer):
    pass


def train(participant: Participant) -> None:
    spec = participant.spec
    on_gpu = devices.set_up(participant, spec.train.gpus_per_node, with_deepspeed=spec.deepspeed is not None)
    arguments = _arguments(participant, on_gpu, deepspeed=_deepspeed_config(participant, on_gpu))
    # After a restart, the hub may be unreachable or have moved on; the checkpoint has all that is needed.
    origin = participant.resume_from
    in_job = spec.evaluating is not None and not spec.evaluating.in_own_job
    trainer = Trainer(
        processing_class=models.load_tokenizer(spec.model, origin),
        train_dataset=data.load(participant, spec.train_data, arguments),
        eval_dataset=_evaluation_sets(participant, arguments) if in_job else None,
        model=_model(participant, arguments, origin, _training_dtype(arguments)),
        args=arguments,
    )
    if participant.rank == 0 and origin is None:
        revision = models.loaded_commit(spec.model)
        files.write_json(participant.run.launch_dir(participant.launch) / "model.json", {"revision": revision})
    transformers.logging.disable_progress_bar()
    trainer.conductor = Conductor(participant, trainer)
    trainer.add_callback(trainer.conductor)
    trainer.remove_callback(PrinterCallback)
    checkpoint = restore.checkpoint_to_load(participant)
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    devices.tear_down()


def evaluate(participant: Participant, step: int) -> None:
    spec = participant.spec
    assert spec.eval is not None
    folder = checkpoints.path(participant.run, step)
    saved = checkpoints.read(folder)
    if flaw := checkpoints.damage(folder, saved) if saved else "it is gone":
        raise Failure("bad_checkpoint", f"{folder} cannot be evaluated: {flaw}")
    on_gpu = devices.set_up(participant, spec.eval.gpus_per_node, with_deepspeed=False)
    arguments = _arguments(participant, on_gpu, report_to="none")
    sets = _evaluation_sets(participant, arguments)
    trainer = SFTTrainer(
        model=_model(participant, arguments, folder, "auto"),
        args=arguments,
        train_dataset=next(iter(sets.values())).select([0]),  # required, and tells TRL the data's form
        eval_dataset=sets,
        processing_class=models.load_tokenizer(spec.model, folder),
    )
    scoring.evaluate(participant, trainer, trainer.model.to(arguments.device), step)
    devices.tear_down()


def _arguments(participant: Participant, on_gpu: bool, **ours: Any) -> Any:
    training = participant.spec.training
    defaults = {"disable_tqdm": True, "run_name": participant.spec.name, "logging_nan_inf_filter": False}
    ours |= {
        "output_dir": str(participant.run.checkpoints_dir),
        "save_strategy": "no",
        "eval_strategy": "no",
        "use_cpu": not on_gpu,
        "model_init_kwargs": None,
        "hub_token": None,  # it would be pickled into every checkpoint
        **devices.precision(training, on_gpu),
    }
    try:
        return SFTConfig(**(defaults | training | ours))
    except (TypeError, ValueError) as error:
        raise Failure("config_mismatch", f"the trainer refuses its arguments: {error}") from error


def _deepspeed_config(participant: Participant, on_gpu: bool) -> files.Json | None:
    config = copy.deepcopy(participant.spec.deepspeed)
    if config is None:
        return None
    if not on_gpu:
        config.setdefault("zero_force_ds_cpu_optimizer", False)  # CPUAdam takes a minute to compile
    if restore.changes_rank_count(participant):
        config.setdefault("checkpoint", {})["load_universal"] = True
    return config


def _training_dtype(arguments: Any) -> str:
    """DeepSpeed would cast the weights anyway, so loading them in full would only waste memory."""
    if arguments.deepspeed and (arguments.bf16 or arguments.fp16):
        return "bfloat16" if arguments.bf16 else "float16"
    return "float32"


def _model(participant: Participant, arguments: Any, checkpoint: Path | None, default_dtype: str) -> Any:
    transformers.set_seed(arguments.seed)  # for weights that the model's files lack
    extra = participant.spec.training.get("model_init_kwargs") or {}
    return models.load_model(participant.spec.model, checkpoint, default_dtype, extra)


def _evaluation_sets(participant: Participant, arguments: Any) -> dict[str, Any]:
    return {name: data.load(participant, sources, arguments) for name, sources in participant.spec.eval_data.items()}
