"""The built-in rewards, with the signature of TRL's. `jobctl list` describes them."""

import re
from typing import Any

from jobctl.core.data.conformed import text_of
from jobctl.ranks.scores.text import alternatives, equals, overlap_f1

_NUMBER = re.compile(r"(?:(?<!\w)-)?\d+(?:,\d{3})*(?:\.\d+)?")


def exact_match(completions: list[Any], answer: list[Any], **_: Any) -> list[float]:
    return [equals(text_of(completion), reference) for completion, reference in zip(completions, answer, strict=True)]


def contains(completions: list[Any], answer: list[Any] | None = None, text: str | None = None, **_: Any) -> list[float]:
    references: list[Any] = [text] * len(completions)
    if text is None and answer:
        references = answer
    scores = []
    for completion, reference in zip(completions, references, strict=True):
        completion_text = text_of(completion)
        is_contained = any(alternative in completion_text for alternative in alternatives(reference))
        scores.append(float(is_contained))
    return scores


def word_f1(completions: list[Any], answer: list[Any], **_: Any) -> list[float]:
    pairs = zip(completions, answer, strict=True)
    return [overlap_f1(text_of(completion), reference) for completion, reference in pairs]


def number_match(completions: list[Any], answer: list[Any], **_: Any) -> list[float]:
    scores = []
    for completion, reference in zip(completions, answer, strict=True):
        number = _last_number(text_of(completion))
        right_numbers = [_last_number(alternative) for alternative in alternatives(reference)]
        scores.append(float(number is not None and number in right_numbers))
    return scores


def _last_number(text: str) -> float | None:
    numbers = _NUMBER.findall(text)
    if not numbers:
        return None
    return float(numbers[-1].replace(",", ""))


def regex(completions: list[Any], pattern: str, **_: Any) -> list[float]:
    return [float(re.search(pattern, text_of(completion), re.S) is not None) for completion in completions]


def think_format(completions: list[Any], **_: Any) -> list[float]:
    return regex(completions, r"\A\s*<think>(?!.*<think>).+</think>\s*\S")


def length(completion_ids: list[list[int]], target: int, **_: Any) -> list[float]:
    return [-abs(len(ids) - target) / max(target, 1) for ids in completion_ids]
