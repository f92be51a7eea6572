"""The hooks that let jobctl save a Trainer's checkpoints, and see its steps."""

import inspect
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

import torch

from jobctl.core.store import checkpoints
from jobctl.ranks.session.context import RankContext
from jobctl.ranks.worker import compat, restore
from jobctl.ranks.worker.data.feed import Feed
from jobctl.ranks.worker.meter import Meter


class Callback(Protocol):
    """The part of jobctl's callback that the hooks use."""

    context: RankContext
    meter: Meter
    due: checkpoints.Checkpoint | None
    step_loss: Any

    @property
    def task(self) -> object: ...

    @property
    def feed(self) -> Feed | None: ...

    @property
    def owns_optimizer(self) -> bool: ...

    def saving(self, checkpoint: checkpoints.Checkpoint) -> AbstractContextManager[Path]: ...

    def add_to_checkpoint(self, folder: Path, checkpoint: checkpoints.Checkpoint) -> None: ...


class TrainerHooks:
    """Overrides of a Trainer's methods, mixed in before its class."""

    args: Any
    model: Any
    jobctl_callback: Callback
    optimizer_settings: list[dict[str, Any]] | None = None
    own_loss: Any = None  # the user's, for a trainer that takes none
    sampler: Any = None
    _saving_under: Path | None = None

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        optimizer = super().create_optimizer(*args, **kwargs)  # type: ignore[misc]
        # With an optimizer in DeepSpeed's own config, this is only a placeholder.
        is_real = isinstance(optimizer, torch.optim.Optimizer)
        if is_real and self.jobctl_callback.owns_optimizer and self.optimizer_settings is None:
            self.optimizer_settings = restore.optimizer_settings(optimizer)
        return optimizer

    def get_train_dataloader(self) -> Any:
        if self.jobctl_callback.feed:
            return self.jobctl_callback.feed
        return super().get_train_dataloader()  # type: ignore[misc]

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        self.sampler = super()._get_train_sampler(*args, **kwargs)  # type: ignore[misc]
        return self.sampler

    def get_batch_samples(self, epoch_iterator: Any, *args: Any, **kwargs: Any) -> Any:
        batches = self.jobctl_callback.meter.timed(epoch_iterator)
        return super().get_batch_samples(batches, *args, **kwargs)  # type: ignore[misc]

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        journal = self.jobctl_callback.context.journal
        journal.mark_batch()
        loss = super().training_step(*args, **kwargs)  # type: ignore[misc]
        journal.mark_batch()
        self.jobctl_callback.step_loss = self.jobctl_callback.step_loss + loss.detach()
        return loss

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self.model.training:
            self.jobctl_callback.meter.count(inputs)
        loss = super().compute_loss(model, inputs, *args, **kwargs)  # type: ignore[misc]
        if self.own_loss:
            return self.own_loss(loss, model, inputs)
        return loss

    def _get_output_dir(self, trial: Any) -> str:
        return str(self._saving_under or checkpoints.partial_root(self.jobctl_callback.context.run))

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        checkpoint = self.jobctl_callback.due
        if checkpoint is None or checkpoint.has_model:
            super().save_model(*args, **kwargs)  # type: ignore[misc]

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        checkpoint = self.jobctl_callback.due
        assert checkpoint is not None
        compat.replace(self.args, "save_only_model", not checkpoint.resumable)
        with self.jobctl_callback.saving(checkpoint) as folder:
            self._saving_under = folder.parent
            super()._save_checkpoint(*args, **kwargs)  # type: ignore[misc]
            self.jobctl_callback.add_to_checkpoint(folder, checkpoint)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """Only for a script that asks after training. TRL would write one among the checkpoints at every save."""
        if self.jobctl_callback.task is None and not compat.get(self, "is_in_train"):
            super().create_model_card(*args, **kwargs)  # type: ignore[misc]


def with_mixins(trainer_class: type, *mixins: type, **methods: Any) -> type:
    """A subclass with the mixins' methods. It fails if the trainer lacks one, which would then never be called."""
    for mixin in mixins:
        for name, _ in inspect.getmembers(mixin, inspect.isfunction):
            compat.require(trainer_class, name)
    return type(trainer_class.__name__, (*mixins, trainer_class), methods)
