"""The base of the tasks on transformers' own trainers, which leave tokenizing and adapters to the caller."""

from collections.abc import Callable
from typing import Any

import torch

from jobctl.core.examples import encoding
from jobctl.core.examples.encoding import IGNORED
from jobctl.core.store.files import Json
from jobctl.ranks.worker import adapters, compat
from jobctl.ranks.worker.health import RowCounts
from jobctl.ranks.worker.tasks.base import Task


class WeightedByLabels:
    """A Trainer's mixin that weights each micro-batch's loss by its labels.

    A mean of the micro-batches' means would change with how a step is divided.
    """

    accelerator: Any
    compute_loss_func: Any
    model: Any
    _mean_labels: Any = None  # of this step's micro-batches, over all ranks

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        batches, items = super().get_batch_samples(*args, **kwargs)  # type: ignore[misc]
        if batches and all("labels" in batch for batch in batches):
            own_count = torch.stack([_count_labels(batch) for batch in batches]).sum().to(self.accelerator.device)
            counts_by_rank = self.accelerator.gather(own_count.reshape(1))
            self._mean_labels = counts_by_rank.sum() / (len(counts_by_rank) * len(batches))
        return batches, items

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._mean_labels is None or self.compute_loss_func or not self.model.training:
            return super().compute_loss(model, inputs, *args, **kwargs)  # type: ignore[misc]
        weight = _count_labels(inputs) / self._mean_labels  # first, since label smoothing takes the labels out
        return weight * super().compute_loss(model, inputs, *args, **kwargs)  # type: ignore[misc]


def _count_labels(batch: Json) -> Any:
    """A target's tokens, or a classifier's rows."""
    return (batch["labels"] != IGNORED).sum()


class PlainTrainerTask(Task):
    trainer_mixins = (WeightedByLabels,)
    regroups = True

    def encode(self, rows: Json, tokenizer: Any) -> tuple[Json, list[bool]]:
        """A batch of columns as the model's inputs, and which rows were too long."""
        raise NotImplementedError

    def collator(self, model: Any) -> Callable[..., Any]:
        raise NotImplementedError

    @property
    def input_limit(self) -> int:
        return encoding.encoder_limit(self.spec.training.get("max_length"), self.tokenizer.model_max_length)

    def why_loss_needs_its_batches(self) -> str | None:
        config = self.trainer.model.config.get_text_config()
        has_absolute_positions = not getattr(config, "rope_parameters", None)
        if self.tokenizer.padding_side == "left" and has_absolute_positions:
            return "the tokenizer pads on the left, which moves this model's tokens"
        if "attention_mask" not in self.tokenizer.model_input_names:
            return "the model takes no attention mask, and so reads its padding"
        return None

    def loss_items(self, batch: Json) -> int:
        return int(_count_labels(batch))

    def make_trainer(self, trainer_class: Any, model: Any, rows: Any) -> Any:
        model.config.get_text_config().pad_token_id = self.tokenizer.pad_token_id
        collator = self.collator(model)
        model, adapter_config = self.loader.prepare_adapter(model, self.checkpoint)
        if adapter_config is not None:
            model = adapters.with_new_adapter(model, adapter_config)
        trainer = trainer_class(
            model=model,
            args=self.args,
            train_dataset=self.training_set(rows),
            processing_class=self.processor,
            data_collator=collator,
        )
        # These models take any keyword and return a batch's mean. The trainer would take that for a share of the
        # whole step's, and multiply the loss by the ranks and the accumulation.
        compat.replace(trainer, "model_accepts_loss_kwargs", False)
        return trainer

    def tokenize(self, rows: Any, processor: Any, *, training: bool) -> tuple[Any, RowCounts]:
        def encode(batch: Json) -> Json:
            inputs, long = self.encode(batch, processor)
            return {**inputs, "long": long}

        examples = self.map_rows(rows, encode, batched=True)
        long = examples["long"][:]
        examples = examples.remove_columns("long")
        if self.drops_long_rows:
            examples = examples.select([index for index, is_long in enumerate(long) if not is_long])
        return examples, RowCounts(len(rows), long=sum(long), kept=len(examples))


def truncated(tokenizer: Any, limit: int, *texts: Any, **named: Any) -> tuple[Json, list[bool]]:
    """The texts' tokens, cut to `limit`, and which texts were too long."""
    whole = tokenizer(*texts, verbose=False, **named)
    long = [len(ids) > limit for ids in whole["input_ids"]]
    if not any(long):
        return dict(whole), long
    # The tokenizer truncates, since it knows which special tokens must stay.
    return dict(tokenizer(*texts, truncation=True, max_length=limit, **named)), long
