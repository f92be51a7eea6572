"""Preprocess expressions, such as clean(join(title, body, sep="\\n")). They are parsed, and never run as Python."""

import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jobctl.core.data import Record
from jobctl.core.limits import MOST_LEVELS

_TOKEN = re.compile(r"""\s*("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|`[^`]+`|[(),=]|[^\s(),='"`]+)""", re.S)
_OPENING = re.compile(r"\s*\(")
_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?")


class Column(NamedTuple):
    name: str


class Call(NamedTuple):
    function: str
    args: list[Any]
    options: dict[str, Any]


def parse(text: str) -> Any:
    """A Call, a Column or a constant. Raises ValueError."""
    if _TOKEN.sub("", text).strip():
        raise ValueError("a quote is never closed")
    tokens = ["", *reversed(_TOKEN.findall(text))]
    if max(itertools.accumulate((token == "(") - (token == ")") for token in reversed(tokens))) > MOST_LEVELS:
        raise ValueError(f"it nests over {MOST_LEVELS} calls deep")
    tree = _expression(tokens)
    if tokens[-1]:
        raise ValueError(f"{tokens[-1]} is unexpected")
    return tree


def parts(tree: Any) -> Iterator[Any]:
    yield tree
    if isinstance(tree, Call):
        for argument in (*tree.args, *tree.options.values()):
            yield from parts(argument)


def evaluate(tree: Any, record: Record, find: Callable[[str], Callable[..., Any]]) -> Any:
    if isinstance(tree, Call):
        args = [evaluate(each, record, find) for each in tree.args]
        return find(tree.function)(*args, **{name: evaluate(each, record, find) for name, each in tree.options.items()})
    return record[tree.name] if isinstance(tree, Column) else tree


def with_functions(text: str, change: Callable[[str], str]) -> str:
    """The same expression, with each function's name changed."""

    def replace(token: re.Match[str]) -> str:
        name = token[1].strip("`")
        is_called = _OPENING.match(text, token.end()) is not None
        return token[0].replace(token[1], f"`{new}`") if is_called and (new := change(name)) != name else token[0]

    return _TOKEN.sub(replace, text)


def _expression(tokens: list[str]) -> Any:
    """`tokens` is a stack, with "" at its bottom."""
    token = tokens.pop()
    if token in ("", "(", ")", ",", "="):
        raise ValueError(f"{token} is unexpected" if token else "it ends too soon")
    if token[0] in "\"'":
        escapes = {"n": "\n", "t": "\t", "\\": "\\", token[0]: token[0]}
        return re.sub(r"\\(.)", lambda found: escapes.get(found[1], found[0]), token[1:-1])
    if _NUMBER.fullmatch(token):
        return json.loads(token)
    if tokens[-1] != "(":
        return Column(token.strip("`"))
    tokens.pop()
    call = Call(token.strip("`"), [], {})
    while tokens[-1] != ")":
        if tokens[-2:-1] == ["="]:
            name, _ = tokens.pop(), tokens.pop()
            call.options[name] = _expression(tokens)
        else:
            call.args.append(_expression(tokens))
        if tokens[-1] == ",":
            tokens.pop()
        elif tokens[-1] != ")":
            raise ValueError(f"{tokens[-1]} is unexpected" if tokens[-1] else "a ( is never closed")
    tokens.pop()
    return call
