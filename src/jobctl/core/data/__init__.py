"""From a data file to records that a task can use. Submitting and the job read with the same code."""

import json
from typing import Any

from jobctl.core.errors import InputError, Problem

Record = dict[str, Any]


def bad(where: str, cause: str, remedy: str) -> InputError:
    return InputError(Problem(where, cause, remedy))


def excerpt(value: Any) -> str:
    """The start of a value, for an error to quote."""
    return json.dumps(value, ensure_ascii=False, default=str)[:40]


def is_filled(value: Any) -> bool:
    """pandas writes a missing value as NaN, and a table as blank text."""
    if isinstance(value, str):
        return value.strip() not in ("", "[]")
    is_nan = value != value
    return not (value is None or value == [] or is_nan)
