"""The built-in preprocess functions. `jobctl list` describes them."""

import html
import re
import unicodedata
from typing import Any


def join(*values: Any, sep: str = " ") -> str:
    items = []
    for value in values:
        if isinstance(value, list):
            items += value
        else:
            items.append(value)
    return sep.join(str(item) for item in items if item not in (None, ""))


def format(template: str, *values: Any, **named: Any) -> str:
    return template.format(*values, **named)


def clean(text: str) -> str:
    text = text.replace("\r\n", "\n")
    text = re.sub(r"[\x00-\x08\x0e-\x1f\x7f\u200b\ufeff]", "", text)  # control characters, and those without width
    text = re.sub(r"[^\S\n]+", " ", text)
    text = re.sub(r" ?\n ?", "\n", text)
    return unicodedata.normalize("NFC", text).strip()


def strip(text: str) -> str:
    return text.strip()


def strip_html(text: str) -> str:
    return html.unescape(re.sub(r"</?[A-Za-z!][^<>]*>", "", text))


def lower(text: str) -> str:
    return text.lower()


def replace(text: str, pattern: str, replacement: str) -> str:
    return re.sub(pattern, replacement, text)


def truncate(text: str, characters: int) -> str:
    return text[:characters]


def get(value: Any, *keys: str | int) -> Any:
    for key in keys:
        value = value[key]
    return value


def chat(*texts: str, first: str = "user") -> list[dict[str, str]]:
    roles = ["user", "assistant"]
    if first != "user":
        roles.reverse()
    return [{"role": roles[index % 2], "content": text} for index, text in enumerate(texts)]
