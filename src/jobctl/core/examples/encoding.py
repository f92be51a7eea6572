"""Records → tokens, and which of them carry loss. For the forms that TRL reads, the result is TRL's."""

from typing import NamedTuple

from jobctl.core.data import Record, bad
from jobctl.core.data.conformed import is_chat
from jobctl.core.data.forms import PREFERENCE, TOKENS
from jobctl.core.data.turns import has_no_loss
from jobctl.core.errors import refuse
from jobctl.core.examples import Chat, Tokenizer, shared_length
from jobctl.core.examples.templates import chat_of
from jobctl.core.examples.tracing import Trace, without_marks

IGNORED = -100
_NO_LIMIT = 10**6  # a tokenizer without one says 1e30
_USUAL_LIMIT = 1024


class LossRules(NamedTuple):
    """The arguments of SFTConfig that decide where the loss is."""

    text_field: str = "text"
    completion_only: bool = True
    assistant_only: bool = False

    @classmethod
    def from_arguments(cls, training: Record) -> "LossRules":
        return cls(
            text_field=training.get("dataset_text_field") or "text",
            completion_only=training.get("completion_only_loss") is not False,
            assistant_only=bool(training.get("assistant_only_loss")),
        )


class Example(NamedTuple):
    input_ids: list[int]
    labels: list[int]

    @property
    def has_loss(self) -> bool:
        return any(label != IGNORED for label in self.labels)

    def cut(self, max_length: int | None, truncation_mode: str | None) -> "Example":
        if max_length is None:
            return self
        if truncation_mode == "keep_end":
            return Example(self.input_ids[-max_length:], self.labels[-max_length:])
        return Example(self.input_ids[:max_length], self.labels[:max_length])


class Pair(NamedTuple):
    prompt_ids: list[int]
    chosen_ids: list[int]
    rejected_ids: list[int]

    def examples(self) -> list[Example]:
        masked = [IGNORED] * len(self.prompt_ids)
        return [Example(self.prompt_ids + ids, masked + ids) for ids in (self.chosen_ids, self.rejected_ids)]


def encode_supervised(record: Record, tokenizer: Tokenizer, rules: LossRules) -> Example:
    if TOKENS in record:
        return _example_from_tokens(record, rules)
    masks = []
    if is_chat(record):
        chat = chat_of(record, record.get("messages") or record["prompt"] + record["completion"], {})
        ids = tokenizer.encode_chat(chat)
        if rules.assistant_only:
            masks.append(tokenizer.assistant_mask(chat))
        if any(map(has_no_loss, chat.turns)):
            masks.append(_weight_mask(chat, tokenizer))
    elif "prompt" in record:
        ids = tokenizer.encode(record["prompt"] + _with_end_token(record["completion"], tokenizer))
    else:
        ids = tokenizer.encode(_with_end_token(record[rules.text_field], tokenizer))
    if "completion" in record and rules.completion_only:
        # Tokens may merge across the two, so the answer begins where they leave the prompt's.
        start = shared_length(encode_prompt(record, tokenizer), ids)
        masks.append([place >= start for place in range(len(ids))])
    return _masked(ids, masks)


def encode_pair(record: Record, tokenizer: Tokenizer) -> Pair:
    if "prompt" not in record:
        record = _with_prompt_apart(record)
    if is_chat(record):
        chats = [chat_of(record, record["prompt"] + record[column], {}) for column in PREFERENCE]
        chosen, rejected = map(tokenizer.encode_chat, chats)
    else:
        texts = [record["prompt"] + _with_end_token(record[column], tokenizer) for column in PREFERENCE]
        chosen, rejected = map(tokenizer.encode, texts)
    prompt = encode_prompt(record, tokenizer)
    start = shared_length(prompt, chosen, rejected)
    return Pair(prompt[:start], chosen[start:], rejected[start:])


def encode_prompt(record: Record, tokenizer: Tokenizer, defaults: Record | None = None) -> list[int]:
    if isinstance(record["prompt"], str):
        return tokenizer.encode(record["prompt"])
    return tokenizer.encode_chat(chat_of(record, record["prompt"], defaults or {}, awaits_answer=True))


def encoder_limit(max_length: int | None, tokenizers_limit: float | None) -> int:
    """The most tokens of a classifier's or an encoder's input."""
    if max_length:
        return max_length
    if tokenizers_limit and tokenizers_limit < _NO_LIMIT:
        return int(tokenizers_limit)
    return _USUAL_LIMIT


def require_room(prompt_length: int, positions: int | None, where: str) -> None:
    """A prompt that is cut is another prompt."""
    if not prompt_length:
        raise bad(where, "this prompt is empty", "give it some text, or remove the row")
    if positions and prompt_length >= positions:
        cause = f"this prompt has {prompt_length} tokens, and the model takes {positions} with its answer"
        raise bad(where, cause, "shorten it, or remove the row")


def _example_from_tokens(record: Record, rules: LossRules) -> Example:
    if "labels" in record:
        return Example(record[TOKENS], record["labels"])
    columns = ["assistant_masks"]
    if rules.completion_only:
        columns.append("completion_mask")
    return _masked(record[TOKENS], [record[column] for column in columns if column in record])


def _masked(ids: list[int], masks: list[list[bool]]) -> Example:
    """A token carries loss if every mask lets it."""
    labels = list(ids)
    for mask in masks:
        labels = [label if carries_loss else IGNORED for label, carries_loss in zip(labels, mask, strict=True)]
    return Example(ids, labels)


def _weight_mask(chat: Chat, tokenizer: Tokenizer) -> list[bool]:
    trace = Trace(chat)
    rendered = tokenizer.render(trace.chat)
    if without_marks(rendered) != tokenizer.render(chat):
        cause = "the chat template rewrites a conversation's text, so its turns of weight 0 cannot be found"
        raise refuse(cause, "write such rows as prompt and completion")
    silent = [index for index, turn in enumerate(chat.turns) if has_no_loss(turn)]
    spans = [trace.span_of_turn(index, rendered, tokenizer) for index in silent]
    return [not any(start in span for span in spans) for start in tokenizer.token_starts(chat)]


def _with_end_token(text: str, tokenizer: Tokenizer) -> str:
    end = tokenizer.eos_token or ""
    if text.endswith(end):
        return text
    return text + end


def _with_prompt_apart(record: Record) -> Record:
    """The prompt is what both answers begin with, less a space, which belongs to the next word."""
    chosen = record["chosen"]
    rejected = record["rejected"]
    length = 0
    while length < min(len(chosen), len(rejected)) - 1 and chosen[length] == rejected[length]:
        length += 1
    if chosen[length - 1 : length] == " " and chosen[length] != rejected[length]:
        length -= 1
    return record | {"prompt": chosen[:length], "chosen": chosen[length:], "rejected": rejected[length:]}
