"""What happens to each record of one source: its columns are mapped, it is preprocessed, and it takes its form."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

from jobctl.core.catalog import PREPROCESS, TASKS, references
from jobctl.core.data import Record, bad, conformed, expressions, is_filled, labels
from jobctl.core.data.conforming import choose_reading, conform
from jobctl.core.data.formats import Mark, Reader
from jobctl.core.data.forms import FORMS, ModelTraits, Reading, Rules
from jobctl.core.errors import suggest

Step = str | dict[str, str]  # a function of the whole record, or an expression for each column that it sets
_UNKNOWN_MODEL = ModelTraits()


class Recipe:
    """The way from one source's records to those of its task."""

    def __init__(
        self,
        task: str,
        text_field: str | None,
        data: Record,
        source: Record,
        *,
        evaluating: bool,
        model: ModelTraits = _UNKNOWN_MODEL,
    ) -> None:
        """`data` has the options of the whole section, which those of the `source` replace."""
        options = dict(data)
        if evaluating and data.get("eval_preprocess") is not None:
            options["preprocess"] = data["eval_preprocess"]
        options |= source
        if task == "seq2seq":
            model = dataclasses.replace(model, has_encoder=True)
        self._file_options = source
        self.columns: dict[str, str] = options.get("columns") or {}
        self.steps: list[Step] = options.get("preprocess") or []
        self.rules = Rules(
            task=task,
            model=model,
            text_field=text_field or "text",
            layout=options.get("layout"),
            system_prompt=options.get("system_prompt"),
            keeps_extras=evaluating or TASKS[task].rewarded,
            made=(*self.columns, *_columns_set_by(self.steps)),
        )
        self.labels: Collection[str] | None = None  # those that a record may have
        self.fit_to_template: Callable[[Record, str], Record] | None = None
        self._first_form: str | None = None

    def reader(self, path: str, label: str, start: Mark = (0, 0)) -> Reader:
        if self.columns:  # a table without a header then has column1, column2…
            return Reader(path, label, self._file_options, (), start, [tuple(self.columns.values())])
        headers = [reading.columns for reading in self.rules.readings]
        read_by_expressions = self._columns_in_expressions()
        if read_by_expressions:
            headers.append(tuple(read_by_expressions))
        return Reader(path, label, self._file_options, self.rules.table_forms, start, headers)

    @property
    def runs_own_code(self) -> bool:
        return any(name not in PREPROCESS for name in functions_in(self.steps))

    def apply(self, record: Record, where: str, folder: str = "") -> Record | None:
        """None if a function has dropped it."""
        changed = self._preprocessed(record, where)
        if changed is None:
            return None
        changed = conform(changed, self.rules, where, folder)
        if self.labels is not None and "label" in changed:
            labels.require_known(changed["label"], self.labels, where)
        form = conformed.describe(changed)
        self._first_form = self._first_form or form
        if form != self._first_form:
            cause = f"this record has {form}, but its source began with {self._first_form}"
            raise bad(where, cause, "give every record the same form")
        if self.fit_to_template and conformed.is_chat(changed):
            return self.fit_to_template(changed, where)
        return changed

    def mapped(self, record: Record, where: str) -> Record:
        others = {name: value for name, value in record.items() if name not in self.columns.values()}
        return others | {ours: _column(theirs, record, where) for ours, theirs in self.columns.items()}

    def note_on_unread_columns(self, record: Record, where: str) -> str | None:
        """A note, if a known form would give the model more of this record, or give it otherwise."""
        reading = choose_reading(self._preprocessed(record, where) or {}, self.rules)
        if reading is None:
            return None
        if self.rules.made:
            return self._note_on_unmapped_columns(record, reading, where)
        return self._note_on_text_beside_instruction(record, reading, where)

    def _note_on_text_beside_instruction(self, record: Record, reading: Reading, where: str) -> str | None:
        if reading.columns != (self.rules.text_field,):
            return None
        other_columns = {name: None for name in record if name not in reading.columns}
        other_reading = choose_reading(other_columns, self.rules)
        if other_reading is None or not other_reading.is_instruction:
            return None
        prompt = other_reading.columns[0]
        remedy = f"for loss on the answer alone, set data.columns: {{{prompt}: {prompt}}}"
        return f"{where} is read by its column {reading.columns[0]}, with loss on all of it; {remedy}"

    def _note_on_unmapped_columns(self, record: Record, reading: Reading, where: str) -> str | None:
        sources = (*self.columns.values(), *self._columns_in_expressions())
        read = {name.lower() for name in (*sources, *reading.all_columns)}
        forms = [form for form in FORMS if form.is_instruction and form.prompt in read]
        unread = set()
        for form in forms:
            unread |= set(form.optional_columns) - read
        filled = [name for name, value in record.items() if name.lower() in unread and is_filled(value)]
        if not filled:
            return None
        cause = f"{where} has {' and '.join(filled)}, which your mapping leaves out, so the model will not see it"
        return f"{cause}; keep the name {forms[0].prompt}, and jobctl reads it too"

    def _preprocessed(self, record: Record, where: str) -> Record | None:
        changed = self.mapped(record, where)
        for step in self.steps:
            stepped = _take_step(step, changed, where)
            if stepped is None:
                return None
            changed = stepped
        return changed

    def _columns_in_expressions(self) -> list[str]:
        names = []
        for step in self.steps:
            if isinstance(step, dict):
                names += [part.name for part in _parts_of(step) if isinstance(part, expressions.Column)]
        return names


def _column(name: str, record: Record, where: str) -> Any:
    """A dot reaches into a mapping, as in translation.en."""
    outer, _, inner = name.partition(".")
    if name not in record and inner and isinstance(record.get(outer), dict):
        return _column(inner, record[outer], where)
    _require(name, record, where)
    return record[name]


def functions_in(steps: list[Step]) -> Iterator[str]:
    for step in steps:
        if isinstance(step, str):
            yield step
        else:
            yield from (part.function for part in _parts_of(step) if isinstance(part, expressions.Call))


def _columns_set_by(steps: list[Step]) -> Iterator[str]:
    for step in steps:
        if isinstance(step, dict):
            yield from step


def _parts_of(expression_by_column: dict[str, str]) -> Iterator[Any]:
    for text in expression_by_column.values():
        yield from expressions.parts(_parsed(text))


_parsed = functools.cache(expressions.parse)


@functools.cache
def _function(name: str) -> Any:
    return references.load(name, "preprocess", PREPROCESS)


def _take_step(step: Step, record: Record, where: str) -> Record | None:
    if isinstance(step, str):
        result = _guarded(step, where, _function(step), dict(record))
        if result is not None and not isinstance(result, dict):
            cause = f"{references.short_name(step)} returned {type(result).__name__}"
            raise bad(where, cause, "return the record, or None to drop it")
        return result
    values = {}
    for column, text in step.items():
        for part in expressions.parts(_parsed(text)):
            if isinstance(part, expressions.Column):
                _require(part.name, record, where)
            elif isinstance(part, expressions.Call):
                _function(part.function)  # a failed import is no fault of this record
        values[column] = _guarded(text, where, expressions.evaluate, _parsed(text), record, _function)
    return record | values


def _guarded(name: str, where: str, function: Any, *args: Any) -> Any:
    try:
        return function(*args)
    except Exception as error:
        cause = f"{name} failed: {type(error).__name__}: {error}"
        raise bad(where, cause, "mend the record or the function") from error


def _require(column: str, record: Record, where: str) -> None:
    if column not in record:
        raise bad(where, f"this record has no column {column}", suggest(column, record))
