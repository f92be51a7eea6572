"""Validating a document with pydantic, so that each error has its line and a remedy.

pydantic gets every scalar as the text that was written, so a key's type decides what `007` or `12:00:00` means.
A bad value is reported and left out, and the rest is still validated and returned.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, model_validator
from pydantic_core import ErrorDetails
from typing_extensions import Self

from jobctl.core.errors import closest_name, suggest
from jobctl.login.config.document import KeyPath, Node, Scalar, is_null
from jobctl.login.config.findings import Findings, dotted

_ONE_VALUE = "give one value, and quote it if it holds brackets or ': '"
# By the start of pydantic's type of error: what the value must be, and the remedy if it is other text.
_EXPECTED = {
    "string": ("a single value", _ONE_VALUE),
    "int": ("a whole number", "write it without a unit or a decimal point"),
    "float": ("a number", "write it without a unit"),
    "finite": ("a number", "write it without a unit"),
    "bool": ("true or false", "write true or false"),
}
_BOUNDS = {
    "greater_than": "give a number above {gt:g}",
    "greater_than_equal": "give at least {ge}",
    "less_than_equal": "give at most {le}",
}


class Invalid(ValueError):
    """What a validator raises. The cause follows the key's name."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause)
        self.cause = cause
        self.remedy = remedy


class Section(BaseModel):
    """A mapping of jobctl's own keys, in which null restores a key's default."""

    # `class` is Python's, so its field is `class_`.
    model_config = ConfigDict(frozen=True, extra="forbid", alias_generator=lambda name: name.rstrip("_"))

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, written: Any) -> Any:
        if not isinstance(written, dict):
            return written
        values = {}
        for name, value in written.items():
            if name not in _keys(cls):
                values[name] = _UnknownIn(cls)
            elif not is_null(value):
                values[name] = value
        return values

    def updated(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class _UnknownIn(NamedTuple):
    """Stands for the value of an unknown key, since pydantic's error does not name the section."""

    section: type[Section]


def key(description: str, default: Any = None, *, factory: Callable[[], Any] | None = None) -> Any:
    """A field of a section. The description goes into the JSON Schema and the manual's reference."""
    if factory:
        return Field(default_factory=factory, description=description)
    return Field(default=default, description=description)


def validate(kind: Any, node: Node, path: KeyPath, findings: Findings) -> Any:
    """The node as a value of this type, or None if nothing of it is valid. `path` leads to it in `findings`."""
    holder = [node.as_written()]
    is_first_pass = True
    while holder:
        try:
            return _validator(kind)(holder[0])
        except ValidationError as failure:
            errors = [(_keys_to(holder[0], error["loc"]), error) for error in failure.errors()]
        # What fails in a later pass only lacks a value that has been reported.
        if is_first_pass:
            for keys, error in errors:
                _report(error, (*path, *keys), findings)
        is_first_pass = False
        for keys, _ in reversed(errors):
            _remove(holder, (0, *keys))
    return None


def as_data(section: Section) -> dict[str, Any]:
    """By the keys' own names. model_dump would turn a number that keeps its spelling into a plain one."""
    return {name.rstrip("_"): _as_plain(value) for name, value in vars(section).items()}


def _as_plain(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list):
        return [_as_plain(item) for item in value]
    if isinstance(value, dict):
        return {name: _as_plain(item) for name, item in value.items()}
    return as_data(value)


@functools.cache
def _validator(kind: Any) -> Callable[[Any], Any]:
    return TypeAdapter(kind).validate_python


@functools.cache
def _keys(section: type[Section]) -> dict[str, Any]:
    """The type of each key."""
    return {name.rstrip("_"): field.annotation for name, field in section.model_fields.items()}


def _keys_to(written: Any, location: KeyPath) -> KeyPath:
    """pydantic's location, less the steps that the user did not write, as into the list that a lone value makes."""
    keys: list[str | int] = []
    for step in location:
        if isinstance(written, list) and isinstance(step, int):
            step = [index for index, item in enumerate(written) if not is_null(item)][step]
        elif not (isinstance(written, dict) and step in written):
            continue
        keys.append(step)
        written = written[step]
    return tuple(keys)


def _remove(written: Any, keys: KeyPath) -> None:
    *above, last = keys
    for step in above:
        if isinstance(written, dict) and step not in written:
            return
        written = written[step]
    if isinstance(written, dict):
        written.pop(last, None)
    elif above:
        written[last] = Scalar("")  # null, which keeps the other items in their places
    else:
        written.clear()


def _report(error: ErrorDetails, path: KeyPath, findings: Findings) -> None:
    if error["type"] == "extra_forbidden":
        _report_unknown_key(error["input"].section, path, findings)
    elif path not in findings.faulty_paths:
        invalid = _in_our_words(error)
        findings.add(path, f"{dotted(path)} {invalid.cause}", invalid.remedy)


def _in_our_words(error: ErrorDetails) -> Invalid:
    kind = error["type"]
    context = error.get("ctx", {})
    value = error["input"]
    if isinstance(context.get("error"), Invalid):
        invalid: Invalid = context["error"]
        return invalid
    if kind in _BOUNDS:
        return Invalid(f"cannot be {value}", _BOUNDS[kind].format(**context))
    if kind in ("model_type", "dict_type"):
        return Invalid(f"must be a mapping, not {_described(value)}", "write `key: value` lines under it")
    expected, remedy = _EXPECTED.get(kind.partition("_")[0], ("another value", error["msg"]))
    if not isinstance(value, str):
        remedy = _ONE_VALUE
    return Invalid(f"must be {expected}, not {_described(value)}", remedy)


def _described(value: Any) -> str:
    if isinstance(value, list):
        return "a list"
    if isinstance(value, dict):
        return "a mapping"
    return repr(value)


def _report_unknown_key(section: type[Section], path: KeyPath, findings: Findings) -> None:
    name = str(path[-1])
    known = _keys(section)
    remedy = suggest(name, known)
    meant = closest_name(name, known)
    if meant is None:
        holders = [outer for outer, kind in known.items() if _is_section(kind) and name in _keys(kind)]
        if holders:
            remedy = f"move it under {holders[0]}"
    elif findings.root.find(*path[:-1], meant) is None:
        findings.faulty_paths.append((*path[:-1], meant))  # its absence is the same mistake
    findings.add(path, f"{dotted(path)} is not a known key", remedy)


def _is_section(kind: Any) -> bool:
    return Section in getattr(kind, "__mro__", ())
