"""Encoder-decoder models with transformers' Seq2SeqTrainer."""

from collections.abc import Callable
from typing import Any

from transformers import DataCollatorForSeq2Seq, GenerationConfig, Seq2SeqTrainer, Seq2SeqTrainingArguments

from jobctl.core.data import Record
from jobctl.core.examples import samples
from jobctl.core.store.files import Json
from jobctl.ranks.failure import Failure
from jobctl.ranks.worker.batching.regrouping import LengthsOf
from jobctl.ranks.worker.evaluation.totals import Totals, token_totals
from jobctl.ranks.worker.tasks.plain_trainer import PlainTrainerTask, truncated


class Seq2Seq(PlainTrainerTask):
    config_class = Seq2SeqTrainingArguments
    trainer_class = Seq2SeqTrainer
    adapter_type = "SEQ_2_SEQ_LM"

    def own_arguments(self) -> Json:
        return {"generation_config": None}  # the trainer would put it in place of the model's, start token and all

    def make_trainer(self, trainer_class: Any, model: Any, rows: Any) -> Any:
        try:
            unknown = model.generation_config.update(**self._generation_config())
            if unknown:
                raise ValueError(f"it has no {', '.join(unknown)}")
            model.generation_config.validate(strict=True)  # as the first save would
        except ValueError as error:
            raise Failure("config_mismatch", f"training.generation_config is refused: {error}") from error
        return super().make_trainer(trainer_class, model, rows)

    def collator(self, model: Any) -> Callable[..., Any]:
        collator: Callable[..., Any] = DataCollatorForSeq2Seq(self.tokenizer, model)
        return collator

    def encode(self, rows: Json, tokenizer: Any) -> tuple[Json, list[bool]]:
        target_limit = self.spec.training.get("max_target_length") or self.input_limit
        inputs, long_inputs = truncated(tokenizer, self.input_limit, rows["prompt"], return_token_type_ids=False)
        targets, long_targets = truncated(tokenizer, target_limit, text_target=rows["completion"])
        labels = [_with_end_token(ids, tokenizer.eos_token_id, target_limit) for ids in targets["input_ids"]]
        long = [long_input or long_target for long_input, long_target in zip(long_inputs, long_targets, strict=True)]
        return inputs | {"labels": labels}, long

    def sizes(self, lengths_of: LengthsOf, *, are_flat: bool) -> tuple[Any, Any]:
        return lengths_of("input_ids"), lengths_of("labels")

    def measure(self, model: Any, batch: Any) -> Totals:
        return token_totals(model(**batch, use_cache=False).logits, batch["labels"])

    def generation_defaults(self) -> Json:
        settings = dict(self._generation_config())
        if self.args.generation_max_length:
            settings["max_length"] = self.args.generation_max_length
        if self.args.generation_num_beams:
            settings["num_beams"] = self.args.generation_num_beams
        has_limit = "max_length" in settings or "max_new_tokens" in settings
        target_limit = self.spec.training.get("max_target_length")
        if target_limit and not has_limit:
            settings["max_new_tokens"] = target_limit
        return settings

    def describe(self, example: Record) -> str:
        decode = self.tokenizer_for(self.processor).decode
        return samples.render_target(decode(example["input_ids"]), decode(example["labels"]))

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


def _with_end_token(ids: list[int], end_id: int | None, limit: int) -> list[int]:
    """Not every tokenizer adds an end token to a target, and without one the model never learns to stop."""
    if end_id is None or end_id in ids[-2:] or len(ids) == limit:
        return ids
    return [*ids, end_id]
