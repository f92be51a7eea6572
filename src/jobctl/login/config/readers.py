"""Reading a document's nodes by the type that each key expects.

A bad value is reported at its line and replaced by the default, so the rest is still checked. This is not
pydantic because importing that and building its models would take as long as all the rest of `submit`.
"""

import dataclasses
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from jobctl.core.errors import suggest
from jobctl.login.config.document import KeyPath, Node, typed
from jobctl.login.config.findings import Findings, dotted

T = TypeVar("T")
Reader = Callable[[Node, KeyPath, Findings], Any]
_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


class Invalid(Exception):
    """Its arguments are the cause, which follows the key's name, and the remedy."""


class AsWritten(float):
    """A number among a script's arguments, which gets 1.10 as "1.10"."""

    text: str

    def __str__(self) -> str:
        return self.text


def _made(function: T, *parts: Any) -> T:
    """Notes what a reader was made from, for json_schema.py."""
    vars(function)["made_from"] = parts
    return function


def key(reader: Reader, default: Any = None, *, factory: Callable[[], Any] | None = None) -> Any:
    """A field of a section."""
    if factory:
        return dataclasses.field(default_factory=factory, metadata={"reader": reader})
    return dataclasses.field(default=default, metadata={"reader": reader})


def subsection(kind: type, reader: Reader | None = None) -> Any:
    return dataclasses.field(default_factory=kind, metadata={"reader": reader or section(kind), "section": kind})


def read_section(kind: type[T], node: Node, path: KeyPath, findings: Findings) -> T:
    fields = {name.rstrip("_"): field for name, field in kind.__dataclass_fields__.items()}  # type: ignore[attr-defined]
    values = {}
    for name, child in _entries(node).items():
        if name not in fields:
            _report_unknown(fields, (*path, name), findings)
        elif not child.is_null:
            for value in _attempt(fields[name].metadata["reader"], child, (*path, name), findings):
                values[fields[name].name] = value
    return kind(**values)


def as_data(section: Any) -> dict[str, Any]:
    """By the keys' own names, of which Python reserves `class`."""
    return {name.rstrip("_"): _as_plain(value) for name, value in vars(section).items()}


def _as_plain(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list):
        return [_as_plain(item) for item in value]
    return {key: _as_plain(item) for key, item in value.items()} if isinstance(value, dict) else as_data(value)


def section(kind: type) -> Reader:
    return _made(lambda node, path, findings: read_section(kind, node, path, findings), "section", kind)


def scalar(convert: Callable[[str], Any], what: str = "a single value") -> Reader:
    def read(node: Node, _path: KeyPath, _findings: Findings) -> Any:
        if not isinstance(node.value, str):
            remedy = "give one value, and quote it if it holds brackets or ': '"
            raise Invalid(f"must be {what}, not {_describe(node)}", remedy)
        return convert(node.value)

    return _made(read, "scalar", convert)


def whole_number(least: int, most: float = float("inf")) -> Reader:
    def convert(value: str) -> int:
        if not re.fullmatch(r"[-+]?[0-9]+", value):
            raise Invalid(f"must be a whole number, not {value!r}", "write it without a unit or a decimal point")
        if not least <= int(value) <= most:
            raise Invalid(
                f"cannot be {value}", f"give at least {least}" if int(value) < least else f"give at most {most}"
            )
        return int(value)

    return _made(scalar(convert, "a whole number"), "whole_number", least, most)


def one_of(*names: str) -> Reader:
    def convert(value: str) -> str:
        if value not in names:
            raise Invalid(f"cannot be {value!r}", suggest(value, names))
        return value

    return _made(scalar(convert), "one_of", names)


def matching(pattern: str, what: str, remedy: str) -> Callable[[str], str]:
    def convert(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise Invalid(f"is not {what}: {value!r}", remedy)
        return value

    return _made(convert, "matching", pattern, what)


def listed(reader: Reader) -> Reader:
    """A lone value is a list of one."""

    def read(node: Node, path: KeyPath, findings: Findings) -> list[Any]:
        if not isinstance(node.value, list):
            return [reader(node, path, findings)]
        items = [(index, item) for index, item in enumerate(node.value) if not item.is_null]
        return [value for index, item in items for value in _attempt(reader, item, (*path, index), findings)]

    return _made(read, "listed", reader)


def mapping(reader: Reader, check_name: Callable[[str], str] = str, *, keep_null: bool = False) -> Reader:
    def read_entry(node: Node, path: KeyPath, findings: Findings) -> Any:
        check_name(str(path[-1]))
        return reader(node, path, findings)

    def read(node: Node, path: KeyPath, findings: Findings) -> dict[str, Any]:
        entries = [(name, child) for name, child in _entries(node).items() if keep_null or not child.is_null]
        return {
            name: value for name, child in entries for value in _attempt(read_entry, child, (*path, name), findings)
        }

    return _made(read, "mapping", reader, check_name)


def passed_through(node: Node, convert: Callable[[str], Any] = typed) -> Any:
    if isinstance(node.value, dict):
        return {name: passed_through(child, convert) for name, child in node.value.items()}
    if isinstance(node.value, list):
        return [passed_through(child, convert) for child in node.value]
    return convert(node.value) if node.plain else node.value


def as_argument(written: str) -> Any:
    """By YAML 1.2, but a program must get 007 and 1.10 as they were written."""
    value = typed(written)
    if isinstance(value, float):
        value = AsWritten(value)
        value.text = written
        return value if abs(value) < float("inf") else written
    return written if type(value) is int and str(value) != written else value


def _boolean(value: str) -> bool:
    if value.lower() not in _BOOLEANS:
        raise Invalid(f"must be true or false, not {value!r}", "write true or false")
    return _BOOLEANS[value.lower()]


text = scalar(str)
boolean = scalar(_boolean, "true or false")


def _attempt(reader: Reader, node: Node, path: KeyPath, findings: Findings) -> Iterator[Any]:
    """The value, or nothing once its problem is reported."""
    try:
        yield reader(node, path, findings)
    except Invalid as invalid:
        if path not in findings.spoiled:
            findings.add(path, f"{dotted(path)} {invalid.args[0]}", invalid.args[1])


def _entries(node: Node) -> dict[str, Node]:
    if not isinstance(node.value, dict):
        raise Invalid(f"must be a mapping, not {_describe(node)}", "write `key: value` lines under it")
    return node.value


def _describe(node: Node) -> str:
    return (
        repr(node.value) if isinstance(node.value, str) else "a list" if isinstance(node.value, list) else "a mapping"
    )


def _report_unknown(fields: dict[str, Any], path: KeyPath, findings: Findings) -> None:
    name = str(path[-1])
    remedy = suggest(name, fields)
    if remedy.endswith("?"):
        meant = (*path[:-1], remedy.split()[-1].rstrip("?"))
        if findings.root.find(*meant) is None:  # its absence is the same mistake
            findings.spoiled.append(meant)
    else:
        inner = {outer: field.metadata["section"] for outer, field in fields.items() if "section" in field.metadata}
        homes = [outer for outer, kind in inner.items() if name in kind.__dataclass_fields__]
        remedy = f"move it under {homes[0]}" if homes else remedy
    findings.add(path, f"{dotted(path)} is not a known key", remedy)
