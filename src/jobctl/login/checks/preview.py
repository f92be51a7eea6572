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
from jobctl.login.checks.model import KnownModel
from jobctl.login.config.schema import Experiment

Row = tuple[str, Record]  # with its file and line
_TRLS_MAX_LENGTH = 1024
# About half a second's work.
_MOST_COUNTED_ROWS = 1000
_MOST_COUNTED_CHARACTERS = 250_000


@dataclass(frozen=True)
class TokenCounts:
    rows: int | None  # None if submitting reads only the start of the data
    counted_rows: int  # the figures below are of these
    mean: float
    longest: int
    max_length: int | None
    cut_rows: int  # longer than max_length
    lost_rows: int  # left out of training: dropped, or cut before any token that carries loss


class _Tokenized(NamedTuple):
    """One record in tokens."""

    length: int
    examples: list[Example]  # as they are cut
    is_long: bool = False
    is_kept: bool = True


class Previewer:
    def __init__(self, experiment: Experiment, model: KnownModel, tokenizer: LightTokenizer) -> None:
        self._task = experiment.task or ""
        self._training = experiment.training
        self._model = model
        self._tokenizer = tokenizer
        self._drops_long_rows = experiment.data.long_rows == "drop"
        self._has_encoder = self._task in ("seq2seq", "classification")
        if self._task == GENERATE_TASK:
            self._has_encoder = model.kind in ("SEQ_CLS", "SEQ_2_SEQ_LM")
        self._max_length = self._limit()

    def samples(self, rows: list[Row], count: int) -> list[str]:
        texts: list[str] = []
        for where, record in rows[:_MOST_COUNTED_ROWS]:
            if len(texts) == count or (TOKENS in record and not self._tokenizer.counts_tokens):
                break
            tokenized = self._tokenize(record, where)
            if tokenized.is_kept:
                texts.append(samples.shortened(self._describe(record, tokenized)))
        return texts

    def token_counts(self, rows: list[Row], *, are_all: bool) -> TokenCounts | None:
        if not (self._tokenizer.counts_tokens and rows):
            return None
        characters = sum(len(str(record)) for _, record in rows)
        stride = math.ceil(max(len(rows) / _MOST_COUNTED_ROWS, characters / _MOST_COUNTED_CHARACTERS))
        counted = [self._tokenize(record, where) for where, record in rows[::stride]]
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
        if not self._tokenizer.counts_tokens:
            return None
        if self._has_encoder:
            return self._encoder_limit()
        splits = self._training.get("packing") and self._training.get("packing_strategy", "bfd") != "bfd"
        if self._task in (*PROMPT_TASKS, "pretrain") or (splits and not self._drops_long_rows):
            return None
        limit: int | None = self._training.get("max_length", _TRLS_MAX_LENGTH)
        return limit

    def _encoder_limit(self) -> int | None:
        given = self._training.get("max_length")
        if self._task == GENERATE_TASK:
            given = self._model.trained.max_length
        tokenizer = self._model.tokenizer
        return encoding.encoder_limit(given, tokenizer.model_max_length if tokenizer else None)

    def _tokenize(self, record: Record, where: str) -> _Tokenized:
        tokenizer = self._tokenizer
        if self._has_encoder:
            return self._tokenize_for_encoder(record)
        if self._task in PROMPT_TASKS:
            ids = encoding.encode_prompt(record, tokenizer, self._training.get("chat_template_kwargs"))
            if self._task == GENERATE_TASK and tokenizer.counts_tokens:
                encoding.require_room(len(ids), self._model.positions, where)
            return _Tokenized(len(ids), [Example(ids, [])])
        if self._task == "dpo":
            whole = encoding.encode_pair(record, tokenizer).examples()
        else:
            whole = [encoding.encode_supervised(record, tokenizer, LossRules.from_arguments(self._training))]
        length = max(len(each.input_ids) for each in whole)
        is_long = self._max_length is not None and length > self._max_length
        cut = [each.cut(self._max_length, self._training.get("truncation_mode")) for each in whole]
        is_kept = any(each.has_loss for each in cut) and not (is_long and self._drops_long_rows)
        return _Tokenized(length, cut, is_long, is_kept)

    def _tokenize_for_encoder(self, record: Record) -> _Tokenized:
        encode = self._tokenizer.encode_for_encoder
        source = record["text"] if "text" in record else record["prompt"]
        texts = [(source, record.get("text_pair"), self._max_length)]
        if self._task == "seq2seq":
            texts.append((record["completion"], None, self._target_limit()))
        whole = [encode(text, pair, None) for text, pair, _ in texts]
        cut = [encode(text, pair, limit) for text, pair, limit in texts]
        is_long = whole != cut
        is_kept = not (is_long and self._drops_long_rows)
        return _Tokenized(len(whole[0]), [Example(ids, []) for ids in cut], is_long, is_kept)

    def _describe(self, record: Record, tokenized: _Tokenized) -> str:
        tokenizer = self._tokenizer
        first = tokenized.examples[0]
        if self._task in PROMPT_TASKS:
            return samples.render_prompt(first.input_ids, tokenizer, self._task)
        if self._task == "classification":
            return samples.render_target(tokenizer.decode(first.input_ids), record["label"])
        if self._task == "seq2seq":
            return samples.render_target(tokenizer.decode(first.input_ids), self._target_text(tokenized.examples[1]))
        if self._task == "dpo":
            return samples.render_pair(tokenized.examples, tokenizer)
        return samples.render_example(first, tokenizer)

    def _target_text(self, target: Example) -> str:
        """With the end token that the job adds, unless it is cut off."""
        text = self._tokenizer.decode(target.input_ids)
        end = self._tokenizer.eos_token or ""
        if end in text or len(target.input_ids) == self._target_limit():
            return text
        return text + end

    def _target_limit(self) -> int | None:
        if self._max_length is None:
            return None
        return int(self._training.get("max_target_length") or self._max_length)
