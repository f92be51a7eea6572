"""The hook's callback. The script's Trainer keeps its own schedule, and this adds the saves that the run needs.

After a step the Trainer pauses once to evaluate and save, and once more if the epoch or the training ends. jobctl
saves only at the step's last pause and after any evaluation, since a resumed Trainer would skip what came later.
"""

from __future__ import annotations

import math
import os
from typing import Any

from transformers import TrainerCallback

from jobctl.core.store import attempts
from jobctl.core.store.checkpoints import Checkpoint
from jobctl.ranks.failure import Failure
from jobctl.ranks.hook import output_dir, reporting
from jobctl.ranks.hook.joining import JoinedCall
from jobctl.ranks.hook.saving import Save
from jobctl.ranks.session.context import Verdict

_EPOCH_TOLERANCE = 1e-9  # the Trainer counts epochs in a float
_CANNOT_SAVE = "this Trainer's checkpoints lack the weights or the optimizer, so the run cannot go on from one"


class HookCallback(TrainerCallback):
    def __init__(self, joined: JoinedCall, trainer: Any) -> None:
        self._joined = joined
        self._context = joined.context
        self._journal = joined.context.journal
        self._trainer = trainer
        self._verdict = Verdict()
        self._is_at_epoch_end = False
        self._is_between_steps = False  # no gradient has been gathered since the last step
        self._awaits_evaluation = False
        self._metrics: dict[str, Any] = {}  # of this pause's evaluation
        self._save: Save | None = None  # under way
        self._saved: Checkpoint | None = None  # of this step, and nothing has happened since
        self._is_evaluated = False  # this step has a checkpoint that an evaluation job is to score
        self._can_save = True

    def remove(self) -> None:
        if self._save:
            self._save.undo()
        self._trainer.remove_callback(self)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        handler = self._trainer.callback_handler
        others = [callback for callback in handler.callbacks if callback is not self]
        handler.callbacks = [*others, self]  # last, to see what the others have asked for
        self._journal.max_steps = self._joined.run_step(state.max_steps)
        if self._joined.resume_from:
            _find_best_checkpoint(args, state)
            if not args.restore_callback_states_from_checkpoint:
                _restore_states(others, state)
            if self._joined.is_replay or state.global_step >= state.max_steps:
                raise reporting.AlreadyTrained
        if self._context.rank == 0:
            print(f"jobctl: attached to the Trainer, at step {state.global_step} of {state.max_steps}", flush=True)
        self._journal.begin_training()

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._is_between_steps = False
        self._awaits_evaluation = False
        self._abandon_save(control)
        if self._journal.beat.phase != attempts.STARTING:
            self._journal.enter(attempts.TRAINING)

    def on_substep_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._journal.mark_batch()

    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._journal.pulse()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        numbers = reporting.log_curves(self._journal, self._joined.run_step(state.global_step), logs or {})
        if not numbers or args.fp16:  # fp16 skips a step that overflows, and recovers
            return
        warning = None
        if not all(math.isfinite(numbers.get(name, 0)) for name in ("loss", "grad_norm")):
            warning = f"the loss or its gradient is NaN or infinite at step {state.global_step}"
        self._journal.warn("loss", warning)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._verdict = self._context.agree_after_step(
            self._joined.run_step(state.global_step), can_save=self._can_save
        )
        if self._verdict.enough:
            control.should_training_stop = True
        self._is_between_steps = True
        self._is_at_epoch_end = False
        self._saved = None
        self._is_evaluated = False
        self._pause(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._is_at_epoch_end = True
        self._abandon_save(control)
        self._pause(args, state, control)

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any = None, **_: Any) -> None:
        """With several sets to evaluate, the Trainer calls this for each."""
        if not self._awaits_evaluation:
            return
        self._metrics.update(metrics or {})
        self._abandon_save(control)
        is_scripts = control.should_save
        if args.save_strategy == "best":
            is_scripts = _is_new_best(args, state, self._metrics)
        self._begin_save(args, state, control, is_scripts=is_scripts)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        save = self._save
        self._save = None
        self._awaits_evaluation = False
        if save is None:
            return
        checkpoint = self._checkpoint(state, control, is_scripts=save.is_scripts)
        saved = save.commit(checkpoint)
        if saved:
            self._is_evaluated = saved.evaluate
        if saved and saved.resumable:
            self._saved = saved
        elif not save.is_scripts:
            self._can_save = False
            self._journal.warn("save", _CANNOT_SAVE)
        self._stop_if_asked(state, control)

    def _pause(self, args: Any, state: Any, control: Any) -> None:
        self._awaits_evaluation = control.should_evaluate
        if self._awaits_evaluation:
            self._metrics = {}
            self._saved = None  # an evaluation draws random numbers, and may count towards an early stop
            self._journal.enter(attempts.EVALUATING)
            return
        self._begin_save(args, state, control, is_scripts=control.should_save)
        if self._save is None:
            self._stop_if_asked(state, control)

    def _begin_save(self, args: Any, state: Any, control: Any, *, is_scripts: bool) -> None:
        is_called_for = self._verdict.save or control.should_training_stop
        has_moved_on = not self._is_between_steps and not control.should_training_stop
        is_needed = is_called_for and self._can_save and not has_moved_on and not self._has_saved(control)
        if is_scripts and not has_moved_on:
            self._save = Save(self._joined, args, state, is_scripts=True, is_needed=is_needed)
        elif is_needed and self._is_last_pause(state, control):
            self._save = Save(self._joined, args, state, is_scripts=False, is_needed=True)
            control.should_save = True

    def _abandon_save(self, control: Any) -> None:
        if self._save is None:
            return
        self._save.undo()
        if not self._save.is_scripts:
            control.should_save = False
        self._save = None

    def _has_saved(self, control: Any) -> bool:
        return self._saved is not None and self._saved.last == control.should_training_stop

    def _is_last_pause(self, state: Any, control: Any) -> bool:
        ends_epoch = abs(state.epoch - round(state.epoch)) < _EPOCH_TOLERANCE
        return self._is_at_epoch_end or not (ends_epoch or control.should_training_stop or control.should_epoch_stop)

    def _checkpoint(self, state: Any, control: Any, *, is_scripts: bool) -> Checkpoint:
        last = bool(control.should_training_stop)
        wanted = last or self._verdict.by_user
        is_scored = self._context.spec.evaluating is not None and (is_scripts or wanted or self._is_evaluated)
        return self._joined.new_checkpoint(state.global_step, wanted=wanted, evaluate=is_scored, last=last)

    def _stop_if_asked(self, state: Any, control: Any) -> None:
        """A call that has trained to its end returns, so that the script's own last save is made."""
        is_safe = self._saved is not None and self._is_last_pause(state, control)
        if self._verdict.stop and is_safe and not control.should_training_stop:
            self._joined.await_kill()


def _is_new_best(args: Any, state: Any, metrics: dict[str, Any]) -> bool:
    """As the Trainer is about to decide, under `save_strategy: best`."""
    name = str(args.metric_for_best_model).removeprefix("eval_")
    score = metrics.get(f"eval_{name}")
    if score is None or math.isnan(score):
        return False
    if state.best_metric is None:
        return True
    if args.greater_is_better:
        return bool(score > state.best_metric)
    return bool(score < state.best_metric)


def _find_best_checkpoint(args: Any, state: Any) -> None:
    """The state names the best by its old path. Without it, the Trainer would end on the last weights, silently."""
    step = getattr(state, "best_global_step", None)
    if step is None and state.best_model_checkpoint:
        step = int(state.best_model_checkpoint.rpartition("-")[2])
    if step is None:
        return
    folder = output_dir.checkpoint_in(args.output_dir, step)
    if folder.is_dir():
        state.best_model_checkpoint = str(folder)
    elif args.load_best_model_at_end and state.best_model_checkpoint and not os.path.isdir(state.best_model_checkpoint):
        cause = f"load_best_model_at_end needs {state.best_model_checkpoint}, which is gone"
        raise Failure("bad_checkpoint", f"{cause}; put it back, or start again with `jobctl resume --from-step 0`")


def _restore_states(callbacks: list[Any], state: Any) -> None:
    """Such as the patience that early stopping has used up. The Trainer saves it, and by default does not load it."""
    for name, stored in state.stateful_callbacks.items():
        states = stored if isinstance(stored, list) else [stored]
        named = [callback for callback in callbacks if type(callback).__name__ == name]
        for callback, its_state in zip(named, states[-len(named) :]):
            for attribute, value in its_state.get("attributes", {}).items():
                setattr(callback, attribute, value)
