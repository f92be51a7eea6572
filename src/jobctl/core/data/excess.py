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
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MOST_LEVELS):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
        if not level:
            return False
    return True
