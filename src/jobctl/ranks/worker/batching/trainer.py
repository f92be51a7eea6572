"""The overrides with which a Trainer takes a whole regrouped step as one batch."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from accelerate.utils import send_to_device

from jobctl.ranks.worker import compat
from jobctl.ranks.worker.batching import flat, unpadding
from jobctl.ranks.worker.batching.logged_means import LoggedMeans
from jobctl.ranks.worker.batching.regrouping import MicroBatch, Regrouping

_STEP = "micro_batches"


class RegroupedSteps:
    """A Trainer's mixin, which changes nothing until the trainer has a `stepper`."""

    train_dataset: Any
    stepper: "Stepper | None" = None

    def get_train_dataloader(self) -> Any:
        if self.stepper is None or self.stepper.is_streamed:
            return super().get_train_dataloader()  # type: ignore[misc]
        remove_unused_columns = compat.get(self, "_remove_unused_columns")
        return self.stepper.regrouping.loader(remove_unused_columns(self.train_dataset))

    def get_batch_samples(self, epoch_iterator: Any, *args: Any, **kwargs: Any) -> Any:
        if self.stepper is not None:  # the trainer takes a batch for a mapping
            epoch_iterator = ({_STEP: step} for step in epoch_iterator)
        return super().get_batch_samples(epoch_iterator, *args, **kwargs)  # type: ignore[misc]

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        compute = super().training_step  # type: ignore[misc]
        if self.stepper is None:
            return compute(model, inputs, *args, **kwargs)
        return self.stepper.take_step(model, inputs[_STEP], compute)

    def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        loss = super().compute_loss(*args, **kwargs)  # type: ignore[misc]
        if self.stepper is None:
            return loss
        return loss * self.stepper.weight

    def log(self, *args: Any, **kwargs: Any) -> None:
        if self.stepper is not None:
            self.stepper.means.hand_over()
        super().log(*args, **kwargs)  # type: ignore[misc]


class Stepper:
    """Computes the gradient of a step's micro-batches. It adds itself to the trainer."""

    def __init__(self, trainer: Any, regrouping: Regrouping, *, is_streamed: bool) -> None:
        args = trainer.args
        self.regrouping = regrouping
        self.is_streamed = is_streamed
        self.means = LoggedMeans(trainer)
        self.weight: Any = 1.0  # of the micro-batch that is being computed
        self._trainer = trainer
        self._has_tried_with_optimizer = False
        # FSDP keeps whole gradients while it puts off their exchange, so it does that only where it would have.
        self._defers_exchange = not args.deepspeed and (not args.fsdp or args.gradient_accumulation_steps > 1)
        rows_a_rank = args.per_device_train_batch_size * args.gradient_accumulation_steps
        compat.replace(args, "per_device_train_batch_size", rows_a_rank)
        compat.replace(args, "gradient_accumulation_steps", 1)
        compat.replace(trainer, "stepper", self)

    def take_step(self, model: Any, step: list[MicroBatch], compute: Callable[..., Any]) -> Any:
        """Returns this rank's loss. Its mean over the ranks is the step's, and so is that of the gradients."""
        self._try_heaviest_batch(model, compute)
        trainer = self._trainer
        items = torch.tensor(sum(batch.items for batch in step), device=trainer.args.device)
        torch.distributed.all_reduce(items)
        weight_of_item = trainer.args.world_size / items.clamp(min=1)
        loss = 0
        for number, batch in enumerate(step, 1):
            with self._computing(model, batch, batch.items * weight_of_item, exchanges=number == len(step)):
                loss += compute(model, dict(batch.inputs))
            trainer.current_flos += float(trainer.floating_point_ops(batch.inputs))
        return loss

    def _try_heaviest_batch(self, model: Any, compute: Callable[..., Any]) -> None:
        """So that a run which will run out of memory does so at once. It leaves no trace in the training."""
        trainer = self._trainer
        if self._has_tried_with_optimizer or not self.regrouping.trial:
            return
        self._has_tried_with_optimizer = trainer.state.global_step > 0  # which makes its state in the first step
        device = trainer.args.device
        gpus = [device] if device.type == "cuda" else []
        with torch.random.fork_rng(gpus), trainer.jobctl_callback.meter.not_counting():
            for number, batch in enumerate(self.regrouping.trial, 1):
                # DeepSpeed would also step, so there the zeros wait for the real gradients.
                exchanges = number == len(self.regrouping.trial) and not trainer.args.deepspeed
                with self._computing(model, batch, 0.0, exchanges=exchanges):
                    compute(model, dict(batch.inputs))
        if not trainer.args.deepspeed:
            model.zero_grad()

    @contextlib.contextmanager
    def _computing(self, model: Any, batch: MicroBatch, weight: Any, *, exchanges: bool) -> Iterator[None]:
        trainer = self._trainer
        accelerator = trainer.accelerator
        compat.get(accelerator.gradient_state, "_set_sync_gradients")(exchanges)
        with contextlib.ExitStack() as stack:
            if self._defers_exchange and not exchanges:
                stack.enter_context(accelerator.no_sync(model))
            self._enter_flat_blocks(stack, batch)
            stack.enter_context(self.means.collecting(batch.items))
            self.weight = weight
            yield
        self.weight = 1.0

    def _enter_flat_blocks(self, stack: contextlib.ExitStack, batch: MicroBatch) -> None:
        trainer = self._trainer
        kernel = self.regrouping.kernel
        if kernel is None or batch.flat_lengths is None:
            return
        device = trainer.args.device
        models = [trainer.model]
        if getattr(trainer, "ref_model", None) is not None:
            models.append(trainer.ref_model)
        stack.enter_context(flat.attending(models, kernel, batch.flat_lengths, device))
        if batch.flat_inputs:
            inputs, flat_inputs = send_to_device([batch.inputs, batch.flat_inputs], device)
            stack.enter_context(unpadding.unpadded(models, inputs, flat_inputs))
