"""From samples of the data to batches and steps, as the task truncates, packs and pads them."""

import bisect
import itertools
import math
from typing import NamedTuple

from jobctl.core.store.spec import JobSpec
from jobctl.login.estimate import NoEstimate
from jobctl.login.estimate.arguments import number
from jobctl.login.estimate.sampling import Sample
from jobctl.login.estimate.training import Batch, Training

_TRAINERS_LENGTH, _TRAINERS_EPOCHS, _TRAINERS_GENERATIONS = 1024, 3, 8
_T5_LENGTH = 512  # its tokenizer's limit, which the config does not state
_QUANTILES = 64
# The longest row, against the longest that was seen: its tokens are not counted, and a sample misses the tail.
_MARGINS = {"whole": 1.5, "part": 3, "mean": math.inf}


class Workload(NamedTuple):
    longest: Batch
    lengths: list[Batch] | None = None  # quantiles, ascending in each part; None if the data is unknown
    examples: float | None = None  # of an epoch, after packing
    multiple: int = 1  # that batches are padded to
    padded: bool = True

    def usual(self, training: Training) -> Batch:
        """A batch is as long as its longest row, and ranks that exchange in each pass wait for the longest batch."""
        if self.lengths is None:
            return self.longest
        draws, count = training.batch_size * (training.ranks if training.stage >= 2 else 1), len(self.lengths)
        below = [(index / count) ** (draws if self.padded else 1) for index in range(count + 1)]
        chances = [upper - lower for lower, upper in itertools.pairwise(below)]
        length, source = (
            sum(part * chance for part, chance in zip(parts, chances, strict=True))
            for parts in zip(*self.lengths, strict=True)
        )
        return Batch(min(self.longest.length, _rounded_up(length, self.multiple)), source)

    @property
    def mean_tokens(self) -> float | None:
        return sum(map(sum, self.lengths)) / len(self.lengths) if self.lengths else None


def of(
    spec: JobSpec, training: Training, samples: list[Sample | None], weights: list[float], *, packs: bool
) -> Workload:
    limit, known = _limit(spec, training), [each for each in samples if each]
    multiple = _multiple(spec, training)
    if not known or len(known) < len(samples):
        if math.isinf(max(limit)):
            raise NoEstimate("the rows' lengths are not known, and training.max_length does not limit them")
        return Workload(limit, [limit] if packs else None)
    rows = [each.rows for each in known]
    if len(known) > 1 and all(weights):  # drawn until every source is used up
        rows = [weight * max(count / own for count, own in zip(rows, weights, strict=True)) for weight in weights]
    weighted = [
        (length, count / len(each.lengths)) for each, count in zip(known, rows, strict=True) for length in each.lengths
    ]
    if spec.data.get("long_rows") == "drop":
        weighted = [each for each in weighted if each[0][0] <= limit[0] and each[0][1] <= limit[1]] or weighted
    if packs and math.isfinite(limit.length):
        cuts = spec.task != "pretrain" and spec.training.get("packing_strategy", "bfd") == "bfd"
        tokens = sum(count * (min(each.length, limit.length) if cuts else each.length) for each, count in weighted)
        return Workload(limit, [limit], max(1, tokens / limit.length))
    longest = [
        min(most, max(_longest(each, side, most) for each in known) + training.generated) if most else 0
        for side, most in enumerate(limit)
    ]
    # Generations end anywhere up to their limit.
    lengths = [(length + 0.75 * training.generated, count) for (length, _), count in weighted]
    sources = [(source, count) for (_, source), count in weighted]
    return Workload(
        longest=Batch(_rounded_up(longest[0], multiple), math.ceil(longest[1])),
        lengths=list(map(Batch, _quantiles(lengths, limit.length), _quantiles(sources, limit.source_length))),
        examples=round(sum(count for _, count in weighted)),
        multiple=multiple,
        padded=not spec.training.get("padding_free"),
    )


def steps(spec: JobSpec, training: Training, examples: float | None) -> tuple[int | None, float | None]:
    """Of the run, and of an epoch."""
    given, size = spec.training, training.global_batch_size
    most, epochs = int(number(given, "max_steps", 0)), number(given, "num_train_epochs", _TRAINERS_EPOCHS)
    if examples is None:
        return most or None, None
    holdout = spec.data.get("holdout") or 0
    examples = max(1, examples - (holdout if holdout >= 1 else math.ceil(holdout * examples)))
    if spec.task == "iterative_sft":
        rounds, kept = spec.iterative["rounds"], min(spec.iterative["prompts"] or examples, examples)
        total = most or rounds * math.ceil(kept * spec.iterative["keep"] * number(given, "num_train_epochs", 1) / size)
        return total, math.ceil(total / rounds)
    if spec.task == "grpo":
        uses = number(given, "num_generations", _TRAINERS_GENERATIONS) * number(given, "num_iterations", 1)
        epoch: float = max(1, examples * uses // size)
    elif spec.task == "pretrain" or spec.data.get("streaming"):
        epoch = examples / size
    else:
        epoch = max(1, (math.floor if given.get("dataloader_drop_last") else math.ceil)(examples / size))
    return most or math.ceil(epochs * epoch), epoch


def _limit(spec: JobSpec, training: Training) -> Batch:
    model, given = training.model, spec.training
    if spec.task == "grpo":
        return Batch(math.inf, 0.0)
    if spec.task in ("seq2seq", "classification"):
        length = number(
            given, "max_length", model.positions or (_T5_LENGTH if model.norm == "t5" else _TRAINERS_LENGTH)
        )
    else:
        length = number(given, "max_length", math.inf if "max_length" in given else _TRAINERS_LENGTH)
    if spec.task == "seq2seq":
        return Batch(number(given, "max_target_length", length), length)
    return Batch(length, 0.0)


def _multiple(spec: JobSpec, training: Training) -> int:
    """TRL pads so that cuDNN's attention meets few shapes."""
    by_itself = spec.task in ("sft", "dpo", "iterative_sft") and not (training.flash or training.holds_scores)
    given = spec.training.get("pad_to_multiple_of", "auto")
    return 128 if given == "auto" and by_itself else math.ceil(number(spec.training, "pad_to_multiple_of", 1))


def _longest(sample: Sample, side: int, limit: float) -> float:
    margin = _MARGINS[sample.extent] if math.isfinite(limit) else min(_MARGINS[sample.extent], _MARGINS["part"])
    return max(1, sample.longest[side]) * margin


def _quantiles(weighted: list[tuple[float, float]], limit: float) -> list[float]:
    values, weights = zip(*sorted(weighted), strict=True)
    running = list(itertools.accumulate(weights))
    places = (bisect.bisect(running, running[-1] * (index + 0.5) / _QUANTILES) for index in range(_QUANTILES))
    return [min(values[place], limit) for place in places]


def _rounded_up(length: float, multiple: int) -> int:
    return math.ceil(length / multiple - 1e-9) * multiple
