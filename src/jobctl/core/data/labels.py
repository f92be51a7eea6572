"""A classifier's labels. Each distinct one becomes a class, so a slip must not make another."""

import re
from collections.abc import Collection
from typing import Any

from jobctl.core.data import bad, excerpt
from jobctl.core.errors import suggest

# Not + - # < = >, which tell C++ from C, -1 from 1, and <=50K from >50K.
_SURROUNDINGS = " .,;:!?\"'`*()[]{}\u201c\u201d\u2018\u2019\u00ab\u00bb\u3002"
_WHOLE_NUMBER = re.compile(r"([-+]?\d+)(\.0*)?")
_SCORE = re.compile(r"[-+]?(\d*[.,]\d+(e[-+]?\d+)?|\d+e-\d+)%?|nan", re.I)
_IF_MEANT = "list all the labels as data.labels"


def read_label(value: Any, where: str) -> str:
    """The same text from any format."""
    if type(value) is float and value.is_integer():
        value = int(value)
    if type(value) not in (str, int, bool) or not str(value).strip():
        raise bad(where, f"label cannot be {excerpt(value)}", "give one name or whole number")
    return str(value).strip()


def require_known(label: str, known: Collection[str], where: str) -> None:
    if label not in known:
        raise bad(where, f"the label {label} is not among those of training", suggest(label, known))


class LabelSet:
    """The labels that the training data brings, where the user has not listed them."""

    def __init__(self) -> None:
        self.first_seen_at: dict[str, str] = {}
        self._by_spelling: dict[str, str] = {}

    def add(self, label: str, where: str) -> None:
        if label in self.first_seen_at:
            return
        if _SCORE.fullmatch(label) and not _WHOLE_NUMBER.fullmatch(label):
            cause = f"the label {label} is a score, and task: classification would make a class of each score"
            raise bad(where, cause, f"turn the scores into classes; if it is the name of a class, {_IF_MEANT}")
        other = self._by_spelling.setdefault(_bare(label), label)
        if other != label:
            cause = f"the label {label!r} would be another class than {other!r} of {self.first_seen_at[other]}"
            raise bad(where, cause, f"spell them alike; if they are two classes, {_IF_MEANT}")
        self.first_seen_at[label] = where


def _bare(label: str) -> str:
    number = _WHOLE_NUMBER.fullmatch(label)
    if number:
        return number[1]
    return label.strip(_SURROUNDINGS).casefold() or label
