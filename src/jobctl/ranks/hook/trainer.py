"""The wrapper of transformers' `Trainer.train`. Frameworks rewrite the other methods, so it wraps no other."""

from __future__ import annotations

import functools
import importlib
import json
import os
import re
import sys
from collections.abc import Callable
from typing import Any

from jobctl.core.debug_log import passing_over
from jobctl.core.store import model_folder
from jobctl.core.store.rank_variables import RankVariables
from jobctl.ranks.failure import Failure
from jobctl.ranks.hook import calls, joining, output_dir, reporting
from jobctl.ranks.hook.joining import JoinedCall
from jobctl.ranks.session.context import RankContext

_OLDEST_TRANSFORMERS = (4, 46)
_SETTINGS = ("learning_rate", "max_steps", "num_train_epochs", "per_device_train_batch_size")


def wrap_train(trainer_class: Any) -> None:
    train = trainer_class.train
    if hasattr(train, "joins_run"):
        return

    @functools.wraps(train)
    def train_in_run(trainer: Any, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kw: Any) -> Any:
        def go_on_from(checkpoint: Any) -> Any:
            return train(trainer, checkpoint, trial, *args, **kw)

        if not joining.may_join():
            return go_on_from(resume_from_checkpoint)
        try:
            joined = _join(trainer, is_trial=trial is not None)
        except Failure as failure:
            joining.fail(failure)
        if joined is None:
            return go_on_from(resume_from_checkpoint)
        return _train(joined, trainer, go_on_from, resume_from_checkpoint)

    train_in_run.joins_run = True  # type: ignore[attr-defined]
    trainer_class.train = train_in_run


def transformers_version() -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", sys.modules["transformers"].__version__)[:2])


def _join(trainer: Any, *, is_trial: bool) -> JoinedCall | None:
    """None if the trainer is left alone."""
    args = trainer.args
    if RankVariables.read().is_evaluation:
        importlib.import_module("jobctl.ranks.worker.attached").evaluate_and_exit(trainer)
    obstacle = _obstacle(args, is_trial)
    if obstacle:
        joining.stand_aside(obstacle)
        return None
    context = RankContext(args.process_index, args.world_size, first_on_node=args.local_process_index == 0)
    joining.require_ranks(args.world_size, context.spec)
    choice = None
    if context.rank == 0 and joining.take_turn(context, args.output_dir):
        choice = joining.choose_call(context, _settings_of(trainer), args.output_dir)
    choice = _from_rank_0(choice, args.world_size)
    if choice is None:
        joining.stand_aside("the program runs several trainers at once")
        return None
    return JoinedCall(context, choice)


def _obstacle(args: Any, is_trial: bool) -> str | None:
    if transformers_version() < _OLDEST_TRANSFORMERS:
        return f"the hook needs transformers 4.46 or later, and the job has {sys.modules['transformers'].__version__}"
    if is_trial:
        return "the Trainer runs a search of its own for hyperparameters"
    if args.world_size > 1 and not sys.modules["torch"].distributed.is_initialized():
        return "the Trainer's ranks do not use torch.distributed"
    return None


def _settings_of(trainer: Any) -> str:
    settings = {name: getattr(trainer.args, name) for name in _SETTINGS}
    with passing_over(TypeError):  # a stream has no length
        settings["rows"] = len(trainer.train_dataset)
    listed = ", ".join(f"{name} {value}" for name, value in settings.items())
    return f"{type(trainer).__name__} of {type(trainer.model).__name__}, {listed}"


def _from_rank_0(choice: calls.Choice | None, world_size: int) -> calls.Choice | None:
    box = [choice]
    if world_size > 1:
        sys.modules["torch"].distributed.broadcast_object_list(box, src=0)
    return box[0]


def _train(joined: JoinedCall, trainer: Any, go_on_from: Callable[[Any], Any], scripts_checkpoint: Any) -> Any:
    from jobctl.ranks.hook.callback import HookCallback  # which imports transformers

    with joined.training():
        callback = HookCallback(joined, trainer)
        trainer.add_callback(callback)
        _refuse_other_deepspeed_config(trainer.args)
        try:
            if joined.resume_from is None:
                output = go_on_from(scripts_checkpoint)
            else:
                reporting.let_torch_load_checkpoints()
                output_dir.restore(joined, trainer.args)
                output = go_on_from(str(joined.resume_from))
        except reporting.AlreadyTrained:
            output = _finish_without_training(joined, trainer)
        except Failure as failure:
            joining.fail(failure)
        finally:
            callback.remove()
        _name_final_model(joined, trainer)
        metrics = {name: value for name, value in output.metrics.items() if isinstance(value, (int, float))}
        joined.note_return(training_loss=float(output.training_loss), metrics=metrics)
    return output


def _name_final_model(joined: JoinedCall, trainer: Any) -> None:
    """The run's model/ gets the weights that `train()` has left in the trainer: the best, or else the last."""
    context = joined.context
    if context.rank != 0:
        return
    step = trainer.state.global_step
    if trainer.args.load_best_model_at_end and trainer.state.best_model_checkpoint:
        step = int(trainer.state.best_model_checkpoint.rpartition("-")[2])
    model_folder.write_scripts_choice(context.run, context.launch, model_folder.ScriptsChoice(joined.run_step(step)))


def _refuse_other_deepspeed_config(args: Any) -> None:
    ours = RankVariables.read().deepspeed_config
    if ours is None or not isinstance(args.deepspeed, str) or not os.path.isfile(args.deepspeed):
        return
    with passing_over(ValueError), open(args.deepspeed) as theirs:
        if json.load(theirs) != json.loads(ours.read_text()):
            cause = f"the program names the DeepSpeed config {args.deepspeed}, and the experiment names another"
            joining.fail(Failure("config_mismatch", f"{cause}; set deepspeed=none, or remove the program's"))


def _finish_without_training(joined: JoinedCall, trainer: Any) -> Any:
    """Leaves the trainer as a finished `train()` would. An earlier attempt was cut off in the code that follows."""
    from transformers.trainer_utils import TrainOutput

    state = trainer.state
    trainer._load_rng_state(str(joined.resume_from))
    if trainer.args.load_best_model_at_end and state.best_model_checkpoint:
        trainer._load_best_model()
    if joined.call.metrics:
        state.log_history.append({**joined.call.metrics, "step": state.global_step})
    trainer.control = trainer.callback_handler.on_train_end(trainer.args, state, trainer.control)
    trainer.is_in_train = False
    return TrainOutput(state.global_step, joined.call.training_loss, dict(joined.call.metrics))
