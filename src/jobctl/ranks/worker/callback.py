"""The callback that puts jobctl in charge of when a Trainer saves, evaluates and stops."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from transformers import TrainerCallback

from jobctl.core.store import attempts, checkpoints, evaluations
from jobctl.core.store.checkpoints import Checkpoint
from jobctl.core.units import counted
from jobctl.ranks.session.context import RankContext, Verdict
from jobctl.ranks.worker import health, heartbeats, merging, ranks, restore, row_order, schedule, trackers
from jobctl.ranks.worker.evaluation import results, scoring
from jobctl.ranks.worker.failure import Failure
from jobctl.ranks.worker.meter import Meter

if TYPE_CHECKING:
    from jobctl.ranks.worker.tasks.base import Task

_FP16_BAD_STEPS = 20  # fp16 skips a step that overflows, and recovers
_USAGE_EVERY_STEPS = 100


class JobctlCallback(TrainerCallback):
    """It must be the last callback, so that it sees what the others have asked for."""

    def __init__(self, context: RankContext, trainer: Any, task: "Task | None") -> None:
        """`task` is None in a user's own script."""
        self.context, self.trainer, self.task, self.spec = context, trainer, task, context.spec
        self.feed = task.feed if task else None
        self.owns_optimizer = trainer.optimizer is None
        self.step_loss: Any = 0.0
        self.due: Checkpoint | None = None
        self.verdict = Verdict()
        self.is_complete = False
        self._bad_steps = 0
        self._hooks: list[Any] = []
        trainer.jobctl_callback = self
        trainer.add_callback(self)
        trackers.continue_curves(context, trainer)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        context = self.context
        if args.world_size != context.world_size:  # they would each train alone, without a word
            raise Failure("config_mismatch", f"the trainer sees {args.world_size} of {context.world_size} ranks")
        if state.global_step >= state.max_steps:
            raise Failure("config_mismatch", f"step {state.global_step} is past the end; raise training.max_steps")
        self.meter = Meter(context, self.trainer.model, args.device)
        for model in (self.trainer.model, getattr(self.trainer, "ref_model", None)):
            if model is not None:
                self._hooks += heartbeats.at_each_forward_pass(model, context.journal.pulse)
        context.journal.max_steps = state.max_steps
        if context.resume_from:
            self._after_restoring(context.resume_from, state)
        if state.global_step == 0:
            self._save_baseline(args, state, control)
        if context.rank == 0:
            batch = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
            workers = counted(args.dataloader_num_workers * args.world_size, "data-loader worker")
            print(
                f"training from step {state.global_step} to {state.max_steps}; "
                f"global batch size {batch}, {workers} in all"
            )
        self._judge_loss(args, state)
        context.journal.begin_training()
        self.meter.resume()

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        row_order.set_epoch(self.trainer.sampler, args, int(state.epoch + 1e-9))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        context, step = self.context, state.global_step
        loss, self.step_loss = self.step_loss, 0.0
        self.verdict = context.agree_after_step(
            step, diverged=not torch.isfinite(loss).item(), enough=control.should_training_stop
        )
        self.meter.end_step()
        self._bad_steps = self._bad_steps + 1 if self.verdict.diverged else 0
        if self._bad_steps > (_FP16_BAD_STEPS if args.fp16 else 0):
            raise Failure("loss_diverged", f"the loss is NaN or infinite at step {step}")
        ends_epoch = self.feed.ends_epoch(step) if self.feed else abs(state.epoch - round(state.epoch)) < 1e-9
        verdict = dataclasses.replace(self.verdict, by_user=True) if control.should_save else self.verdict
        self._plan(step, state.max_steps, ends_epoch, verdict)
        control.should_save = self.due is not None
        control.should_log |= self.verdict.enough
        control.should_training_stop |= self.verdict.stop or self.verdict.enough
        if self.due or step % _USAGE_EVERY_STEPS == 0 or step == context.resumed_step + 2:
            self.meter.record()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if control.should_save and self.due is None:
            self._plan(state.global_step, state.max_steps, True, Verdict(by_user=True))
        else:
            control.should_save = False  # this step is saved already

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if "loss" in logs:
            numbers = {name: value for name, value in logs.items() if isinstance(value, float)}
            self.context.journal.log(state.global_step, numbers | {"loss": float(logs["loss"])})
            self._judge_loss(args, state)
            if state.is_world_process_zero and self.task:
                shown = {
                    name: value
                    for name, value in logs.items()
                    if isinstance(value, float) and not (self.feed and name == "epoch")
                }
                print(
                    f"step {state.global_step}/{state.max_steps}  "
                    + "  ".join(f"{name} {value:.4g}" for name, value in shown.items())
                )

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        assert self.due is not None
        self.is_complete |= self.due.last
        if state.is_world_process_zero:
            print(f"saved step {self.due.step}" + ("" if self.due.resumable else " (weights only)"))
        if self.task and self.due.resumable and self.context.rank == 0:
            restore.discard_converted(self.context)
        if self.task and self.due.last and self.task.settings["merge_lora"]:
            merging.merge_saved(self.task, self.due.step)
        in_a_hurry = self.verdict.stop and not (self.verdict.by_user or self.due.last)
        if self._is_evaluated_here(self.due) and not in_a_hurry:
            self._evaluate_here(self.due.step)
        if self.due.rung and self.context.is_halted():
            control.should_training_stop, self.verdict = True, Verdict(stop=True)
        self.meter.resume()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not (self.is_complete or self.verdict.stop):  # another callback has ended it between two steps
            self._plan(state.global_step, state.max_steps, False, Verdict(enough=True))
            self._save_now(args, state, control)
        for hook in self._hooks:  # a script may go on to pickle its model
            hook.remove()
        self.context.leave(stopping=not self.is_complete)

    def add_to_checkpoint(self, folder: Path, checkpoint: Checkpoint) -> None:
        if self.feed and checkpoint.resumable:
            self.feed.save(folder, self.context.rank)
        task = self.task
        if task and self.context.rank == 0:
            task.add_to_model(folder)

    def _plan(self, step: int, max_steps: int, ends_epoch: bool, verdict: Verdict) -> None:
        self.due = schedule.checkpoint_after(step, max_steps, ends_epoch, verdict, self.spec, self.context.launch)

    def _save_now(self, args: Any, state: Any, control: Any) -> None:
        self.trainer._save_checkpoint(self.trainer.model_wrapped, None)
        self.on_save(args, state, control)

    def _after_restoring(self, folder: Path, state: Any) -> None:
        context = self.context
        if self.owns_optimizer:
            restore.reassert_settings(self.trainer, self.trainer.optimizer_settings)
        if restore.changes_rank_count(context):
            restore.unshare_step_counts(self.trainer)
        if context.first_on_node:
            checkpoints.flush(folder)  # reading has put it in the page cache
        if self.task:
            self.task.on_resume()
        # The last attempt may have had time to save, but not to evaluate.
        saved = checkpoints.read(checkpoints.path(context.run, state.global_step))
        if self._lacks_evaluation(state.global_step, saved is not None and self._is_evaluated_here(saved)):
            self._evaluate_here(state.global_step)

    def _save_baseline(self, args: Any, state: Any, control: Any) -> None:
        context, rule = self.context, self.spec.evaluating
        if not (rule and rule.baseline):
            return
        waits = rule.in_own_job and checkpoints.read(checkpoints.path(context.run, 0))
        if self._lacks_evaluation(0, not waits):
            self.due = Checkpoint(0, context.launch, context.world_size, resumable=False, wanted=False, evaluate=True)
            self._save_now(args, state, control)
            context.journal.enter(attempts.STARTING)

    def _is_evaluated_here(self, checkpoint: Checkpoint) -> bool:
        rule = self.spec.evaluating
        return checkpoint.rung or (checkpoint.evaluate and not (rule and rule.in_own_job))

    def _lacks_evaluation(self, step: int, is_due: bool) -> bool:
        context = self.context
        missed = context.rank == 0 and is_due and not evaluations.read(context.run, step).result
        return context.agreement.on_any_rank(missed)[0]

    def _evaluate_here(self, step: int) -> None:
        context, task = self.context, self.task
        if task and task.sets:
            context.journal.enter(attempts.EVALUATING)
            metrics = scoring.score(task, step)
            ranks.on_first(
                lambda: results.record(context, step, metrics, task.merge if task.settings["merge_lora"] else None)
            )
            context.look_again()
            context.journal.enter(attempts.TRAINING)

    def _judge_loss(self, args: Any, state: Any) -> None:
        if self.context.rank == 0:
            journal, history = self.context.journal, state.log_history
            journal.first_loss = next(
                (each["loss"] for each in history if "loss" in each and "reward" not in each), None
            )
            telling = history if len(history) <= 40 else history[:10] + history[-30:]
            journal.warn("loss", health.loss_warning(telling, args.get_warmup_steps(state.max_steps)))
