"""One label for each text, with transformers' Trainer."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import DataCollatorWithPadding, PreTrainedConfig, Trainer, TrainingArguments

from jobctl.core.data import Record
from jobctl.core.examples import samples
from jobctl.core.store.files import Json
from jobctl.ranks.failure import Failure
from jobctl.ranks.worker import models
from jobctl.ranks.worker.evaluation.totals import Totals
from jobctl.ranks.worker.tasks.plain_trainer import PlainTrainerTask, truncated


class Classification(PlainTrainerTask):
    config_class = TrainingArguments
    trainer_class = Trainer
    adapter_type = "SEQ_CLS"

    def first_rows(self) -> Any:
        if not self.store.labels:
            found = self.store.labels_in_data()
            self.store.labels = self.store.cached("labels", [], lambda: self._in_order(found))
        return super().first_rows()

    def _in_order(self, labels: set[str]) -> list[str]:
        """The data's labels, in the order of the model's outputs."""
        if len(labels) < 2:
            raise Failure("bad_data", f"the training data needs two labels or more, and has: {', '.join(labels)}")
        # A model that knows these labels keeps their order, and so its head.
        models_order = [label.lower() for label in self._labels_of_model()]
        by_lower_case = {label.lower(): label for label in labels}
        if len(by_lower_case) == len(labels) and sorted(by_lower_case) == sorted(models_order):
            return [by_lower_case[label] for label in models_order]
        if all(label.lstrip("-").isdecimal() for label in labels):
            return sorted(labels, key=int)
        return sorted(labels)

    def _labels_of_model(self) -> list[str]:
        config, _ = PreTrainedConfig.get_config_dict(
            self.settings["name"],
            revision=self.settings["revision"],
            trust_remote_code=self.settings["trust_remote_code"],
        )
        by_index = config.get("id2label", {})
        return [by_index[index] for index in sorted(by_index, key=int)]

    def model_options(self) -> Json:
        return models.classifier_options(self.store.labels or [])

    def collator(self, model: Any) -> Callable[..., Any]:
        collator: Callable[..., Any] = DataCollatorWithPadding(self.tokenizer)
        return collator

    def encode(self, rows: Json, tokenizer: Any) -> tuple[Json, list[bool]]:
        inputs, long = truncated(tokenizer, self.input_limit, rows["text"], rows.get("text_pair"))
        numbers = self.model_options()["label2id"]
        return inputs | {"labels": [numbers[label] for label in rows["label"]]}, long

    def measure(self, model: Any, batch: Any) -> Totals:
        labels = batch.pop("labels")
        logits = model(**batch).logits.float()
        predicted = logits.argmax(-1)
        names = self.store.labels or []
        return Totals(
            loss=float(torch.nn.functional.cross_entropy(logits, labels, reduction="sum")),
            right=int((predicted == labels).sum()),
            count=len(labels),
            predicted_labels=[names[index] for index in predicted.tolist()],
            true_labels=[names[index] for index in labels.tolist()],
        )

    def describe(self, example: Record) -> str:
        names = self.store.labels or []
        text = self.tokenizer_for(self.processor).decode(example["input_ids"])
        return samples.render_target(text, names[example["labels"]])
