"""The wrapper of Lightning's `Trainer.fit`, and its callback."""

from __future__ import annotations

import contextlib
import functools
import signal
from typing import Any

from jobctl.core.store.rank_variables import RankVariables
from jobctl.ranks.failure import Failure
from jobctl.ranks.hook import joining
from jobctl.ranks.hook.joining import JoinedCall
from jobctl.ranks.session.context import RankContext, Verdict

_FILE = "lightning.ckpt"
_LOSS_NAMES = ("loss", "train_loss", "train/loss")


def wrap_fit(trainer_class: Any, callback_class: type) -> None:
    fit = trainer_class.fit

    @functools.wraps(fit)
    def fit_in_run(trainer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        if not joining.may_join() or RankVariables.read().is_evaluation:
            return fit(trainer, model, *args, **kwargs)
        obstacle = _obstacle(trainer, args)
        if obstacle:
            joining.stand_aside(obstacle)
            return fit(trainer, model, *args, **kwargs)
        try:
            joined = _join(trainer, model)
        except Failure as failure:
            joining.fail(failure)
        if joined.resume_from:
            kwargs["ckpt_path"] = str(joined.resume_from / _FILE)
        with contextlib.ExitStack() as joined_while:
            callback = type("JobctlCallback", (_Callback, callback_class), {})(joined, joined_while)
            trainer.callbacks.append(callback)
            try:
                result = fit(trainer, model, *args, **kwargs)
            finally:
                trainer.callbacks.remove(callback)
            if callback.has_turn:
                joined.note_return()
        return result

    trainer_class.fit = fit_in_run


def _obstacle(trainer: Any, args: tuple[Any, ...]) -> str | None:
    launcher = type(trainer.strategy.launcher).__name__
    if launcher in ("_MultiProcessingLauncher", "_XLALauncher"):
        return "Lightning spawns its ranks from within the process; use strategy='ddp'"
    if any(type(callback).__name__ in ("LearningRateFinder", "BatchSizeFinder") for callback in trainer.callbacks):
        return "this fit() is a search of Lightning's tuner"
    if len(args) > 3:
        return "the program passes ckpt_path to fit() by position"
    return None


def _join(trainer: Any, model: Any) -> JoinedCall:
    """The ranks have not met yet, so each works out for itself where to go on from."""
    context = RankContext(trainer.global_rank, trainer.world_size, first_on_node=trainer.local_rank == 0)
    settings = f"Lightning of {type(model).__name__}, max_steps {trainer.max_steps}, max_epochs {trainer.max_epochs}"
    return JoinedCall(context, joining.choose_call(context, settings, trainer.default_root_dir))


class _Callback:
    def __init__(self, joined: JoinedCall, joined_while: contextlib.ExitStack) -> None:
        self.has_turn = False
        self._joined = joined
        self._context = joined.context
        self._joined_while = joined_while
        self._step = 0

    def on_fit_start(self, trainer: Any, _: Any) -> None:
        """Only now has Lightning numbered the ranks."""
        context = self._context
        context.renumber(trainer.global_rank, trainer.world_size, in_environment=False)
        try:
            joining.require_ranks(trainer.world_size, context.spec)
            has_turn = context.rank == 0 and joining.take_turn(context, trainer.default_root_dir)
        except Failure as failure:
            joining.fail(failure)
        self.has_turn = context.agreement.is_true_on_any_rank(has_turn)
        if not self.has_turn:
            joining.stand_aside("the program runs several trainers at once")
            return
        self._joined_while.enter_context(self._joined.training())
        if self._joined.is_replay:
            trainer.should_stop = True

    def on_train_start(self, trainer: Any, _: Any) -> None:
        if not self.has_turn:
            return
        with contextlib.suppress(ValueError):  # outside the main thread, where Lightning has set no handler either
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Lightning's own would end the training
        self._step = trainer.global_step
        total_steps = trainer.estimated_stepping_batches
        if 0 < total_steps < float("inf"):
            self._context.journal.max_steps = self._joined.run_step(int(total_steps))
        self._context.journal.begin_training()

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        if self.has_turn:
            self._context.journal.pulse()

    def on_train_batch_end(self, trainer: Any, _: Any, outputs: Any, *__: Any, **___: Any) -> None:
        if not self.has_turn:
            return
        journal = self._context.journal
        journal.pulse()
        if trainer.global_step == self._step:  # it is still accumulating
            return
        self._step = trainer.global_step
        step = self._joined.run_step(self._step)
        if self._step % trainer.log_every_n_steps == 0:
            journal.log(step, _losses(trainer, outputs))
        verdict = self._context.agree_after_step(step)
        if verdict.enough:
            trainer.should_stop = True
        if verdict.save:
            self._save(trainer, verdict, last=False)
        if verdict.stop:
            self._joined.await_kill()

    def on_train_end(self, trainer: Any, _: Any) -> None:
        if self.has_turn and not self._joined.is_replay:
            self._save(trainer, Verdict(), last=True)

    def _save(self, trainer: Any, verdict: Verdict, *, last: bool) -> None:
        wanted = last or verdict.by_user
        is_scored = wanted and self._context.spec.evaluating is not None
        checkpoint = self._joined.new_checkpoint(trainer.global_step, wanted=wanted, evaluate=is_scored, last=last)
        with self._context.saving(checkpoint) as folder:
            trainer.save_checkpoint(folder / _FILE, weights_only=False)


def _losses(trainer: Any, outputs: Any) -> dict[str, float]:
    """The loss that the module has logged, or else the one that its step returned."""
    for name in _LOSS_NAMES:
        if name in trainer.callback_metrics:
            return {"loss": float(trainer.callback_metrics[name])}
    if isinstance(outputs, dict) and outputs.get("loss") is not None:
        return {"loss": float(outputs["loss"]) * trainer.accumulate_grad_batches}
    return {}
