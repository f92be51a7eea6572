"""`extends` and command-line overrides: several documents become one."""

import os
from collections.abc import Sequence
from pathlib import Path

from jobctl.core.errors import InputError, Problem
from jobctl.core.limits import MOST_EXTENDED_FILES, MOST_LEVELS
from jobctl.login.config import document
from jobctl.login.config.document import Node, Origin
from jobctl.login.config.secrets import Secrets

COMMAND_LINE = "command line"


def absolute(text: str, folder: Path) -> Path:
    """Links are kept: a virtual environment's python is one, and nodes may mount a folder under another name."""
    return Path(os.path.normpath(folder / os.path.expanduser(text)))


def read_with_bases(
    path: Path,
    problems: list[Problem],
    secrets: Secrets,
    named_at: str = "",
    chain: tuple[Path, ...] = (),
    read: list[Path] | None = None,
) -> Node:
    """`read` gathers every file that is read on the way."""
    read = [] if read is None else read
    read.append(path)
    if len(read) > MOST_EXTENDED_FILES:
        cause = f"extends leads to over {MOST_EXTENDED_FILES} files, each counted as often as it is extended"
        raise InputError(Problem(named_at, cause, "extend each file once"))
    if path.resolve() in chain:
        circle = " → ".join(each.name for each in (*chain, path))
        raise InputError(Problem(named_at, f"extends goes in a circle: {circle}", "remove one of these links"))
    root = document.read_file(path, problems, named_at)
    secrets.learn_from(root)
    return on_bases(root, problems, secrets, (*chain, path.resolve()), read)


def on_bases(root: Node, problems: list[Problem], secrets: Secrets, chain: tuple[Path, ...], read: list[Path]) -> Node:
    """`root` over what it extends. `chain` has the files that are being read."""
    assert isinstance(root.value, dict)
    extends = root.value.pop("extends", None)
    bases = (
        [] if extends is None or extends.is_null else extends.value if isinstance(extends.value, list) else [extends]
    )
    merged = Node({}, root.origin)
    for base in bases:
        if base.text is None:
            raise InputError(Problem(base.origin.where, "extends must be a path", "give one path, or a list"))
        found = absolute(os.path.expandvars(base.text.replace("${env:", "${")), base.origin.folder)
        merged = merge(merged, read_with_bases(found, problems, secrets, base.origin.where, chain, read))
    return merge(merged, root)


def merge(base: Node, top: Node) -> Node:
    """Mappings merge key by key. A list or a scalar replaces what was there."""
    if not (isinstance(base.value, dict) and isinstance(top.value, dict)):
        return top
    merged = dict(base.value)
    for key, node in top.value.items():
        merged[key] = merge(merged[key], node) if key in merged else node
    return Node(merged, top.origin)


def override(root: Node, overrides: Sequence[str], problems: list[Problem], secrets: Secrets) -> None:
    for text in overrides:
        try:
            _apply(root, text, problems, secrets)
        except InputError as error:
            problems.extend(error.problems)


def _apply(root: Node, text: str, problems: list[Problem], secrets: Secrets) -> None:
    key, equals, value = text.partition("=")
    path = key.split(".")
    origin = Origin(COMMAND_LINE, Path.cwd())
    if not equals or not all(path):
        raise InputError(Problem(COMMAND_LINE, f"{key!r} is not an override", "write key.path=value"))
    _require_shallow(path, origin)
    # Anything else is taken as it stands, so that `#` and `: ` need no second layer of quotes.
    structured = value[:1] + value[-1:] in ("[]", "{}", '""', "''") and len(value) > 1
    if structured and not (path[0] == "env" and len(path) == 2):
        node = document.parse(value, origin, problems, numbered=False)
    else:
        node = Node(value, origin)
    alone = node
    for name in reversed(path):
        alone = Node({name: alone}, origin)
    secrets.learn_from(alone)
    assign(root, path, node)


def assign(root: Node, path: Sequence[str], node: Node) -> None:
    parent, origin = root, node.origin
    _require_shallow(path, origin)
    for depth, name in enumerate(path):
        if parent.is_null:
            parent.value = {}
        if isinstance(parent.value, str) or (isinstance(parent.value, list) and parent.child(name) is None):
            above = ".".join(path[:depth])
            raise InputError(Problem(origin.where, f"{above} has no part {name}", f"set {above} as a whole"))
        child = node if depth == len(path) - 1 else parent.child(name) or Node({}, origin)
        if isinstance(parent.value, dict):
            parent.value[name] = child
        else:
            parent.value[int(name)] = child
        parent = child


def _require_shallow(path: Sequence[str], origin: Origin) -> None:
    if len(path) > MOST_LEVELS:
        cause = f"the key {'.'.join(path[:3])[:60]}… has {len(path)} parts, and the most is {MOST_LEVELS}"
        raise InputError(Problem(origin.where, cause, "check it for stray dots"))
