"""Encoder-decoder models with transformers' Seq2SeqTrainer."""

from collections.abc import Callable
from typing import Any

from transformers import DataCollatorForSeq2Seq, GenerationConfig, Seq2SeqTrainer, Seq2SeqTrainingArguments

from jobctl.core.data import Record
from jobctl.core.examples import samples
from jobctl.core.store.files import Json
from jobctl.ranks.worker.failure import Failure
from jobctl.ranks.worker.tasks.base import measure_tokens
from jobctl.ranks.worker.tasks.plain_trainer import PlainTrainerTask, truncated


class Seq2Seq(PlainTrainerTask):
    config_class, trainer_class = Seq2SeqTrainingArguments, Seq2SeqTrainer
    adapter_type = "SEQ_2_SEQ_LM"

    def own_arguments(self) -> Json:
        return {"generation_config": None}  # the trainer would put it in place of the model's, start token and all

    def make_trainer(self, kind: Any, model: Any, rows: Any) -> Any:
        try:
            if unknown := model.generation_config.update(**self._generation_config()):
                raise ValueError(f"it has no {', '.join(unknown)}")
            model.generation_config.validate(strict=True)  # as the first save would
        except ValueError as error:
            raise Failure("config_mismatch", f"training.generation_config is refused: {error}") from error
        return super().make_trainer(kind, model, rows)

    def collator(self, model: Any) -> Callable[..., Any]:
        collator: Callable[..., Any] = DataCollatorForSeq2Seq(self.tokenizer, model)
        return collator

    def encode(self, rows: Json, tokenizer: Any) -> tuple[Json, list[bool]]:
        limit, end = self.spec.training.get("max_target_length") or self.max_length, tokenizer.eos_token_id
        inputs, long_inputs = truncated(tokenizer, self.max_length, rows["prompt"], return_token_type_ids=False)
        targets, long_targets = truncated(tokenizer, limit, text_target=rows["completion"])
        # Without an end token, which not every tokenizer adds, the model never learns to stop.
        labels = [
            ids if end is None or end in ids[-2:] or len(ids) == limit else [*ids, end] for ids in targets["input_ids"]
        ]
        return inputs | {"labels": labels}, [any(pair) for pair in zip(long_inputs, long_targets, strict=True)]

    def measure(self, model: Any, batch: Any) -> Json:
        return measure_tokens(model(**batch, use_cache=False).logits, batch["labels"])

    def generation_defaults(self) -> Json:
        given = {"max_length": self.args.generation_max_length, "num_beams": self.args.generation_num_beams}
        settings = self._generation_config() | {name: value for name, value in given.items() if value}
        limit = self.spec.training.get("max_target_length")
        return settings | (
            {"max_new_tokens": limit} if limit and not settings.keys() & {"max_length", "max_new_tokens"} else {}
        )

    def describe(self, example: Record) -> str:
        decode = self.tokenizer_for(self.processor).decode
        return samples.of_target(decode(example["input_ids"]), decode(example["labels"]))

    def _generation_config(self) -> Json:
        given = self.spec.training.get("generation_config") or {}
        if isinstance(given, dict):
            return given
        loaded: GenerationConfig = Seq2SeqTrainer.load_generation_config(given)
        return {
            name: value
            for name, value in loaded.to_diff_dict().items()
            if name not in ("transformers_version", "_from_model_config")
        }
