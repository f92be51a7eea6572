"""Direct preference optimisation with TRL's DPOTrainer."""

import copy
from typing import Any

import datasets
from trl import DPOConfig, DPOTrainer

from jobctl.core.data import Record
from jobctl.core.examples import encoding, samples
from jobctl.core.store.files import Json
from jobctl.ranks.worker import compat
from jobctl.ranks.worker.tasks.base import Task, example_in, lengths


class Dpo(Task):
    config_class, trainer_class = DPOConfig, DPOTrainer
    trainer_prepares_rows = True

    @property
    def needs_original(self) -> bool:  # type: ignore[override]
        """TRL then takes the reference's scores from the model itself, as it is built."""
        return bool(self.args.precompute_ref_log_probs)

    def own_arguments(self) -> Json:
        return {} if self.is_training else {"precompute_ref_log_probs": False}

    def make_trainer(self, kind: Any, model: Any, rows: Any) -> Any:
        # Left to itself, TRL would take the checkpoint that a restart loads as the reference.
        does_without = self.settings["lora"] is not None or (self.needs_original and not self.evaluates_here)
        reference = None if does_without else self.load_model(None)
        model, adapter = self.adapter_for(model)
        return kind(
            model=model,
            ref_model=reference,
            args=self.args,
            train_dataset=rows,
            processing_class=self.processor,
            **adapter,
        )

    def use_loss(self, function: Any) -> None:
        self.trainer.own_loss = function

    def tokenize(self, rows: Any, processor: Any, *, training: bool) -> tuple[Any, Json]:
        limit = self.args.max_length or float("inf")
        examples = self._encoded(rows, processor)
        prompt, chosen, rejected = (lengths(examples, column) for column in encoding.Pair._fields)
        long = prompt + chosen.clip(rejected) > limit
        lost = long if self.drops_long_rows else (prompt >= limit) & (self.args.truncation_mode == "keep_start")
        return examples.select((~lost).nonzero()[0]), {
            "rows": len(rows),
            "long": int(long.sum()),
            "kept": int((~lost).sum()),
        }

    def _encoded(self, rows: Any, processor: Any) -> Any:
        if self.has_own_preparation:
            whole = copy.copy(self.args)
            whole.max_length = None
            return self.trainer.prepare_rows(rows, processor, whole, "train").select_columns(encoding.Pair._fields)
        tokenizer = self.tokenizer_for(processor)
        features = datasets.Features(dict.fromkeys(encoding.Pair._fields, datasets.List(datasets.Value("int32"))))
        return self.mapped(rows, lambda row: encoding.encode_pair(dict(row), tokenizer)._asdict(), features=features)

    def measure(self, model: Any, batch: Any) -> Json:
        """TRL's own loss and accuracy, on this rank's pairs alone."""
        trainer, pairs = self.trainer, len(batch["input_ids"]) // 2
        with (
            compat.replaced(trainer.accelerator, gather=lambda own: own, gather_for_metrics=lambda own: own),
            compat.replaced(trainer, precompute_ref_logps=False, own_loss=None),
        ):
            loss = float(trainer.compute_loss(model, batch))
        accuracy = trainer._metrics["eval"]["rewards/accuracies"][-1]
        trainer._metrics["eval"].clear()
        return {"loss": loss * pairs, "right": round(accuracy * pairs), "count": pairs}

    def describe(self, example: Record) -> str:
        batch = self.trainer.data_collator([example])
        examples = [example_in(batch, row, batch["completion_mask"]) for row in range(2)]
        return samples.of_pair(examples, self.tokenizer_for(self.processor))
