"""The parts of a record that has its task's columns: its prompt, its reference and its form."""

import json
from typing import Any

from jobctl.core.data import Record

EXTRAS = "extras"  # the other columns as JSON, for rewards and users' metrics
TURN_COLUMNS = ("messages", "prompt", "completion", "chosen", "rejected")


def is_chat(record: Record) -> bool:
    return any(isinstance(record.get(column), list) for column in TURN_COLUMNS)


def describe(record: Record) -> str:
    """The record's form in words, such as "prompt as text and completion as text"."""
    parts = []
    for column, value in record.items():
        if column in ("tools", "chat_template_kwargs", EXTRAS):
            continue
        kind = "text" if isinstance(value, str) else "a list"
        parts.append(f"{column} as {kind}")
    return " and ".join(parts)


def reference_of(record: Record) -> Any:
    """What a generation is compared with: text, a list of alternatives, or None."""
    for column in ("messages", "completion", "chosen"):
        if column in record:
            return text_of(record[column])
    return json.loads(record.get(EXTRAS, "{}")).get("answer")


def prompt_of(record: Record) -> Any:
    """What a generation goes on from: text, turns, or None."""
    if "messages" in record:
        return record["messages"][:-1]
    if "prompt" not in record and isinstance(record.get("chosen"), list):
        return record["chosen"][:-1]
    return record.get("prompt")


def text_of(value: Any) -> str:
    """The text itself, or the text of the last of some turns."""
    if not isinstance(value, list):
        return str(value)
    content = value[-1].get("content", value[-1].get("value")) or ""
    if isinstance(content, str):
        return content
    return "".join(part.get("text") or "" for part in content)
