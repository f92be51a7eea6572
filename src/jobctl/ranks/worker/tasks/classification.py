"""One label for each text, with transformers' Trainer."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import DataCollatorWithPadding, PreTrainedConfig, Trainer, TrainingArguments

from jobctl.core.data import Record
from jobctl.core.data.labels import LabelSet
from jobctl.core.examples import samples
from jobctl.core.store.files import Json
from jobctl.ranks.worker import models
from jobctl.ranks.worker.failure import Failure
from jobctl.ranks.worker.tasks.plain_trainer import PlainTrainerTask, truncated


class Classification(PlainTrainerTask):
    config_class, trainer_class = TrainingArguments, Trainer
    adapter_type = "SEQ_CLS"

    def first_rows(self) -> Any:
        self.store.labels = self.store.labels or self.store.cached("labels", [], self._find_labels)
        return super().first_rows()

    def _find_labels(self) -> list[str]:
        """Of all rows, those held out too. A model that knows these labels keeps their order, and so its head."""
        seen = LabelSet()
        for source in self.store.spec.train_data:
            recipe = self.store.recipe(source, evaluating=False)
            for raw in self.store.raw(source):
                record = recipe.apply(*raw)
                if record:
                    seen.add(record["label"], raw.where)
        found = set(seen.first_seen_at)
        if len(found) < 2:
            raise Failure("bad_data", f"the training data needs two labels or more, and has: {', '.join(found)}")
        options = {key: self.settings[key] for key in ("revision", "trust_remote_code")}
        config, _ = PreTrainedConfig.get_config_dict(self.settings["name"], **options)
        theirs = [name for _, name in sorted((int(index), name) for index, name in config.get("id2label", {}).items())]
        by_case = {label.lower(): label for label in found}
        if len(by_case) == len(found) and sorted(by_case) == sorted(name.lower() for name in theirs):
            return [by_case[name.lower()] for name in theirs]
        return sorted(found, key=int if all(label.lstrip("-").isdecimal() for label in found) else str)

    def model_options(self) -> Json:
        return models.classifier_options(self.store.labels or [])

    def collator(self, model: Any) -> Callable[..., Any]:
        collator: Callable[..., Any] = DataCollatorWithPadding(self.tokenizer)
        return collator

    def encode(self, rows: Json, tokenizer: Any) -> tuple[Json, list[bool]]:
        inputs, long = truncated(tokenizer, self.max_length, rows["text"], rows.get("text_pair"))
        numbers = self.model_options()["label2id"]
        return inputs | {"labels": [numbers[label] for label in rows["label"]]}, long

    def measure(self, model: Any, batch: Any) -> Json:
        labels = batch.pop("labels")
        logits = model(**batch).logits.float()
        found, names = logits.argmax(-1), self.store.labels or []
        return {
            "loss": float(torch.nn.functional.cross_entropy(logits, labels, reduction="sum")),
            "right": int((found == labels).sum()),
            "count": len(labels),
            "predictions": [names[index] for index in found.tolist()],
            "references": [names[index] for index in labels.tolist()],
        }

    def describe(self, example: Record) -> str:
        label = (self.store.labels or [])[example["labels"]]
        return samples.of_target(self.tokenizer_for(self.processor).decode(example["input_ids"]), label)
