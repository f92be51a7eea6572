"""The callback that puts jobctl in charge of when a Trainer saves, evaluates and stops."""

import dataclasses
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from transformers import TrainerCallback
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled

from jobctl.core.store import attempts, batching, checkpoints, evaluations
from jobctl.core.store.checkpoints import Checkpoint
from jobctl.core.units import counted
from jobctl.ranks.failure import Failure
from jobctl.ranks.hook import reporting
from jobctl.ranks.session.context import RankContext, Verdict
from jobctl.ranks.worker import (
    compat,
    health,
    heartbeats,
    merging,
    ranks,
    restore,
    row_order,
    saver,
    schedule,
    trackers,
)
from jobctl.ranks.worker.batching import suitability
from jobctl.ranks.worker.evaluation import results, scoring
from jobctl.ranks.worker.meter import Meter

if TYPE_CHECKING:
    from jobctl.ranks.worker.tasks.base import Task

_FP16_BAD_STEPS = 20  # fp16 skips a step that overflows, and recovers
_USAGE_EVERY_STEPS = 100
_EPOCH_TOLERANCE = 1e-9  # the trainer counts epochs in a float


class JobctlCallback(TrainerCallback):
    """jobctl's callback, which adds itself to the trainer. It must come last, to see what the others have asked for."""

    def __init__(self, context: RankContext, trainer: Any, task: "Task | None") -> None:
        """`task` is None in a user's own script."""
        self.context = context
        self.spec = context.spec
        self.trainer = trainer
        self.task = task
        self.feed = task.feed if task else None
        self.owns_optimizer = trainer.optimizer is None
        self.step_loss: Any = 0.0
        self.due: Checkpoint | None = None  # the checkpoint to save after this step
        self.verdict = Verdict()
        self.is_complete = False
        self._saver: saver.Saver | None = None  # a script may read its checkpoints, so they are whole at once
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
        has_sharded_weights = bool(args.fsdp) or is_deepspeed_zero3_enabled()
        self.meter = Meter(context, self.trainer.model, args.device, has_sharded_weights=has_sharded_weights)
        self._hooks += self.meter.hooks
        if self.task:
            self._begin_task(self.task, state)
        for model in (self.trainer.model, getattr(self.trainer, "ref_model", None)):
            if model is not None:
                self._hooks += heartbeats.at_each_forward_pass(model, context.journal.pulse)
        context.journal.max_steps = state.max_steps
        if context.resume_from:
            self._after_restoring(context.resume_from, state)
        if state.global_step == 0:
            self._save_baseline(args, state, control)
        if context.rank == 0:
            trackers.note_begun(context, self.trainer)
            _print_start(args, state)
        self._judge_loss(args, state)
        context.journal.begin_training()
        self.meter.resume()

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        epoch = int(state.epoch + _EPOCH_TOLERANCE)
        row_order.set_epoch(self.trainer.sampler, args, epoch)
        if self.task and self.task.regrouping:
            self.task.regrouping.set_epoch(epoch)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        step = state.global_step
        is_loss_finite = torch.isfinite(self.step_loss).item()
        self.step_loss = 0.0
        self.verdict = self.context.agree_after_step(
            step, diverged=not is_loss_finite, enough=control.should_training_stop
        )
        self.meter.end_step()
        self._fail_if_diverged(args, step)
        if self._saver:
            self._saver.raise_if_copy_failed()

        verdict = self.verdict
        if control.should_save:  # another callback has asked for it
            verdict = dataclasses.replace(verdict, by_user=True)
        self._plan_checkpoint(state, verdict, ends_epoch=self._ends_epoch(state))
        control.should_save = self.due is not None
        if self.verdict.enough:
            control.should_log = True
        if self.verdict.stop or self.verdict.enough:
            control.should_training_stop = True

        is_second_step = step == self.context.resumed_step + 2
        if self.due or is_second_step or step % _USAGE_EVERY_STEPS == 0:
            self.meter.record()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if control.should_save and self.due is None:
            self._plan_checkpoint(state, Verdict(by_user=True), ends_epoch=True)
        else:
            control.should_save = False  # this step is saved already

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if "loss" not in logs:
            return
        numbers = reporting.log_curves(self.context.journal, state.global_step, logs)
        self._judge_loss(args, state)
        if state.is_world_process_zero and self.task:
            if self.feed:  # to the trainer, a feed is one endless epoch
                numbers.pop("epoch", None)
            shown = "  ".join(f"{name} {value:.4g}" for name, value in numbers.items())
            print(f"step {state.global_step}/{state.max_steps}  {shown}")

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        saved = self.due
        assert saved is not None
        if self._saver and self._saver.is_copying:
            self.meter.resume()
            return
        if saved.last:
            self.is_complete = True
        if state.is_world_process_zero:
            saver.announce(saved)
        if self.task and saved.resumable and self.context.rank == 0:
            restore.discard_converted(self.context)
        if self.task and saved.last and self.task.settings["merge_lora"]:
            merging.merge_saved(self.task, saved.step)

        must_make_way = self.verdict.stop and not self.verdict.by_user and not saved.last
        if self._is_evaluated_here(saved) and not must_make_way:
            self._evaluate_here(saved.step)
        if saved.rung and self.context.is_halted():
            control.should_training_stop = True
            self.verdict = Verdict(stop=True)
        self.meter.resume()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self.is_complete and not self.verdict.stop:  # another callback has ended it between two steps
            self._plan_checkpoint(state, Verdict(enough=True), ends_epoch=False)
            self._save_now(args, state, control)
        self._await_copy()
        for hook in self._hooks:  # a script may go on to pickle its model
            hook.remove()
        self.context.leave(stopping=not self.is_complete)

    def saving(self, checkpoint: Checkpoint) -> AbstractContextManager[Path]:
        """The folder to write a checkpoint into."""
        if self._saver is None:
            return self.context.saving(checkpoint)
        training_ends = checkpoint.last or self.verdict.stop
        is_needed_at_once = self.verdict.by_user or self._is_evaluated_here(checkpoint)
        return self._saver.saving(checkpoint, can_wait=not training_ends and not is_needed_at_once)

    def _await_copy(self) -> None:
        if self._saver:
            self._saver.await_copy()

    def _begin_task(self, task: "Task", state: Any) -> None:
        context = self.context
        if task.regrouping:
            task.regrouping.begin(state.max_steps)
            self.meter.is_unpadded = task.regrouping.kernel is not None
        self._saver = saver.Saver(context, self.trainer, has_adapter=task.settings["lora"] is not None)
        if context.rank == 0:
            chosen = suitability.describe(task)
            batching.write(context.run, context.attempt, chosen)
            if chosen.description:
                print(chosen.description)

    def add_to_checkpoint(self, folder: Path, checkpoint: Checkpoint) -> None:
        if self.feed and checkpoint.resumable:
            self.feed.save(folder, self.context.rank)
        if self.task and self.context.rank == 0 and checkpoint.has_model:
            self.task.add_to_model(folder)

    def _fail_if_diverged(self, args: Any, step: int) -> None:
        if not self.verdict.diverged:
            self._bad_steps = 0
            return
        self._bad_steps += 1
        may_recover = args.fp16 and self._bad_steps <= _FP16_BAD_STEPS
        if not may_recover:
            self._await_copy()  # which may be the last good checkpoint
            raise Failure("loss_diverged", f"the loss is NaN or infinite at step {step}")

    def _ends_epoch(self, state: Any) -> bool:
        if self.feed:
            return self.feed.ends_epoch(state.global_step)
        return bool(abs(state.epoch - round(state.epoch)) < _EPOCH_TOLERANCE)

    def _plan_checkpoint(self, state: Any, verdict: Verdict, *, ends_epoch: bool) -> None:
        self.due = schedule.checkpoint_after(
            state.global_step, state.max_steps, ends_epoch, verdict, self.spec, self.context.launch
        )
        if self.due and self._saver:
            self.due = self._saver.without_needless_model(self.due)

    def _save_now(self, args: Any, state: Any, control: Any) -> None:
        save_checkpoint = compat.get(self.trainer, "_save_checkpoint")
        save_checkpoint(self.trainer.model_wrapped, None)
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
        was_due = saved is not None and self._is_evaluated_here(saved)
        if self._lacks_evaluation(state.global_step, is_due=was_due):
            self._evaluate_here(state.global_step)

    def _save_baseline(self, args: Any, state: Any, control: Any) -> None:
        context = self.context
        rule = self.spec.evaluating
        if rule is None or not rule.baseline:
            return
        awaits_its_job = rule.in_own_job and checkpoints.read(checkpoints.path(context.run, 0)) is not None
        if self._lacks_evaluation(0, is_due=not awaits_its_job):
            self.due = Checkpoint(0, context.launch, context.world_size, resumable=False, wanted=False, evaluate=True)
            self._save_now(args, state, control)
            context.journal.enter(attempts.STARTING)

    def _is_evaluated_here(self, checkpoint: Checkpoint) -> bool:
        if checkpoint.rung:
            return True
        rule = self.spec.evaluating
        if rule and rule.in_own_job:
            return False
        return checkpoint.evaluate

    def _lacks_evaluation(self, step: int, *, is_due: bool) -> bool:
        """Rank 0's answer, on every rank."""
        context = self.context
        is_lacking = context.rank == 0 and is_due and not evaluations.read(context.run, step).result
        return context.agreement.is_true_on_any_rank(is_lacking)

    def _evaluate_here(self, step: int) -> None:
        context = self.context
        task = self.task
        if task is None or not task.evaluation_sets:
            return
        context.journal.enter(attempts.EVALUATING)
        metrics = scoring.score(task, step)
        compat.forget_zero3_trace(self.trainer)
        ranks.on_first(lambda: results.record(context, step, metrics, task.merge_if_asked_for))
        context.look_again()
        context.journal.enter(attempts.TRAINING)

    def _judge_loss(self, args: Any, state: Any) -> None:
        if self.context.rank != 0:
            return
        journal = self.context.journal
        history = state.log_history
        journal.first_loss = _first_loss(history)
        if len(history) > 40:  # its start and its end tell enough
            history = history[:10] + history[-30:]
        journal.warn("loss", health.loss_warning(history, args.get_warmup_steps(state.max_steps)))


def _first_loss(history: list[dict[str, float]]) -> float | None:
    """None for GRPO, whose loss is near zero by design."""
    for log in history:
        if "loss" in log and "reward" not in log:
            return log["loss"]
    return None


def _print_start(args: Any, state: Any) -> None:
    batch_size = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
    workers = counted(args.dataloader_num_workers * args.world_size, "data-loader worker")
    print(
        f"training from step {state.global_step} to {state.max_steps}; global batch size {batch_size}, {workers} in all"
    )
