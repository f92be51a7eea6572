"""The first examples as the model will see them, and how long the rows are."""

import math
import statistics
from dataclasses import dataclass
from typing import NamedTuple

from jobctl.core.catalog import GENERATE_TASK
from jobctl.core.data import Record
from jobctl.core.data.forms import PROMPT_TASKS, TOKENS
from jobctl.core.examples import encoding, samples
from jobctl.core.examples.encoding import Example, LossRules
from jobctl.login.checks.light_tokenizer import LightTokenizer
from jobctl.login.checks.model import Known
from jobctl.login.config.schema import Experiment

Row = tuple[str, Record]  # with its file and line
_TRLS_MAX_LENGTH = 1024
# About half a second's work.
_MOST_COUNTED_ROWS, _MOST_COUNTED_CHARACTERS = 1000, 250_000


@dataclass(frozen=True)
class TokenCounts:
    rows: int | None  # None if submitting reads only the start of the data
    counted_rows: int  # the figures below are of these
    mean: float
    longest: int
    max_length: int | None
    cut_rows: int  # longer than max_length
    lost_rows: int  # left out of training: dropped, or cut before any token that carries loss


class _Seen(NamedTuple):
    """One record in tokens."""

    length: int
    examples: list[Example]  # as they are cut
    is_long: bool = False
    is_kept: bool = True


class Previewer:
    def __init__(self, experiment: Experiment, model: Known, tokenizer: LightTokenizer) -> None:
        self._task, self._training, self._model = experiment.task or "", experiment.training, model
        self._tokenizer = tokenizer
        self._drops_long_rows = experiment.data.long_rows == "drop"
        self._has_encoder = self._task in ("seq2seq", "classification") or (
            self._task == GENERATE_TASK and model.kind in ("SEQ_CLS", "SEQ_2_SEQ_LM")
        )
        self._max_length = self._limit() if tokenizer.counts_tokens else None

    def samples(self, rows: list[Row], count: int) -> list[str]:
        texts: list[str] = []
        for where, record in rows[:_MOST_COUNTED_ROWS]:
            if len(texts) == count or (TOKENS in record and not self._tokenizer.counts_tokens):
                break
            seen = self._see(record, where)
            if seen.is_kept:
                texts.append(samples.shortened(self._describe(record, seen)))
        return texts

    def token_counts(self, rows: list[Row], *, are_all: bool) -> TokenCounts | None:
        if not (self._tokenizer.counts_tokens and rows):
            return None
        characters = sum(len(str(record)) for _, record in rows)
        stride = math.ceil(max(len(rows) / _MOST_COUNTED_ROWS, characters / _MOST_COUNTED_CHARACTERS))
        counted = [self._see(record, where) for where, record in rows[::stride]]
        return TokenCounts(
            rows=len(rows) if are_all else None,
            counted_rows=len(counted),
            mean=statistics.fmean(each.length for each in counted),
            longest=max(each.length for each in counted),
            max_length=self._max_length,
            cut_rows=sum(each.is_long for each in counted),
            lost_rows=sum(not each.is_kept for each in counted),
        )

    def _limit(self) -> int | None:
        """None where no row is cut."""
        if self._has_encoder:
            given = self._model.trained.max_length if self._task == GENERATE_TASK else self._training.get("max_length")
            found = self._model.tokenizer
            return encoding.encoder_limit(given, found.model_max_length if found else None)
        splits = self._training.get("packing") and self._training.get("packing_strategy", "bfd") != "bfd"
        if self._task in (*PROMPT_TASKS, "pretrain") or (splits and not self._drops_long_rows):
            return None
        limit: int | None = self._training.get("max_length", _TRLS_MAX_LENGTH)
        return limit

    def _see(self, record: Record, where: str) -> _Seen:
        tokenizer = self._tokenizer
        if self._has_encoder:
            return self._see_encoded(record)
        if self._task in PROMPT_TASKS:
            ids = encoding.encode_prompt(record, tokenizer, self._training.get("chat_template_kwargs"))
            if self._task == GENERATE_TASK and tokenizer.counts_tokens:
                encoding.require_room(len(ids), self._model.positions, where)
            return _Seen(len(ids), [Example(ids, [])])
        if self._task == "dpo":
            whole = encoding.encode_pair(record, tokenizer).examples()
        else:
            whole = [encoding.encode_supervised(record, tokenizer, LossRules.from_arguments(self._training))]
        length = max(len(each.input_ids) for each in whole)
        is_long = self._max_length is not None and length > self._max_length
        cut = [each.cut(self._max_length, self._training.get("truncation_mode")) for each in whole]
        is_kept = any(each.has_loss for each in cut) and not (is_long and self._drops_long_rows)
        return _Seen(length, cut, is_long, is_kept)

    def _see_encoded(self, record: Record) -> _Seen:
        encode = self._tokenizer.encode_for_encoder
        texts = [(record["text" if "text" in record else "prompt"], record.get("text_pair"), self._max_length)]
        if self._task == "seq2seq":
            texts.append((record["completion"], None, self._target_limit()))
        whole = [encode(text, pair, None) for text, pair, _ in texts]
        cut = [encode(text, pair, limit) for text, pair, limit in texts]
        is_long = whole != cut
        is_kept = not (is_long and self._drops_long_rows)
        return _Seen(len(whole[0]), [Example(ids, []) for ids in cut], is_long, is_kept)

    def _describe(self, record: Record, seen: _Seen) -> str:
        tokenizer, first = self._tokenizer, seen.examples[0]
        if self._task in PROMPT_TASKS:
            return samples.of_prompt(first.input_ids, tokenizer, self._task)
        if self._task == "classification":
            return samples.of_target(tokenizer.decode(first.input_ids), record["label"])
        if self._task == "seq2seq":
            target, end = tokenizer.decode(seen.examples[1].input_ids), tokenizer.eos_token or ""
            is_ended = end in target or len(seen.examples[1].input_ids) == self._target_limit()
            return samples.of_target(tokenizer.decode(first.input_ids), target if is_ended else target + end)
        if self._task == "dpo":
            return samples.of_pair(seen.examples, tokenizer)
        return samples.of_example(first, tokenizer)

    def _target_limit(self) -> int | None:
        if self._max_length is None:
            return None
        return int(self._training.get("max_target_length") or self._max_length)
