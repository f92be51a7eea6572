"""A Trainer that the user's own script has built: it reports progress, saves and continues, and is evaluated."""

import contextlib
import dataclasses
import os
import sys
from typing import Any

from transformers import TrainerCallback
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
from transformers.trainer_utils import TrainOutput

from jobctl.core.store import attempts, checkpoints, model_folder
from jobctl.core.store.spec import Interval
from jobctl.ranks.session.context import RankContext, Verdict, this_rank
from jobctl.ranks.worker import compat, restore
from jobctl.ranks.worker.callback import JobctlCallback
from jobctl.ranks.worker.evaluation import results
from jobctl.ranks.worker.failure import Failure
from jobctl.ranks.worker.trainer import TrainerHooks, with_mixins

_NOT_SCORES = ("runtime", "_per_second", "epoch", "model_preparation_time", "num_tokens")


class _AlreadyTrained(Exception):
    pass


class _ScriptCallback(JobctlCallback):
    """Follows the script's own arguments for when to save and evaluate."""

    def __init__(self, context: RankContext, trainer: Any) -> None:
        super().__init__(context, trainer, None)
        args, spec = trainer.args, context.spec
        saving = dataclasses.replace(
            spec.saving, every=_interval(args.save_strategy, args.save_steps), weights_only=args.save_only_model
        )
        every = _interval(args.eval_strategy, args.eval_steps) if args.eval_strategy != "no" else None
        self.spec = dataclasses.replace(
            spec, saving=saving, evaluating=spec.evaluating and dataclasses.replace(spec.evaluating, every=every)
        )
        self._in_other_jobs = spec.evaluating is not None and not spec.evaluating.has_benchmarks
        # jobctl cannot tell which checkpoint the script will want back, so then it keeps them all.
        self._limit = None if args.load_best_model_at_end and not self._in_other_jobs else args.save_total_limit

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        saved = self.context.resume_from and checkpoints.read(self.context.resume_from)
        if saved and (state.global_step >= state.max_steps or (saved.last and saved.launch == self.context.launch)):
            self._take_best(args, state)
            raise _AlreadyTrained
        super().on_train_begin(args, state, control, **kwargs)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        super().on_step_end(args, state, control, **kwargs)
        control.should_evaluate &= not (self._in_other_jobs or self.verdict.stop)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        super().on_epoch_end(args, state, control, **kwargs)
        control.should_evaluate &= not (self._in_other_jobs or self.verdict.stop)

    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.context.journal.pulse()

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.save_strategy == "best":  # the trainer decides only after this
            self._plan(state.global_step, state.max_steps, False, Verdict(by_user=True))

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        super().on_train_end(args, state, control, **kwargs)
        if not self.is_complete:
            raise SystemExit(0)  # what follows train() in the script is for a finished model
        self._take_best(args, state)

    def _take_best(self, args: Any, state: Any) -> None:
        if not args.load_best_model_at_end:
            return
        run = self.context.run
        if self.context.rank == 0:
            choice = model_folder.ScriptsChoice(state.best_global_step)
            model_folder.write_scripts_choice(run, self.context.launch, choice)
        best = state.best_global_step and checkpoints.path(run, state.best_global_step)
        if best and best.is_dir():
            state.best_model_checkpoint = str(best)
            self.trainer._load_best_model()

    def _plan(self, *args: Any) -> None:
        super()._plan(*args)
        self.due = self.due and dataclasses.replace(self.due, limit=self._limit)


class _Attached(TrainerHooks):
    state: Any

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        context = this_rank()
        if context.eval_step is not None:
            _evaluate(context, self, context.eval_step)
            raise SystemExit(0)
        _ScriptCallback(context, self)
        own = None if resume_from_checkpoint is True else resume_from_checkpoint  # the run's checkpoints are jobctl's
        try:
            return super().train(str(context.resume_from) if context.resume_from else own, *args, **kwargs)  # type: ignore[misc]
        except _AlreadyTrained:  # the last attempt ended in what the script does afterwards
            return TrainOutput(self.state.global_step, 0.0, {})
        except Failure as failure:
            failure.report()
            sys.stdout.flush()
            os._exit(1)  # an orderly exit would wait for the other ranks

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super()._save_checkpoint(*args, **kwargs)
        self.state.best_model_checkpoint = None  # it would name the folder from before the commit


def attach(trainer: Any) -> None:
    this_rank()
    own_class = type(trainer)

    def train(*args: Any, **kwargs: Any) -> Any:
        """Until now, the trainer is as the script made it."""
        trainer.__class__ = with_mixins(own_class, _Attached)
        del trainer.train
        return trainer.train(*args, **kwargs)

    trainer.train = train


def _interval(strategy: Any, steps: float | None) -> Interval:
    return Interval(steps if strategy == "steps" else None, epoch=strategy == "epoch")


def _evaluate(context: RankContext, trainer: Any, step: int) -> None:
    """The script's own evaluation, on the weights of one checkpoint."""

    class Pulse(TrainerCallback):
        def on_prediction_step(self, *_: Any, **__: Any) -> None:
            context.journal.pulse()

    context.journal.enter(attempts.EVALUATING)
    trainer.callback_handler.callbacks = [Pulse()]  # a tracker would open a second run
    sharded = is_deepspeed_zero3_enabled()
    gathered: Any = contextlib.nullcontext()
    if sharded:
        import deepspeed

        gathered = deepspeed.zero.GatheredParameters(list(trainer.model.parameters()), modifier_rank=0)
    compat.replace(trainer, "is_deepspeed_enabled", sharded)  # ZeRO-1 and -2 refuse to only evaluate
    compat.replace(trainer, "is_fsdp_enabled", False)
    with gathered:
        restore.load_weights(trainer.model, checkpoints.path(context.run, step))
    found = trainer.evaluate()
    if context.rank == 0:
        scores = {name.removeprefix("eval_"): value for name, value in found.items() if not name.endswith(_NOT_SCORES)}
        results.record(
            context, step, {name: float(value) for name, value in scores.items() if isinstance(value, int | float)}
        )
