"""Puts jobctl in charge of when a Trainer saves, evaluates and stops."""

from typing import Any

import torch
from transformers import TrainerCallback

from jobctl.runs import attempts, checkpoints, evaluations
from jobctl.runs.checkpoints import Checkpoint
from jobctl.session.participant import Participant, Verdict
from jobctl.worker import restore, schedule, scoring
from jobctl.worker.failure import Failure

_FP16_BAD_STEPS = 20  # fp16 skips a step that overflows, and recovers


class Supervised:
    """Mixed in before a Trainer class."""

    args: Any
    conductor: "Conductor"
    optimizer_settings: list[dict[str, Any]] | None = None

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        optimizer = super().create_optimizer(*args, **kwargs)  # type: ignore[misc]
        # With an optimizer in DeepSpeed's own config, this is only a placeholder.
        if self.optimizer_settings is None and isinstance(optimizer, torch.optim.Optimizer):
            self.optimizer_settings = restore.settings_of(optimizer)
        return optimizer

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        loss = super().training_step(*args, **kwargs)  # type: ignore[misc]
        self.conductor.step_loss = self.conductor.step_loss + loss.detach()
        return loss

    def _get_output_dir(self, trial: Any) -> str:
        return str(checkpoints.partial_root(self.conductor.participant.run))

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        checkpoint = self.conductor.due
        assert checkpoint is not None
        self.args.save_only_model = not checkpoint.resumable
        with self.conductor.participant.saving(checkpoint):
            super()._save_checkpoint(*args, **kwargs)  # type: ignore[misc]

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """TRL would write one among the checkpoints at every save."""


class Conductor(TrainerCallback):
    def __init__(self, participant: Participant, trainer: Any) -> None:
        self.participant, self.trainer = participant, trainer
        self.step_loss: Any = 0.0
        self.due: Checkpoint | None = None
        self._verdict = Verdict()
        self._bad_steps = 0

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        participant = self.participant
        if args.world_size != participant.world_size:  # they would each train alone, without a word
            raise Failure("config_mismatch", f"the trainer sees {args.world_size} of {participant.world_size} ranks")
        if state.global_step >= state.max_steps:
            raise Failure("config_mismatch", f"step {state.global_step} is past the end; raise training.max_steps")
        if participant.resume_from:
            restore.reassert_settings(self.trainer, self.trainer.optimizer_settings)
            if restore.changes_rank_count(participant):
                restore.unshare_step_counts(self.trainer)
            self._catch_up_on_evaluation(state.global_step)
        if participant.rank == 0:
            batch = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
            print(f"training from step {state.global_step} to {state.max_steps}, {batch} samples a step")
        participant.journal.max_steps = state.max_steps
        participant.journal.begin_training()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        participant, step = self.participant, state.global_step
        loss, self.step_loss = self.step_loss, 0.0
        self._verdict = participant.confer(step, diverged=not torch.isfinite(loss).item())
        self._bad_steps = self._bad_steps + 1 if self._verdict.diverged else 0
        if self._bad_steps > (_FP16_BAD_STEPS if args.fp16 else 0):
            raise Failure("loss_diverged", f"the loss is NaN or infinite at step {step}")
        ends_epoch = abs(state.epoch - round(state.epoch)) < 1e-9
        self.due = schedule.checkpoint_after(
            step, state.max_steps, ends_epoch, self._verdict, participant.spec, participant.launch
        )
        control.should_save = self.due is not None
        control.should_log |= step >= state.max_steps
        control.should_training_stop |= self._verdict.stop

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if "loss" in logs:
            self.participant.journal.loss = float(logs["loss"])
            if state.is_world_process_zero:
                values = "  ".join(f"{name} {value:.4g}" for name, value in logs.items() if isinstance(value, float))
                print(f"step {state.global_step}/{state.max_steps}  {values}")

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        assert self.due is not None
        if state.is_world_process_zero:
            print(f"saved step {self.due.step}" + ("" if self.due.resumable else " (weights only)"))
        in_a_hurry = self._verdict.stop and not (self._verdict.by_user or self.due.last)
        if self.due.evaluate and not in_a_hurry:
            self._evaluate_here(self.due.step)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.participant.leave(stopping=self._verdict.stop)

    def _evaluate_here(self, step: int) -> None:
        if self.trainer.eval_dataset:
            scoring.evaluate(self.participant, self.trainer, self.trainer.model_wrapped, step)
            self.participant.journal.enter(attempts.TRAINING)

    def _catch_up_on_evaluation(self, step: int) -> None:
        """The last attempt may have had time to save, but not to evaluate."""
        participant = self.participant
        saved = checkpoints.read(checkpoints.path(participant.run, step))
        missed = (
            participant.rank == 0 and saved and saved.evaluate and not evaluations.read(participant.run, step).result
        )
        if participant.agreement.on_any_rank(bool(missed))[0]:
            self._evaluate_here(step)
