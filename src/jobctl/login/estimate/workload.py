"""From samples of the data to batches and steps, as the task truncates, packs and pads them."""

import bisect
import itertools
import math
from typing import NamedTuple

from jobctl.core.store.spec import JobSpec
from jobctl.login.estimate import NoEstimate
from jobctl.login.estimate.arguments import positive_number
from jobctl.login.estimate.sampling import Sample
from jobctl.login.estimate.training import Batch, Training

# The trainers' defaults.
_DEFAULT_LENGTH = 1024
_DEFAULT_EPOCHS = 3
_DEFAULT_GENERATIONS = 8

_T5_LENGTH = 512  # its tokenizer's limit, which the config does not state
_QUANTILES = 64
USUAL_GENERATED_SHARE = 0.75  # generations end anywhere up to their limit
# The longest row, against the longest that was seen: its tokens are not counted, and a sample misses the tail.
_MARGINS = {"whole": 1.5, "part": 3, "mean": math.inf, "stage": math.inf}


class Workload(NamedTuple):
    longest: Batch
    lengths: list[Batch] | None = None  # quantiles, ascending in each part; None if the data is unknown
    examples: float | None = None  # of an epoch, after packing
    multiple: int = 1  # that batches are padded to
    padded: bool = True

    def usual_batch(self, training: Training) -> Batch:
        """The expected padded lengths of a batch, which is as long as its longest row."""
        if self.lengths is None:
            return self.longest
        rows = 1
        if self.padded:
            rows = training.batch_size
            if training.stage >= 2:  # ranks that exchange in each pass wait for the longest batch
                rows *= training.ranks
        length, source_length = self.longest_of(rows)
        return Batch(min(self.longest.length, _round_up(length, self.multiple)), source_length)

    def longest_of(self, rows: int) -> Batch:
        """The expected lengths of the longest among so many rows."""
        assert self.lengths is not None
        count = len(self.lengths)
        chance_all_below = [(index / count) ** rows for index in range(count + 1)]
        chances = [upper - lower for lower, upper in itertools.pairwise(chance_all_below)]
        outcomes = list(zip(self.lengths, chances, strict=True))
        length = sum(quantile.length * chance for quantile, chance in outcomes)
        source_length = sum(quantile.source_length * chance for quantile, chance in outcomes)
        return Batch(length, source_length)

    @property
    def mean_tokens(self) -> float | None:
        if not self.lengths:
            return None
        return sum(quantile.total_length for quantile in self.lengths) / len(self.lengths)


class Steps(NamedTuple):
    total: int | None
    per_epoch: float | None


class _SampledRow(NamedTuple):
    length: float
    source_length: float
    weight: float  # the rows of an epoch that it stands for


def from_samples(
    spec: JobSpec, training: Training, samples: list[Sample | None], weights: list[float], *, packs: bool
) -> Workload:
    limit = _length_limit(spec, training)
    known = [sample for sample in samples if sample]
    if not known or len(known) < len(samples):
        if math.isinf(max(limit)):
            raise NoEstimate("the rows' lengths are not known, and training.max_length does not limit them")
        if packs:
            return Workload(longest=limit, lengths=[limit])
        return Workload(longest=limit)

    rows = _sampled_rows(known, weights)
    if spec.data.get("long_rows") == "drop":
        short_rows = [row for row in rows if row.length <= limit.length and row.source_length <= limit.source_length]
        rows = short_rows or rows
    if packs and math.isfinite(limit.length):
        return _packed(spec, rows, limit)

    multiple = _padding_multiple(spec, training)
    longest = _longest_row(known, limit, training.generated)
    usually_generated = USUAL_GENERATED_SHARE * training.generated
    lengths = _quantiles([(row.length + usually_generated, row.weight) for row in rows], limit.length)
    source_lengths = _quantiles([(row.source_length, row.weight) for row in rows], limit.source_length)
    return Workload(
        longest=Batch(_round_up(longest.length, multiple), math.ceil(longest.source_length)),
        lengths=[Batch(length, source) for length, source in zip(lengths, source_lengths, strict=True)],
        examples=round(sum(row.weight for row in rows)),
        multiple=multiple,
        padded=not spec.training.get("padding_free"),
    )


def count_steps(spec: JobSpec, training: Training, examples: float | None) -> Steps:
    max_steps = int(positive_number(spec.training, "max_steps", 0))
    if examples is None:
        return Steps(total=max_steps or None, per_epoch=None)
    holdout = spec.data.get("holdout") or 0
    if holdout < 1:  # a share
        holdout = math.ceil(holdout * examples)
    examples = max(1, examples - holdout)

    if spec.task == "iterative_sft":
        rounds = spec.iterative["rounds"]
        prompts = min(spec.iterative["prompts"] or examples, examples)
        round_examples = prompts * spec.iterative["keep"] * positive_number(spec.training, "num_train_epochs", 1)
        total = max_steps or rounds * math.ceil(round_examples / training.global_batch_size)
        return Steps(total, per_epoch=math.ceil(total / rounds))
    per_epoch = _epoch_steps(spec, examples, training.global_batch_size)
    epochs = positive_number(spec.training, "num_train_epochs", _DEFAULT_EPOCHS)
    return Steps(max_steps or math.ceil(epochs * per_epoch), per_epoch)


def _epoch_steps(spec: JobSpec, examples: float, global_batch_size: int) -> float:
    if spec.task == "grpo":
        generations = positive_number(spec.training, "num_generations", _DEFAULT_GENERATIONS)
        uses_per_prompt = generations * positive_number(spec.training, "num_iterations", 1)
        return max(1, examples * uses_per_prompt // global_batch_size)
    batches = examples / global_batch_size
    if spec.task == "pretrain" or spec.data.get("streaming"):
        return batches
    if spec.training.get("dataloader_drop_last"):
        return max(1, math.floor(batches))
    return max(1, math.ceil(batches))


def _sampled_rows(samples: list[Sample], weights: list[float]) -> list[_SampledRow]:
    epoch_rows = [sample.rows for sample in samples]
    if len(samples) > 1 and all(weights):  # drawn until every source is used up
        rows_per_weight = max(count / weight for count, weight in zip(epoch_rows, weights, strict=True))
        epoch_rows = [weight * rows_per_weight for weight in weights]
    rows = []
    for sample, count in zip(samples, epoch_rows, strict=True):
        weight = count / len(sample.lengths)
        rows += [_SampledRow(row.length, row.source_length, weight) for row in sample.lengths]
    return rows


def _packed(spec: JobSpec, rows: list[_SampledRow], limit: Batch) -> Workload:
    cut_at = math.inf
    if spec.task != "pretrain" and spec.training.get("packing_strategy", "bfd") == "bfd":
        cut_at = limit.length
    tokens = sum(row.weight * min(row.length, cut_at) for row in rows)
    return Workload(longest=limit, lengths=[limit], examples=max(1, tokens / limit.length))


def _length_limit(spec: JobSpec, training: Training) -> Batch:
    if spec.task == "grpo":
        return Batch(math.inf, 0.0)
    length = positive_number(spec.training, "max_length", _default_length(spec, training))
    if spec.task == "seq2seq":
        return Batch(positive_number(spec.training, "max_target_length", length), length)
    return Batch(length, 0.0)


def _default_length(spec: JobSpec, training: Training) -> float:
    if spec.task in ("seq2seq", "classification"):
        if training.model.positions:
            return training.model.positions
        if training.model.norm == "t5":
            return _T5_LENGTH
    elif "max_length" in spec.training:  # null, for no limit
        return math.inf
    return _DEFAULT_LENGTH


def _padding_multiple(spec: JobSpec, training: Training) -> int:
    """The multiple that batches are padded to. TRL pads so that cuDNN's attention meets few shapes."""
    trl_pads = spec.task in ("sft", "dpo", "iterative_sft") and not (training.flash or training.holds_scores)
    if trl_pads and spec.training.get("pad_to_multiple_of", "auto") == "auto":
        return 128
    return math.ceil(positive_number(spec.training, "pad_to_multiple_of", 1))


def _longest_row(samples: list[Sample], limit: Batch, generated: int) -> Batch:
    length = max(_with_margin(sample.longest.length, sample, limit.length) for sample in samples)
    source_length = max(_with_margin(sample.longest.source_length, sample, limit.source_length) for sample in samples)
    return Batch(min(limit.length, length + generated), min(limit.source_length, source_length + generated))


def _with_margin(longest_seen: float, sample: Sample, limit: float) -> float:
    margin = _MARGINS[sample.extent]
    if math.isinf(limit):
        margin = min(margin, _MARGINS["part"])
    return max(1, longest_seen) * margin


def _quantiles(weighted_lengths: list[tuple[float, float]], limit: float) -> list[float]:
    lengths, weights = zip(*sorted(weighted_lengths), strict=True)
    cumulative = list(itertools.accumulate(weights))
    quantiles = []
    for index in range(_QUANTILES):
        position = bisect.bisect(cumulative, cumulative[-1] * (index + 0.5) / _QUANTILES)
        quantiles.append(min(lengths[position], limit))
    return quantiles


def _round_up(length: float, multiple: int) -> int:
    return math.ceil(length / multiple - 1e-9) * multiple
