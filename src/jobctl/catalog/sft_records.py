"""The forms that a record for `task: sft` may take. Submitting and the job read files with the same code."""

import codecs
import json
from collections.abc import Iterable, Iterator
from typing import Any

from jobctl.errors import InputError, Problem, suggest

_FORMS = 'write {"text": …}, {"prompt": …, "completion": …} or {"messages": [{"role": …, "content": …}]}'


def columns_of(record: dict[str, Any], text_field: str) -> tuple[str, ...]:
    """The columns that carry the example, by SFTTrainer's own precedence. Empty if there are none."""
    forms = (("input_ids",), ("prompt", "completion"), ("messages",), ("conversations",), (text_field,))
    return next((form for form in forms if all(column in record for column in form)), ())


def is_chat(record: dict[str, Any]) -> bool:
    return any(isinstance(record.get(column), list) for column in ("messages", "conversations", "prompt"))


def read_records(lines: Iterable[bytes], file: str, text_field: str) -> Iterator[dict[str, Any]]:
    """Each record of a JSONL file, less the columns that training ignores. Raises at the first bad one."""
    first_form = None
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        where = f"{file}:{number}"
        record = _parse(line, where)
        columns = columns_of(record, text_field)
        if not columns:
            raise InputError(Problem(where, f"no column to train on among {', '.join(record)}", _FORMS))
        for column in columns:
            _check_value(column, record[column], where)
        form = {column: type(record[column]) for column in columns}
        first_form = first_form or form
        if form != first_form or len(set(form.values())) > 1:
            cause = f"this record has {_describe(form)}, but the file began with {_describe(first_form)}"
            raise InputError(Problem(where, cause, "give every record of a file the same form"))
        yield _trimmed(record, columns)
    if first_form is None:
        raise InputError(Problem(file, "this file has no records", _FORMS))


def _trimmed(record: dict[str, Any], columns: tuple[str, ...]) -> dict[str, Any]:
    """Every conversation gets the optional columns, since a dataset takes its columns from its first row."""
    kept = {column: record[column] for column in columns}
    if is_chat(kept):
        tools = record.get("tools")
        kept["tools"] = tools if isinstance(tools, str) else json.dumps(tools)
        kept["chat_template_kwargs"] = record.get("chat_template_kwargs") or {}
    elif "input_ids" in kept:
        kept |= {
            column: record[column] for column in ("labels", "completion_mask", "assistant_masks") if column in record
        }
    return kept


def _parse(line: bytes, where: str) -> dict[str, Any]:
    if line.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"["):
        raise InputError(Problem(where, "this is a JSON array, not a JSON object", "convert it with `jq -c '.[]'`"))
    try:
        record = json.loads(line.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(Problem(where, "this line is not UTF-8", "save the file as UTF-8")) from None
    except json.JSONDecodeError as error:
        cause = f"this line is not JSON: {error.msg} at column {error.pos + 1}"
        raise InputError(Problem(where, cause, "write one whole JSON object on each line")) from None
    if not isinstance(record, dict):
        raise InputError(Problem(where, "this line is not a JSON object", "write one object on each line"))
    return record


def _check_value(column: str, value: Any, where: str) -> None:
    if isinstance(value, str) and column not in ("messages", "conversations", "input_ids"):
        return
    if column == "input_ids" and isinstance(value, list):
        return
    if column not in ("messages", "conversations", "prompt", "completion") or not isinstance(value, list):
        raise InputError(Problem(where, f"{column} cannot be {json.dumps(value)[:40]}", _FORMS))
    for turn in value or [None]:
        if not isinstance(turn, dict) or not ("role" in turn or "from" in turn):
            raise InputError(Problem(where, f"{column} needs turns that each have a role", _FORMS))
        if not turn.keys() & {"content", "value", "tool_calls"}:
            other = next((key for key in turn if key != "role"), "")
            raise InputError(Problem(where, f"a turn of {column} has no content", suggest(other, ["content"])))


def _describe(form: dict[str, type]) -> str:
    return " and ".join(f"{column} as {'text' if kind is str else 'a list'}" for column, kind in form.items())
