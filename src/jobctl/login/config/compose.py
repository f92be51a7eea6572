"""`extends` and command-line overrides: several documents become one."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jobctl.core.errors import InputError, Problem
from jobctl.core.limits import MOST_EXTENDED_FILES, MOST_LEVELS
from jobctl.login.config import document
from jobctl.login.config.document import COMMAND_LINE, Node, Origin
from jobctl.login.config.keys import is_within
from jobctl.login.config.secrets import Secrets


class Setting(NamedTuple):
    """An override that jobctl makes itself. Its text is taken as it stands."""

    key: str
    value: str | float | bool | None


Override = str | Setting  # the user's is `key.path=value`


def settings(values: Mapping[str, Any]) -> list[Override]:
    return [Setting(key, value) for key, value in values.items()]


def key_of(override: Override) -> str:
    if isinstance(override, Setting):
        return override.key
    return override.partition("=")[0]


def keys_of(overrides: Sequence[Override]) -> set[str]:
    return set(map(key_of, overrides))


def absolute(text: str, folder: Path) -> Path:
    """Links are kept: a virtual environment's python is one, and nodes may mount a folder under another name."""
    return Path(os.path.normpath(folder / os.path.expanduser(text)))


def literal(text: str, origin: Origin) -> Node:
    """A node whose text is neither typed nor interpolated."""
    return Node(text.replace("${", "$${"), origin, plain=False)


def read_with_bases(path: Path, problems: list[Problem], secrets: Secrets, named_at: str = "") -> Node:
    return _BaseReader(problems, secrets).read(path, named_at, ())


def on_bases(root: Node, file: Path, problems: list[Problem], secrets: Secrets) -> Node:
    """A part of a file, over what that part extends."""
    return _BaseReader(problems, secrets).on_bases(root, (file.resolve(),))


class _BaseReader:
    """`chain` has the files that are being read, each of which extends the next."""

    def __init__(self, problems: list[Problem], secrets: Secrets) -> None:
        self._problems = problems
        self._secrets = secrets
        self._file_count = 0

    def read(self, path: Path, named_at: str, chain: tuple[Path, ...]) -> Node:
        self._file_count += 1
        if self._file_count > MOST_EXTENDED_FILES:
            cause = f"extends leads to over {MOST_EXTENDED_FILES} files, each counted as often as it is extended"
            raise InputError(Problem(named_at, cause, "extend each file once"))
        if path.resolve() in chain:
            circle = " → ".join(file.name for file in (*chain, path))
            raise InputError(Problem(named_at, f"extends goes in a circle: {circle}", "remove one of these links"))
        root = document.read_file(path, self._problems, named_at)
        self._secrets.learn_from(root)
        return self.on_bases(root, (*chain, path.resolve()))

    def on_bases(self, root: Node, chain: tuple[Path, ...]) -> Node:
        extends = root.entries.pop("extends", None)
        merged = Node({}, root.origin)
        if extends is None or extends.is_null:
            return merge(merged, root)
        for base in extends.items():
            if base.text is None:
                raise InputError(Problem(base.origin.where, "extends must be a path", "give one path, or a list"))
            name = os.path.expandvars(base.text.replace("${env:", "${"))
            merged = merge(merged, self.read(absolute(name, base.origin.folder), base.origin.where, chain))
        return merge(merged, root)


def merge(base: Node, top: Node) -> Node:
    """Mappings merge key by key. A list or a scalar replaces what was there."""
    if not (isinstance(base.value, dict) and isinstance(top.value, dict)):
        return top
    merged = dict(base.value)
    for key, node in top.value.items():
        if key in merged:
            node = merge(merged[key], node)
        merged[key] = node
    return Node(merged, top.origin)


def override(root: Node, overrides: Sequence[Override], problems: list[Problem], secrets: Secrets) -> None:
    for change in overrides:
        try:
            _apply(root, change, problems, secrets)
        except InputError as error:
            problems.extend(error.problems)


def _apply(root: Node, change: Override, problems: list[Problem], secrets: Secrets) -> None:
    origin = Origin(COMMAND_LINE, Path.cwd())
    key = key_of(change)
    path = path_of(key, root)
    if isinstance(change, Setting):
        assign(root, path, _node_of(change.value, origin))
        return
    if "=" not in change or not all(path):
        raise InputError(Problem(COMMAND_LINE, f"{key!r} is not an override", "write key.path=value"))
    _require_shallow(path, origin)
    text = change.partition("=")[2]
    is_variable = path[0] == "env" and len(path) == 2
    if _is_enclosed(text) and not is_variable:
        node = document.parse(text, origin, problems, numbered=False)
    else:
        node = Node(text, origin)  # as it stands, so that `#` and `: ` need no second layer of quotes
    secrets.learn_from(_nested(path, node))
    assign(root, path, node)


def path_of(key: str, root: Node) -> list[str]:
    """The parts of a dotted key. A name that has dots of its own, such as a set `v1.2`, stays whole if it is there."""
    # A program's flag is the same with its dashes or without.
    names = [str(name) for name, _ in root.children() if is_within(key.lstrip("-"), str(name).lstrip("-"))]
    if not names:
        return key.split(".")
    name = min(names, key=len)
    child = root.child(name)
    rest = key.lstrip("-").removeprefix(name.lstrip("-"))
    if not rest or child is None:
        return [name]
    return [name, *path_of(rest.removeprefix("."), child)]


def _node_of(value: str | float | bool | None, origin: Origin) -> Node:
    if isinstance(value, str):
        return literal(value, origin)
    if value is None:
        return Node("", origin)
    return Node(str(value), origin)


def _is_enclosed(text: str) -> bool:
    return len(text) > 1 and text[0] + text[-1] in ("[]", "{}", '""', "''")


def _nested(path: Sequence[str], node: Node) -> Node:
    """A document that has only this key."""
    for name in reversed(path):
        node = Node({name: node}, node.origin)
    return node


def assign(root: Node, path: Sequence[str], node: Node) -> None:
    """Sets a key, and makes the mappings above it."""
    _require_shallow(path, node.origin)
    parent = root
    for depth, name in enumerate(path):
        if parent.is_null:
            parent.value = {}
        child = parent.child(name)
        if child is None and not isinstance(parent.value, dict):
            above = ".".join(path[:depth])
            raise InputError(Problem(node.origin.where, f"{above} has no part {name}", f"set {above} as a whole"))
        if depth == len(path) - 1:
            child = node
        elif child is None:
            child = Node({}, node.origin)
        if isinstance(parent.value, list):
            parent.value[int(name)] = child
        else:
            parent.entries[name] = child
        parent = child


def _require_shallow(path: Sequence[str], origin: Origin) -> None:
    if len(path) > MOST_LEVELS:
        cause = f"the key {'.'.join(path[:3])[:60]}… has {len(path)} parts, and the most is {MOST_LEVELS}"
        raise InputError(Problem(origin.where, cause, "check it for stray dots"))
