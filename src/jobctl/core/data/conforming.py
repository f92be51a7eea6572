"""A record in any known form → the columns that its task's trainer reads."""

import json
import os
from typing import Any

from jobctl.core.catalog import GENERATE_TASK
from jobctl.core.data import Record, bad, excerpt, is_filled, layouts
from jobctl.core.data.conformed import EXTRAS, is_chat, text_of
from jobctl.core.data.forms import PREFERENCE, PROMPT_TASKS, TOKENS, Form, Reading, Rules
from jobctl.core.data.labels import read_label
from jobctl.core.data.turns import Turn, has_no_loss, new_turn, parsed_if_text, read_history, read_tools, read_turns
from jobctl.core.errors import InputError

TextOrTurns = str | list[Turn]
_ANSWERS = ("answer", "completion", "solution", "reference")
_LOSS_COLUMNS = ("labels", "completion_mask", "assistant_masks")
_IMAGE_COLUMNS = ("image", "images")
_TASKS_WITH_TOOLS = ("sft", "dpo", GENERATE_TASK)


def conform(record: Record, rules: Rules, where: str, folder: str = "") -> Record:
    """The record as the trainer wants it, less what it ignores. `folder` is where its images' paths start."""
    is_line_of_text_file = list(record) == ["text"]
    if is_line_of_text_file and rules.reading_of(record) is None and rules.text_field != "text":
        record = {rules.text_field: record["text"]}
    return _Row(record, rules, where).conformed(folder)


def choose_reading(record: Record, rules: Rules) -> Reading | None:
    """Spreadsheets capitalise their headers, but a name that is spelt exactly counts first."""
    return rules.reading_of(record) or rules.reading_of({name.lower() for name in record})


class _Row:
    """One record, while it is turned into its trainer's columns."""

    def __init__(self, record: Record, rules: Rules, where: str) -> None:
        self.record = record
        self.rules = rules
        self.where = where
        self.values = {name.lower(): value for name, value in record.items()} | record
        self.has_images = rules.task == "sft" and rules.model.takes_images and bool(record.keys() & _IMAGE_COLUMNS)

    def conformed(self, folder: str) -> Record:
        reading = choose_reading(self.record, self.rules)
        if reading is None:
            raise self._no_columns()
        if reading.form is not None:
            columns = self._columns_by_form(reading.form, reading.columns[1:])
        elif reading.columns == PREFERENCE:
            columns = self._whole_preference()
        else:
            columns = self._columns_as_they_are(reading)
        if is_chat(columns) and self.rules.task in _TASKS_WITH_TOOLS:
            columns |= self._template_options()
        _require_whole_characters(columns, self.where)
        if self.has_images:
            columns["images"] = self._images(folder)
        elif self.rules.model.takes_images and "prompt" in columns:
            self._refuse_images()
        if self.rules.keeps_extras:
            columns[EXTRAS] = json.dumps(self._extras(reading), default=str)
        return columns

    def _no_columns(self) -> InputError:
        purpose = "to answer" if self.rules.task == GENERATE_TASK else "to train on"
        cause = f"no column {purpose} among {', '.join(self.record)}"
        pair = self.record.get("translation")
        if not isinstance(pair, dict) or len(pair) < 2:
            return bad(self.where, cause, self.rules.remedy_for_other_columns())
        source, target, *_ = pair
        # A model without an encoder needs a layout to tell it where the source ends.
        if self.rules.model.has_encoder:
            mapping = f"{{prompt: translation.{source}, completion: translation.{target}}}"
        else:
            mapping = f"{{question: translation.{source}, answer: translation.{target}}}"
        return bad(self.where, cause, f"name the two languages, as data.columns: {mapping}")

    def _columns_as_they_are(self, reading: Reading) -> Record:
        first = reading.columns[0]
        if first == TOKENS:
            if not isinstance(self.values[TOKENS], list):
                raise self._cannot_be(TOKENS)
            return {column: self.values[column] for column in (TOKENS, *_LOSS_COLUMNS) if column in self.values}
        columns = {column: self._text(column) for column in reading.columns if column != "label"}
        columns[first] = self._as_text(columns[first], self.rules.system_prompt)
        if "label" in reading.columns:
            columns["label"] = read_label(self.values["label"], self.where)
        return columns

    def _columns_by_form(self, form: Form, answer_columns: tuple[str, ...]) -> Record:
        prompt = self._prompt(form)
        answers = {_trainers_name(column): self._answer(column) for column in answer_columns}
        if self.rules.task == "dpo" and _repeats_the_prompt(answers["chosen"], prompt, form):
            return self._whole_preference()
        has_turns = any(isinstance(value, list) for value in (prompt, *answers.values()))
        layout = self._layout(form, prompt, has_turns)
        if layout == layouts.TEXT:
            assert isinstance(prompt, str)
            return {"prompt": self._as_text(prompt, self._system()), **answers}
        turns = self._with_system(_as_turns(prompt, "user"))
        replies = {column: _as_turns(value, "assistant") for column, value in answers.items()}
        if form.is_conversation and not replies:
            if layout == layouts.CHAT and self.rules.task == "sft":
                return {"messages": turns}
            turns, replies = self._without_last_answer(turns)
        self._check_preference(replies)
        if layout == layouts.CHAT:
            return {"prompt": turns, **replies}
        texts = {column: layouts.plain_answer(reply, self.where) for column, reply in replies.items()}
        return {"prompt": layouts.plain_prompt(turns, self.where), **texts}

    def _layout(self, form: Form, prompt: TextOrTurns, has_turns: bool) -> str:
        chosen = self.rules.layout
        model = self.rules.model
        is_left_to_the_model = form.is_instruction and chosen is None
        if has_turns and not is_left_to_the_model:
            if chosen == layouts.PLAIN or model.has_encoder:
                return layouts.PLAIN
            return layouts.CHAT
        is_templated = isinstance(prompt, str) and model.bos_token and prompt.startswith(model.bos_token)
        if is_templated:
            return layouts.TEXT
        if chosen:
            return chosen
        if not form.is_instruction:
            return layouts.TEXT
        if model.chat_template and not model.has_encoder:
            return layouts.CHAT
        return layouts.PLAIN

    def _prompt(self, form: Form) -> TextOrTurns:
        if form.is_conversation:
            return self._turns(parsed_if_text(self.values[form.prompt]), form.prompt)
        if not form.is_instruction:
            return self._text_or_turns(form.prompt)
        unseen = self._filled(form.unless)
        if unseen and form.prompt not in self.rules.made:
            remedy = f"add them to it, with data.preprocess: {{{form.prompt}: 'join({form.prompt}, {unseen[0]})'}}"
            raise bad(self.where, f"the {form.prompt} has {unseen[0]}, which the model would not see", remedy)
        paragraphs = [self._text(column) for column in (form.prompt, *self._filled(form.contexts))]
        text = layouts.paragraphs(*paragraphs)
        if form.history and is_filled(self.values.get(form.history)):
            return [*read_history(self.values[form.history], self.where), new_turn("user", text)]
        return text

    def _answer(self, column: str) -> TextOrTurns:
        if column in ("completion", *PREFERENCE):
            return self._text_or_turns(column)
        return self._text(column)

    def _without_last_answer(self, turns: list[Turn]) -> tuple[list[Turn], dict[str, list[Turn]]]:
        if self.rules.task not in PROMPT_TASKS:
            return turns[:-1], {"completion": turns[-1:]}
        if _is_answered(turns):
            return turns[:-1], {}
        return turns, {}

    def _whole_preference(self) -> Record:
        """Both answers begin with the prompt."""
        chosen = self._text_or_turns("chosen")
        rejected = self._text_or_turns("rejected")
        if isinstance(chosen, str) and isinstance(rejected, str):
            system = self._system()
            return {"chosen": self._as_text(chosen, system), "rejected": self._as_text(rejected, system)}
        if isinstance(chosen, str) or isinstance(rejected, str):
            raise bad(self.where, "only one of chosen and rejected is a conversation", "give them the same form")
        if chosen[0] != rejected[0] or chosen[0]["role"] == "assistant":
            raise bad(self.where, "chosen and rejected do not begin with the same prompt", "add the column prompt")
        chosen = self._with_system(chosen)
        rejected = self._with_system(rejected)
        self._check_preference({"chosen": chosen[-1:], "rejected": rejected[-1:]})
        if self.rules.layout != layouts.PLAIN:
            return {"chosen": chosen, "rejected": rejected}
        if chosen[:-1] != rejected[:-1]:
            raise bad(self.where, "chosen and rejected differ before their last turns", "use a chat template")
        return {
            "prompt": layouts.plain_prompt(chosen[:-1], self.where),
            "chosen": layouts.plain_answer(chosen[-1:], self.where),
            "rejected": layouts.plain_answer(rejected[-1:], self.where),
        }

    def _check_preference(self, replies: dict[str, list[Turn]]) -> None:
        for column in PREFERENCE:
            if any(map(has_no_loss, replies.get(column, []))):
                raise bad(self.where, f"a turn of {column} has weight 0, but DPO scores it all", "remove the weight")

    def _system(self) -> str | None:
        if is_filled(self.values.get("system")):
            return self._text("system")
        return self.rules.system_prompt

    def _with_system(self, turns: list[Turn]) -> list[Turn]:
        system = self._system()
        if system and turns[0]["role"] != "system":
            return [new_turn("system", system), *turns]
        return turns

    def _as_text(self, text: str, system: str | None) -> str:
        model = self.rules.model
        if model.adds_bos and model.bos_token:  # or the model would get it twice
            text = text.removeprefix(model.bos_token)
        if system:
            return f"{system}\n\n{text}"
        return text

    def _filled(self, columns: tuple[str, ...]) -> list[str]:
        return [column for column in columns if is_filled(self.values.get(column))]

    def _text(self, column: str) -> str:
        value = self.values[column]
        is_nan = value != value
        if type(value) not in (str, int, float) or is_nan:
            raise self._cannot_be(column)
        return str(value)

    def _text_or_turns(self, column: str) -> TextOrTurns:
        if isinstance(self.values[column], list | dict):
            return self._turns(self.values[column], column)
        return self._text(column)

    def _turns(self, value: Any, column: str) -> list[Turn]:
        return read_turns(value, column, self.where, with_images=self.has_images)

    def _cannot_be(self, column: str) -> InputError:
        cause = f"{column} cannot be {excerpt(self.values[column])}"
        return bad(self.where, cause, self.rules.remedy_for_other_columns())

    def _template_options(self) -> Record:
        """Every conversation gets them, since a dataset takes its columns from its first row."""
        tools = None
        tool_columns = self._filled(("tools", "functions"))
        if tool_columns:
            tools = read_tools(self.values[tool_columns[0]], self.where)
        return {"tools": json.dumps(tools), "chat_template_kwargs": self.values.get("chat_template_kwargs") or {}}

    def _refuse_images(self) -> None:
        for column in self._filled(_IMAGE_COLUMNS):
            cause = f"task: {self.rules.task} would not show the model this record's {column}"
            raise bad(self.where, cause, f"to go by the text alone, set data.columns: {{unused: {column}}}")

    def _images(self, folder: str) -> list[Any]:
        images = self.record.get("images") or self.record.get("image") or []
        if not isinstance(images, list):
            images = [images]
        return [self._image(image, folder) for image in images]

    def _image(self, image: Any, folder: str) -> Any:
        path = image
        if isinstance(image, dict) and not image.get("bytes"):
            path = image.get("path")
        if not isinstance(path, str):
            return image
        path = os.path.join(folder, path)
        if not os.path.isfile(path):
            raise bad(self.where, f"the image {path} does not exist", "a relative path starts at the data file")
        return {"path": path, "bytes": None}

    def _extras(self, reading: Reading) -> Record:
        """An instruction's own columns stay, since a reward may ask for one by name."""
        left_out = set(_IMAGE_COLUMNS)
        if not reading.is_instruction:
            left_out.update(reading.columns)
        extras = {name: value for name, value in self.record.items() if name not in left_out}
        if self.rules.task in PROMPT_TASKS and reading.form:
            answer = self._reference(reading.form)
            if answer is not None:
                extras["answer"] = answer
        return extras

    def _reference(self, form: Form) -> Any:
        for column in (*_ANSWERS, *form.answers):
            answer = self.values.get(column)
            is_turns = isinstance(answer, list) and answer and isinstance(answer[-1], dict)
            if is_turns:
                return text_of(answer)
            if answer is not None:
                return answer
        turns = self._prompt(form)
        if form.is_conversation and isinstance(turns, list) and _is_answered(turns):
            return text_of(turns)
        return None


def _require_whole_characters(columns: Record, where: str) -> None:
    """Text that was cut in the middle of an emoji is valid JSON, and no tokenizer takes it."""
    if TOKENS in columns:
        return
    try:
        json.dumps(columns, ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start]).strip("'")
        raise bad(where, f"this record holds {half}, which is half a character", "remove that escape") from None


def _trainers_name(answer_column: str) -> str:
    if answer_column in PREFERENCE:
        return answer_column
    return "completion"


def _as_turns(value: TextOrTurns, role: str) -> list[Turn]:
    if isinstance(value, str):
        return [new_turn(role, value)]
    return value


def _is_answered(turns: list[Turn]) -> bool:
    return len(turns) > 1 and turns[-1]["role"] == "assistant"


def _repeats_the_prompt(chosen: TextOrTurns, prompt: TextOrTurns, form: Form) -> bool:
    """Many preference sets give the prompt in a column, and again at the start of both conversations."""
    if isinstance(chosen, str) or chosen[0]["role"] == "assistant":
        return False
    continues_the_prompt = form.prompt == "prompt" and isinstance(prompt, list) and chosen[: len(prompt)] != prompt
    return not continues_the_prompt
