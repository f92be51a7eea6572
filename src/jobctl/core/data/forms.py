"""The forms that people's data takes, and the columns that each task reads of them."""

import functools
from collections.abc import Collection
from dataclasses import dataclass

from jobctl.core.catalog import GENERATE_TASK

Columns = tuple[str, ...]


@dataclass(frozen=True)
class Form:
    """Where a record has its prompt and its answer."""

    prompt: str
    answers: Columns = ()  # the names that the answer goes by; none if it is a conversation's last turn
    contexts: Columns = ()  # each follows the prompt as a paragraph
    history: str | None = None  # earlier rounds
    is_instruction: bool = False  # bare text, which a layout makes into a prompt
    unless: Columns = ()  # with one of these, the prompt alone would not be the whole question

    @property
    def is_conversation(self) -> bool:
        return not self.answers

    @property
    def optional_columns(self) -> Columns:
        if self.history:
            return ("system", *self.contexts, self.history)
        return ("system", *self.contexts)


_MULTIPLE_CHOICE = ("choices", "options")
FORMS = (
    Form("prompt", ("completion",)),
    Form("messages"),  # OpenAI
    Form("conversations"),  # ShareGPT
    Form("instruction", ("output", "response"), ("input", "context"), "history", is_instruction=True),  # Alpaca, Dolly
    Form("question", ("answer",), ("context",), is_instruction=True, unless=_MULTIPLE_CHOICE),
)
PREFERENCE = ("chosen", "rejected")
TOKENS = "input_ids"
PROMPT_TASKS = ("grpo", "iterative_sft", GENERATE_TASK)


@dataclass(frozen=True)
class Reading:
    """One way for a task to read a record."""

    columns: Columns  # all are needed
    form: Form | None = None  # None where the columns are taken as they are

    @property
    def is_instruction(self) -> bool:
        return self.form is not None and self.form.is_instruction

    @property
    def is_conversation(self) -> bool:
        return self.form is not None and self.form.is_conversation

    @property
    def all_columns(self) -> Columns:
        if self.form is None:
            return self.columns
        return self.columns + self.form.optional_columns


@dataclass(frozen=True)
class ModelTraits:
    """The traits of a model that decide how a record is read."""

    chat_template: str | None = None
    bos_token: str | None = None
    adds_bos: bool = False  # the tokenizer puts it before every text
    takes_images: bool = False  # else a column of that name is one more to ignore
    has_encoder: bool = False
    classifies: bool = False


@dataclass(frozen=True)
class Rules:
    """All that decides how the records of one source are read."""

    task: str
    model: ModelTraits
    text_field: str = "text"
    layout: str | None = None
    system_prompt: str | None = None
    keeps_extras: bool = False
    made: Columns = ()  # columns that the user mapped or computed, and so means to train on

    @functools.cached_property
    def readings(self) -> list[Reading]:
        """The first that fits a record counts."""
        return sorted(self._usual_readings(), key=lambda reading: not self._is_meant(reading))

    def reading_of(self, columns: Collection[str]) -> Reading | None:
        for reading in self.readings:
            if all(column in columns for column in reading.columns):
                return reading
        return None

    @property
    def table_forms(self) -> list[Columns]:
        """What the columns of a table without a header may be."""
        plain = []
        for reading in self.readings:
            if not (reading.is_conversation or reading.is_instruction or TOKENS in reading.columns):
                plain.append(reading.columns)
        if self.task in PROMPT_TASKS and not self.model.classifies:
            plain.insert(1, ("prompt", "answer"))
        return plain

    def remedy_for_other_columns(self) -> str:
        names = [" and ".join(reading.columns) for reading in self.readings if TOKENS not in reading.columns]
        return f"task: {self.task} reads {', or '.join(names)}; map yours with data.columns"

    def _is_meant(self, reading: Reading) -> bool:
        """An `answer` may have been made for a metric alone, so of an instruction only the prompt tells."""
        if reading.is_instruction:
            return reading.columns[0] in self.made
        return any(column in self.made for column in reading.columns)

    def _usual_readings(self) -> list[Reading]:
        """In the trainers' own order, and then the forms that only jobctl reads."""
        tokens = Reading((TOKENS,))
        text = Reading((self.text_field,))
        prompts = [Reading((form.prompt,), form) for form in FORMS]
        if self.task == "pretrain":
            return [tokens, text]
        if self.task == "classification":
            return [Reading(("text", "text_pair", "label")), Reading(("text", "label"))]
        if self.task == "dpo":
            return [*(Reading((form.prompt, *PREFERENCE), form) for form in FORMS), Reading(PREFERENCE)]
        if self.task == GENERATE_TASK and self.model.classifies:
            return [Reading(("text", "text_pair")), text]
        if self.task == GENERATE_TASK:
            return [*prompts, Reading(("text",), Form("text", ("completion",))), Reading(("chosen",), Form("chosen"))]
        if self.task in PROMPT_TASKS:
            return prompts
        answered = []
        for form in FORMS:
            answered += _with_an_answer(form)
        if self.task == "seq2seq":
            return answered
        return sorted([tokens, *answered, text], key=lambda reading: reading.is_instruction)


def _with_an_answer(form: Form) -> list[Reading]:
    if form.is_conversation:
        return [Reading((form.prompt,), form)]
    return [Reading((form.prompt, answer), form) for answer in form.answers]
