"""Supervised fine-tuning with TRL's SFTTrainer."""

from typing import Any

import datasets
from trl import SFTConfig, SFTTrainer
from trl.trainer import sft_trainer

from jobctl.core.data import Record
from jobctl.core.examples import encoding, samples
from jobctl.core.examples.encoding import IGNORED, LossRules
from jobctl.core.store.files import Json
from jobctl.ranks.worker.evaluation.totals import Totals, token_totals
from jobctl.ranks.worker.health import RowCounts
from jobctl.ranks.worker.tasks.base import Task, example_in

_HAS_FUSED_HEAD = hasattr(sft_trainer, "add_fused_lm_head")  # the oldest TRL has none
_IDS = datasets.List(datasets.Value("int32"))
_FEATURES = datasets.Features(
    {"input_ids": _IDS, "labels": _IDS, "is_long": datasets.Value("bool"), "is_kept": datasets.Value("bool")}
)


class Sft(Task):
    config_class = SFTConfig
    trainer_class = SFTTrainer
    trainer_prepares_rows = True
    regroups = True
    takes_flat_batches = True

    def make_trainer(self, trainer_class: Any, model: Any, rows: Any) -> Any:
        model, adapter = self.adapter_for(model)
        return trainer_class(
            model=model, args=self.args, train_dataset=rows, processing_class=self.processor, **adapter
        )

    def tokenize(self, rows: Any, processor: Any, *, training: bool) -> tuple[Any, RowCounts | None]:
        """jobctl makes the tokens and labels, as `plan` has shown them, and TRL packs and shuffles them."""
        args = self.args
        packs = training and args.packing
        if self.with_images or (args.dataset_kwargs or {}).get("skip_prepare_dataset"):
            return rows, None  # the collator does it all
        if self.has_own_preparation:
            return self.trainer.prepare_rows(rows, processor, args, packs, None, "train"), None
        encoded = self._encoded(rows, processor, packs)
        kept = [index for index, is_kept in enumerate(encoded["is_kept"][:]) if is_kept]
        counts = RowCounts(len(rows), long=sum(encoded["is_long"][:]), kept=len(kept))
        examples = encoded.select_columns(["input_ids", "labels"])
        if len(kept) < len(rows):
            examples = examples.select(kept)
        if kept and (packs or args.shuffle_dataset):
            examples = self.trainer.prepare_rows(examples, processor, args, packs, None, "train")
        return examples, counts

    def _encoded(self, rows: Any, processor: Any, packs: bool) -> Any:
        tokenizer = self.tokenizer_for(processor)
        rules = LossRules.from_arguments(self.spec.training)
        drops_long_rows = self.drops_long_rows
        limit = self.args.max_length
        packing_splits_long_rows = packs and self.args.packing_strategy != "bfd"
        if packing_splits_long_rows and not drops_long_rows:
            limit = None
        truncation_mode = getattr(self.args, "truncation_mode", None)

        def encode(record: Record) -> Json:
            example = encoding.encode_supervised(dict(record), tokenizer, rules)
            is_long = limit is not None and len(example.input_ids) > limit
            if not packs:  # else packing cuts it
                example = example.cut(limit, truncation_mode)
            is_kept = example.has_loss and not (is_long and drops_long_rows)
            return example._asdict() | {"is_long": is_long, "is_kept": is_kept}

        return self.map_rows(rows, encode, features=_FEATURES)

    @property
    def can_flatten(self) -> bool:
        return not self.args.packing  # whose rows are full already

    def why_loss_needs_its_batches(self) -> str | None:
        if self.trainer.model_accepts_loss_kwargs and self.args.average_tokens_across_devices:
            return None
        return "the trainer averages this run's loss by micro-batch, and not by token"

    def loss_items(self, batch: Json) -> int:
        return int((batch["labels"][:, 1:] != IGNORED).sum())  # each position predicts the next token

    def measure(self, model: Any, batch: Any) -> Totals:
        if _HAS_FUSED_HEAD:  # as in training, which never holds a batch's whole logits
            output = model(**batch, fused_lm_head=True)
            loss = -float(output.log_probs.double().sum())
            return Totals(loss=loss, right=int(output.is_top1.sum()), count=int(output.label_mask.sum()))
        labels = batch.pop("labels")
        logits = model(**batch, use_cache=False).logits
        return token_totals(logits[:, :-1], labels[:, 1:])  # each position predicts the next token

    def describe(self, example: Record) -> str:
        batch = self.trainer.data_collator([dict(example)])
        collated = example_in(batch, 0, has_loss=batch["labels"] != IGNORED)
        return samples.render_example(collated, self.tokenizer_for(self.processor))
