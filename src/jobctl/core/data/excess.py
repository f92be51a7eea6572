"""Rows that are too long or too deep to be data."""

from typing import Any

from jobctl.core.data import bad
from jobctl.core.errors import InputError
from jobctl.core.limits import LONGEST_ROW_CHARACTERS, MOST_LEVELS


def too_long(where: str) -> InputError:
    cause = f"this row is past the limit of {LONGEST_ROW_CHARACTERS:,} characters"
    return bad(where, cause, "give each row a line of its own, and split a long text into several")


def too_deep(where: str) -> InputError:
    return bad(where, f"this row nests over {MOST_LEVELS} levels deep", "flatten it, or store that part as text")


def is_too_deep(value: Any) -> bool:
    if not isinstance(value, dict | list):
        return False
    level = [value]
    for _ in range(MOST_LEVELS):
        level = _containers_within(level)
        if not level:
            return False
    return True


def _containers_within(containers: list[Any]) -> list[Any]:
    inner = []
    for container in containers:
        items = container.values() if isinstance(container, dict) else container
        inner += [item for item in items if isinstance(item, dict | list)]
    return inner
