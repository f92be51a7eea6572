"""YAML as a tree that remembers where each value was written, and has not yet guessed any type."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from jobctl.core.errors import InputError, Problem
from jobctl.core.limits import LARGEST_SETTINGS_BYTES, MOST_LEVELS

KeyPath = tuple[str | int, ...]
_MOST_NODES = 100_000  # aliases can make a small file expand without bound
_NULLS = ("", "~", "null", "Null", "NULL")
_BOOLEANS = {"true": True, "True": True, "TRUE": True, "false": False, "False": False, "FALSE": False}
_FLOAT = re.compile(r"[-+]?(\.\d+|\d+(\.\d*)?)([eE][-+]?\d+)?")
_SPECIAL_FLOAT = re.compile(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)")


@dataclass(frozen=True)
class Origin:
    where: str  # "exp.yaml:14"
    folder: Path  # where a relative path starts
    file: str | None = None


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
        return self.value if isinstance(self.value, str) and not self.is_null else None

    def copy(self) -> "Node":
        value = self.value
        if not isinstance(value, str):
            value = (
                [each.copy() for each in value] if isinstance(value, list) else {k: v.copy() for k, v in value.items()}
            )
        return Node(value, self.origin, self.plain)

    def child(self, key: str | int) -> "Node | None":
        if isinstance(self.value, dict):
            return self.value.get(str(key))
        if isinstance(self.value, list) and str(key).isdecimal() and int(key) < len(self.value):
            return self.value[int(key)]
        return None

    def find(self, *path: str | int) -> "Node | None":
        node: Node | None = self
        for key in path:
            node = node.child(key) if node else None
        return node

    def children(self) -> "list[tuple[str | int, Node]]":
        if isinstance(self.value, dict):
            return list(self.value.items())
        return list(enumerate(self.value)) if isinstance(self.value, list) else []

    def scalars(self, path: KeyPath = ()) -> "list[tuple[KeyPath, Node]]":
        found: list[tuple[KeyPath, Node]] = []
        self._collect(path, found)
        return found

    def _collect(self, path: KeyPath, found: "list[tuple[KeyPath, Node]]") -> None:
        if isinstance(self.value, str):
            found.append((path, self))
            return
        for key, child in self.value.items() if isinstance(self.value, dict) else enumerate(self.value):
            child._collect((*path, key), found)


def typed(text: str) -> Any:
    """An unquoted scalar by YAML 1.2: 2e-5 is a number, and `no` and 12:00:00 are text."""
    if text in _NULLS:
        return None
    if text in _BOOLEANS:
        return _BOOLEANS[text]
    if re.fullmatch(r"[-+]?[0-9]+|0o[0-7]+|0x[0-9a-fA-F]+", text):
        return int(text, 0 if text[1:2] in ("o", "x") else 10)
    if _SPECIAL_FLOAT.fullmatch(text):
        return float(text.replace(".", ""))
    return float(text) if _FLOAT.fullmatch(text) else text


def label(path: Path) -> str:
    """As short as the user would write it."""
    try:
        return str(path.relative_to(os.getcwd()))
    except (ValueError, OSError):
        return str(path)


def read_file(path: Path, problems: list[Problem], named_at: str = "") -> Node:
    """A mapping. Raises if there is nothing more to be learnt from the file."""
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
    if not isinstance(node.value, dict):
        cause = "this file is empty" if node.is_null else "this file is not a mapping"
        raise InputError(Problem(f"{name}:1", cause, "write `key: value` lines"))
    return node


def parse(content: bytes | str, origin: Origin, problems: list[Problem], *, numbered: bool) -> Node:
    try:
        root = yaml.compose(content, Loader=_Loader)
        return _Converter(origin, problems, numbered).convert(root) if root else Node("", origin)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        where = f"{origin.where}:{mark.line + 1}" if numbered and mark else origin.where
        begun = error.context_mark
        context = f" ({error.context} on line {begun.line + 1})" if numbered and begun and error.context else ""
        remedy = "quote a value that holds ': ', a bracket or '${…}' inside braces, and check the indentation"
        if "'\\t'" in str(error.problem):
            remedy = "indent with spaces, not tabs"
        raise InputError(Problem(where, f"not valid YAML: {error.problem}{context}", remedy)) from None
    except yaml.YAMLError:
        raise InputError(Problem(origin.where, "this is not UTF-8 text", "save it as UTF-8")) from None
    except _TooLarge as excess:
        where = f"{origin.where}:{excess.line}" if numbered else origin.where
        cause = f"this nests over {MOST_LEVELS} levels deep, or expands without bound: past {_MOST_NODES:,} values"
        raise InputError(Problem(where, cause, "flatten it, or remove the alias that holds itself")) from None


class _TooLarge(Exception):
    def __init__(self, mark: Any) -> None:
        self.line = mark.line + 1


class _Loader(yaml.SafeLoader):
    """PyYAML's scanner takes minutes over a long row of brackets."""

    def fetch_more_tokens(self) -> None:
        if self.flow_level + len(self.indents) > MOST_LEVELS:
            raise _TooLarge(self.get_mark())
        super().fetch_more_tokens()


class _Converter:
    def __init__(self, origin: Origin, problems: list[Problem], numbered: bool) -> None:
        self._origin, self._problems, self._numbered = origin, problems, numbered
        self._count = 0

    def convert(self, source: yaml.Node, key: yaml.Node | None = None, level: int = 0) -> Node:
        self._count += 1
        if self._count > _MOST_NODES or level > MOST_LEVELS:
            raise _TooLarge(source.start_mark)
        origin = self._origin_of(key or source)
        if isinstance(source, yaml.MappingNode):
            return Node(self._mapping(source, level), origin)
        if isinstance(source, yaml.SequenceNode):
            return Node([self.convert(item, None, level + 1) for item in source.value], origin)
        if "\0" in source.value:
            raise InputError(Problem(origin.where, "a value cannot hold a NUL character", "remove it"))
        said_text = (
            source.tag.endswith(":str") and source.start_mark.column + len(source.value) < source.end_mark.column
        )
        return Node(source.value, origin, plain=not getattr(source, "style", None) and not said_text)

    def _mapping(self, source: yaml.MappingNode, level: int) -> dict[str, Node]:
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for key, value in source.value:
            node = self.convert(value, key, level + 1)
            if not isinstance(key, yaml.ScalarNode):
                self._problems.append(Problem(node.origin.where, "a key must be text", "quote it"))
            elif key.tag.endswith(":merge"):
                for part in node.value if isinstance(node.value, list) else [node]:
                    merged = (part.value if isinstance(part.value, dict) else {}) | merged
            elif key.value in own:
                cause = f"{key.value} is set twice; the first is at {own[key.value].origin.where}"
                self._problems.append(Problem(node.origin.where, cause, "remove one, or merge the two"))
            else:
                own[key.value] = node
        return merged | own

    def _origin_of(self, source: yaml.Node) -> Origin:
        line = f":{source.start_mark.line + 1}" if self._numbered else ""
        return Origin(self._origin.where + line, self._origin.folder, self._origin.file)
