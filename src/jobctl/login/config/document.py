"""YAML as a tree that remembers where each value was written, and has not yet guessed any type."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from jobctl.core.errors import InputError, Problem
from jobctl.core.limits import LARGEST_SETTINGS_BYTES, MOST_LEVELS

KeyPath = tuple[str | int, ...]
COMMAND_LINE = "command line"
_MOST_NODES = 100_000  # aliases can make a small file expand without bound
_NULLS = ("", "~", "null", "Null", "NULL")
_BOOLEANS = {"true": True, "True": True, "TRUE": True, "false": False, "False": False, "FALSE": False}


class Origin(NamedTuple):
    where: str  # "exp.yaml:14"
    folder: Path  # where a relative path starts
    file: str | None = None

    @property
    def is_command_line(self) -> bool:
        return self.where == COMMAND_LINE


class Scalar(str):
    """A value's text, which knows whether it was quoted."""

    is_plain: bool

    def __new__(cls, text: str, is_plain: bool = True) -> "Scalar":
        scalar = super().__new__(cls, text)
        scalar.is_plain = is_plain
        return scalar


@dataclass
class Node:
    value: "dict[str, Node] | list[Node] | str"
    origin: Origin
    plain: bool = True  # unquoted, so its text may mean a number, a boolean or null

    @property
    def is_null(self) -> bool:
        return self.plain and self.value in _NULLS

    @property
    def text(self) -> str | None:
        """None for null, a list and a mapping."""
        if isinstance(self.value, str) and not self.is_null:
            return self.value
        return None

    @property
    def entries(self) -> "dict[str, Node]":
        """Those of a node that is known to be a mapping."""
        assert isinstance(self.value, dict)
        return self.value

    def clear(self) -> None:
        """Makes it null."""
        self.value = ""
        self.plain = True

    def copy(self) -> "Node":
        value = self.value
        if isinstance(value, list):
            value = [item.copy() for item in value]
        elif isinstance(value, dict):
            value = {key: child.copy() for key, child in value.items()}
        return Node(value, self.origin, self.plain)

    def child(self, key: str | int) -> "Node | None":
        if isinstance(self.value, dict):
            return self.value.get(str(key))
        if isinstance(self.value, list) and str(key).isdecimal() and int(key) < len(self.value):
            return self.value[int(key)]
        return None

    def find(self, *path: str | int) -> "Node | None":
        node = self
        for key in path:
            child = node.child(key)
            if child is None:
                return None
            node = child
        return node

    def given(self, *path: str | int) -> "Node | None":
        """The node at this path, unless it is null."""
        node = self.find(*path)
        if node is None or node.is_null:
            return None
        return node

    def children(self) -> "list[tuple[str | int, Node]]":
        if isinstance(self.value, dict):
            return list(self.value.items())
        if isinstance(self.value, list):
            return list(enumerate(self.value))
        return []

    def items(self) -> "list[Node]":
        """Those of a list. A lone value is a list of one."""
        if isinstance(self.value, list):
            return self.value
        return [self]

    def scalars(self, path: KeyPath = ()) -> "list[tuple[KeyPath, Node]]":
        return list(self._scalars(path))

    def _scalars(self, path: KeyPath) -> "Iterator[tuple[KeyPath, Node]]":
        if isinstance(self.value, str):
            yield path, self
        for key, child in self.children():
            yield from child._scalars((*path, key))

    def as_written(self) -> Any:
        """Plain lists and mappings, with a Scalar for each value."""
        if isinstance(self.value, dict):
            return {key: child.as_written() for key, child in self.value.items()}
        if isinstance(self.value, list):
            return [item.as_written() for item in self.value]
        return Scalar(self.value, self.plain)

    def as_data(self) -> Any:
        """Typed by YAML 1.2."""
        return passed_through(self.as_written())


def is_null(written: object) -> bool:
    return isinstance(written, Scalar) and written.is_plain and written in _NULLS


def typed(text: str) -> Any:
    """An unquoted scalar by YAML 1.2: 2e-5 is a number, and `no` and 12:00:00 are text."""
    if text in _NULLS:
        return None
    if text in _BOOLEANS:
        return _BOOLEANS[text]
    if re.fullmatch(r"[-+]?[0-9]+", text):
        return int(text)
    if re.fullmatch(r"0o[0-7]+|0x[0-9a-fA-F]+", text):
        return int(text, base=0)
    if re.fullmatch(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)", text):
        return float(text.replace(".", ""))
    if re.fullmatch(r"[-+]?(\.\d+|\d+(\.\d*)?)([eE][-+]?\d+)?", text):
        return float(text)
    return text


def passed_through(written: Any, convert: Callable[[str], Any] = typed) -> Any:
    """With each unquoted Scalar converted, for a library that takes the values as they come."""
    if isinstance(written, dict):
        return {key: passed_through(value, convert) for key, value in written.items()}
    if isinstance(written, list):
        return [passed_through(item, convert) for item in written]
    if not isinstance(written, Scalar):
        return written
    if written.is_plain:
        return convert(str(written))
    return str(written)


def label(path: Path) -> str:
    """The path as short as the user would write it."""
    try:
        return str(path.relative_to(os.getcwd()))
    except (ValueError, OSError):
        return str(path)


def read_file(path: Path, problems: list[Problem], named_at: str = "") -> Node:
    """The file's mapping. Raises if there is nothing more to be learnt from the file."""
    name = label(path)
    try:
        with path.open("rb") as file:
            content = file.read(LARGEST_SETTINGS_BYTES + 1)
    except OSError as error:
        raise InputError(Problem(named_at, f"cannot read {name}: {error.strerror}", "check the path")) from None
    if len(content) > LARGEST_SETTINGS_BYTES:
        cause = f"this file is past the limit of {LARGEST_SETTINGS_BYTES >> 20} MiB for settings"
        raise InputError(Problem(f"{name}:1", cause, "is it the right file? Data goes under data.train"))
    if path.suffix == ".json":  # JSON is YAML, but for its tabs
        content = content.replace(b"\t", b" ")
    node = parse(content, Origin(name, path.parent, str(path)), problems, numbered=True)
    if node.is_null:
        raise InputError(Problem(f"{name}:1", "this file is empty", "write `key: value` lines"))
    if not isinstance(node.value, dict):
        raise InputError(Problem(f"{name}:1", "this file is not a mapping", "write `key: value` lines"))
    return node


def parse(content: bytes | str, origin: Origin, problems: list[Problem], *, numbered: bool) -> Node:
    """`numbered` is false for text that has no lines to name, such as an override."""
    converter = _Converter(origin, problems, numbered)
    try:
        root = yaml.compose(content, Loader=_Loader)
        if root is None:
            return Node("", origin)
        return converter.convert(root)
    except yaml.MarkedYAMLError as error:
        where = converter.where(error.problem_mark or error.context_mark)
        raise InputError(_syntax_problem(error, where, numbered)) from None
    except yaml.YAMLError:
        raise InputError(Problem(origin.where, "this is not UTF-8 text", "save it as UTF-8")) from None
    except _TooLarge as excess:
        cause = f"this nests over {MOST_LEVELS} levels deep, or expands without bound: past {_MOST_NODES:,} values"
        remedy = "flatten it, or remove the alias that holds itself"
        raise InputError(Problem(converter.where(excess.mark), cause, remedy)) from None


def _syntax_problem(error: yaml.MarkedYAMLError, where: str, numbered: bool) -> Problem:
    cause = f"not valid YAML: {error.problem}"
    if numbered and error.context and error.context_mark:
        cause += f" ({error.context} on line {error.context_mark.line + 1})"
    if "'\\t'" in str(error.problem):  # PyYAML tells of a tab only in these words
        return Problem(where, cause, "indent with spaces, not tabs")
    remedy = "quote a value that holds ': ', a bracket or '${…}' inside braces, and check the indentation"
    return Problem(where, cause, remedy)


class _TooLarge(Exception):
    def __init__(self, mark: Any) -> None:
        self.mark = mark


class _Loader(yaml.SafeLoader):
    """PyYAML's scanner takes minutes over a long row of brackets."""

    def fetch_more_tokens(self) -> None:
        if self.flow_level + len(self.indents) > MOST_LEVELS:
            raise _TooLarge(self.get_mark())
        super().fetch_more_tokens()


class _Converter:
    """From PyYAML's nodes to ours."""

    def __init__(self, origin: Origin, problems: list[Problem], numbered: bool) -> None:
        self._origin = origin
        self._problems = problems
        self._numbered = numbered
        self._node_count = 0

    def where(self, mark: Any) -> str:
        if self._numbered and mark:
            return f"{self._origin.where}:{mark.line + 1}"
        return self._origin.where

    def convert(self, source: yaml.Node, key: yaml.Node | None = None, level: int = 0) -> Node:
        self._node_count += 1
        if self._node_count > _MOST_NODES or level > MOST_LEVELS:
            raise _TooLarge(source.start_mark)
        origin = self._origin._replace(where=self.where((key or source).start_mark))
        if isinstance(source, yaml.MappingNode):
            return Node(self._mapping(source, level), origin)
        if isinstance(source, yaml.SequenceNode):
            return Node([self.convert(item, None, level + 1) for item in source.value], origin)
        if "\0" in source.value:
            raise InputError(Problem(origin.where, "a value cannot hold a NUL character", "remove it"))
        return Node(source.value, origin, plain=_is_plain(source))

    def _mapping(self, source: yaml.MappingNode, level: int) -> dict[str, Node]:
        entries: dict[str, Node] = {}
        merged: dict[str, Node] = {}  # through `<<`, where the first counts
        for key, value in source.value:
            node = self.convert(value, key, level + 1)
            if not isinstance(key, yaml.ScalarNode):
                self._problems.append(Problem(node.origin.where, "a key must be text", "quote it"))
            elif key.tag.endswith(":merge"):
                for part in node.items():
                    if isinstance(part.value, dict):
                        merged = part.value | merged
            elif key.value in entries:
                cause = f"{key.value} is set twice; the first is at {entries[key.value].origin.where}"
                self._problems.append(Problem(node.origin.where, cause, "remove one, or merge the two"))
            else:
                entries[key.value] = node
        return merged | entries


def _is_plain(scalar: yaml.Node) -> bool:
    """Neither quoted nor tagged `!!str`, which shows only in the room that the tag takes."""
    if getattr(scalar, "style", None):
        return False
    has_prefix = scalar.start_mark.column + len(scalar.value) < scalar.end_mark.column
    return not (has_prefix and scalar.tag.endswith(":str"))
