"""The built-in rewards, with the signature of TRL's. `jobctl list` describes them."""

import re
from typing import Any

from jobctl.core.data.conformed import text_of
from jobctl.ranks.scores.text import alternatives, equals, overlap_f1

_NUMBER = re.compile(r"(?:(?<!\w)-)?\d+(?:,\d{3})*(?:\.\d+)?")


def exact_match(completions: list[Any], answer: list[Any], **_: Any) -> list[float]:
    return [equals(text_of(found), wanted) for found, wanted in zip(completions, answer, strict=True)]


def contains(completions: list[Any], answer: list[Any] | None = None, text: str | None = None, **_: Any) -> list[float]:
    wanted = answer if text is None and answer else [text] * len(completions)
    pairs = zip(map(text_of, completions), map(alternatives, wanted), strict=True)
    return [float(any(each in found for each in options)) for found, options in pairs]


def word_f1(completions: list[Any], answer: list[Any], **_: Any) -> list[float]:
    return [overlap_f1(text_of(found), wanted) for found, wanted in zip(completions, answer, strict=True)]


def number_match(completions: list[Any], answer: list[Any], **_: Any) -> list[float]:
    def last(text: str) -> float | None:
        return next((float(number.replace(",", "")) for number in reversed(_NUMBER.findall(text))), None)

    pairs = zip((last(text_of(each)) for each in completions), map(alternatives, answer), strict=True)
    return [float(found is not None and found in map(last, options)) for found, options in pairs]


def regex(completions: list[Any], pattern: str, **_: Any) -> list[float]:
    return [float(re.search(pattern, text_of(each), re.S) is not None) for each in completions]


def think_format(completions: list[Any], **_: Any) -> list[float]:
    return regex(completions, r"\A\s*<think>(?!.*<think>).+</think>\s*\S")


def length(completion_ids: list[list[int]], target: int, **_: Any) -> list[float]:
    return [-abs(len(ids) - target) / max(target, 1) for ids in completion_ids]
