"""Direct preference optimisation with TRL's DPOTrainer."""

import copy
import math
from typing import Any

import datasets
import pyarrow.compute
from trl import DPOConfig, DPOTrainer
from trl.trainer import dpo_trainer

from jobctl.core.data import Record
from jobctl.core.examples import encoding, samples
from jobctl.core.store.files import Json
from jobctl.ranks.worker import compat
from jobctl.ranks.worker.batching.regrouping import LengthsOf
from jobctl.ranks.worker.evaluation.totals import Totals
from jobctl.ranks.worker.health import RowCounts
from jobctl.ranks.worker.tasks.base import Task, example_in

_HAS_FUSED_HEAD = hasattr(dpo_trainer, "add_fused_lm_head")  # the oldest TRL has none
# The other losses set each pair against the rest of its micro-batch, or average over its tokens.
_LOSSES_BY_PAIR = {
    "sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard", "apo_zero",
    "apo_down", "discopop", "udpo",
}  # fmt: skip


class Dpo(Task):
    config_class = DPOConfig
    trainer_class = DPOTrainer
    trainer_prepares_rows = True
    regroups = True

    @property
    def needs_original(self) -> bool:
        # TRL then takes the reference's scores from the model itself, as it is built.
        return bool(self.args.precompute_ref_log_probs)

    def own_arguments(self) -> Json:
        if self.is_training:
            return {}
        return {"precompute_ref_log_probs": False}

    def make_trainer(self, trainer_class: Any, model: Any, rows: Any) -> Any:
        reference = self._load_reference()
        model, adapter = self.adapter_for(model)
        return trainer_class(
            model=model,
            ref_model=reference,
            args=self.args,
            train_dataset=rows,
            processing_class=self.processor,
            **adapter,
        )

    def _load_reference(self) -> Any:
        """None if TRL needs none. Left to itself, it would take the checkpoint that a restart loads."""
        if self.settings["lora"] is not None:  # the model without its adapter is the reference
            return None
        if self.needs_original and not self.evaluates_here:  # all its scores are computed beforehand
            return None
        return self.loader.load(None)

    def use_loss(self, function: Any) -> None:
        self.trainer.own_loss = function

    def tokenize(self, rows: Any, processor: Any, *, training: bool) -> tuple[Any, RowCounts]:
        limit = self.args.max_length or math.inf
        examples = self._encoded(rows, processor)
        prompt_lengths, chosen_lengths, rejected_lengths = (
            _lengths(examples, column) for column in encoding.Pair._fields
        )
        longer_answer_lengths = chosen_lengths.clip(min=rejected_lengths)
        is_long = prompt_lengths + longer_answer_lengths > limit
        if self.drops_long_rows:
            is_lost = is_long
        else:  # only where truncation would leave nothing of the answers
            is_lost = (prompt_lengths >= limit) & (self.args.truncation_mode == "keep_start")
        (kept_indices,) = (~is_lost).nonzero()
        return examples.select(kept_indices), RowCounts(len(rows), long=int(is_long.sum()), kept=len(kept_indices))

    def _encoded(self, rows: Any, processor: Any) -> Any:
        if self.has_own_preparation:
            args_without_limit = copy.copy(self.args)
            compat.replace(args_without_limit, "max_length", None)
            examples = self.trainer.prepare_rows(rows, processor, args_without_limit, "train")
            return examples.select_columns(encoding.Pair._fields)
        tokenizer = self.tokenizer_for(processor)
        features = datasets.Features(dict.fromkeys(encoding.Pair._fields, datasets.List(datasets.Value("int32"))))
        return self.map_rows(rows, lambda row: encoding.encode_pair(dict(row), tokenizer)._asdict(), features=features)

    def why_loss_needs_its_batches(self) -> str | None:
        for loss in compat.get(self.trainer, "loss_types"):
            if loss not in _LOSSES_BY_PAIR:
                return f"the {loss} loss depends on the whole micro-batch"
        return None

    @property
    def can_flatten(self) -> bool:
        return _HAS_FUSED_HEAD

    def sizes(self, lengths_of: LengthsOf, *, are_flat: bool) -> tuple[Any, Any]:
        chosen, rejected = (
            (lengths_of("prompt_ids") + lengths_of(answer)).clip(max=self.args.max_length)
            for answer in ("chosen_ids", "rejected_ids")
        )
        if are_flat:
            return chosen + rejected, 0 * chosen
        return 2 * chosen.clip(min=rejected), 0 * chosen

    def loss_items(self, batch: Json) -> int:
        return len(batch["input_ids"]) // 2

    def measure(self, model: Any, batch: Any) -> Totals:
        """TRL's own loss and accuracy, on this rank's pairs alone."""
        trainer = self.trainer
        pairs = len(batch["input_ids"]) // 2
        with (
            compat.not_gathering(trainer.accelerator),
            compat.replaced(trainer, precompute_ref_logps=False, own_loss=None),
        ):
            loss = float(trainer.compute_loss(model, batch))
        logged = compat.get(trainer, "_metrics")["eval"]
        if not logged.get("rewards/accuracies"):
            raise compat.unsupported("DPOTrainer logs no rewards/accuracies")
        accuracy = logged["rewards/accuracies"][-1]
        logged.clear()
        return Totals(loss=loss * pairs, right=round(accuracy * pairs), count=pairs)

    def describe(self, example: Record) -> str:
        batch = self.trainer.data_collator([example])
        examples = [example_in(batch, row, batch["completion_mask"]) for row in range(2)]
        return samples.render_pair(examples, self.tokenizer_for(self.processor))


def _lengths(examples: Any, column: str) -> Any:
    """The length of each row's list in the column, as a numpy array."""
    table = examples.with_format("arrow")[:]
    return pyarrow.compute.list_value_length(table[column]).to_numpy()
