"""Preprocess expressions, such as clean(join(title, body, sep="\\n")). They are parsed, and never run as Python."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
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
    if _depth(reversed(tokens)) > MOST_LEVELS:
        raise ValueError(f"it nests over {MOST_LEVELS} calls deep")
    tree = _expression(tokens)
    if tokens[-1]:
        raise ValueError(f"{tokens[-1]} is unexpected")
    return tree


def _depth(tokens: Iterable[str]) -> int:
    """The most brackets that are open at once."""
    open_brackets = 0
    deepest = 0
    for token in tokens:
        if token == "(":
            open_brackets += 1
        elif token == ")":
            open_brackets -= 1
        deepest = max(deepest, open_brackets)
    return deepest


def parts(tree: Any) -> Iterator[Any]:
    yield tree
    if isinstance(tree, Call):
        for argument in (*tree.args, *tree.options.values()):
            yield from parts(argument)


def evaluate(tree: Any, record: Record, function_named: Callable[[str], Callable[..., Any]]) -> Any:
    if isinstance(tree, Column):
        return record[tree.name]
    if not isinstance(tree, Call):
        return tree
    args = [evaluate(argument, record, function_named) for argument in tree.args]
    options = {name: evaluate(option, record, function_named) for name, option in tree.options.items()}
    return function_named(tree.function)(*args, **options)


def with_functions(text: str, change: Callable[[str], str]) -> str:
    """The same expression, with each function's name changed."""

    def replace(token: re.Match[str]) -> str:
        is_called = _OPENING.match(text, token.end()) is not None
        if not is_called:
            return token[0]
        name = token[1].strip("`")
        new_name = change(name)
        if new_name == name:
            return token[0]
        return token[0].replace(token[1], f"`{new_name}`")

    return _TOKEN.sub(replace, text)


def _expression(tokens: list[str]) -> Any:
    """Takes one expression off `tokens`, which is a stack with "" at its bottom."""
    token = tokens.pop()
    if not token:
        raise ValueError("it ends too soon")
    if token in ("(", ")", ",", "="):
        raise ValueError(f"{token} is unexpected")
    if token[0] in "\"'":
        return _unquoted(token)
    if _NUMBER.fullmatch(token):
        return json.loads(token)
    if tokens[-1] == "(":
        return _call(token.strip("`"), tokens)
    return Column(token.strip("`"))


def _unquoted(token: str) -> str:
    quote = token[0]
    escapes = {"n": "\n", "t": "\t", "\\": "\\", quote: quote}
    return re.sub(r"\\(.)", lambda escape: escapes.get(escape[1], escape[0]), token[1:-1])


def _call(function: str, tokens: list[str]) -> Call:
    """Takes the brackets and the arguments off `tokens`."""
    call = Call(function, [], {})
    tokens.pop()  # (
    while tokens[-1] != ")":
        is_option = len(tokens) > 1 and tokens[-2] == "="
        if is_option:
            name = tokens.pop()
            tokens.pop()  # =
            call.options[name] = _expression(tokens)
        else:
            call.args.append(_expression(tokens))
        if not tokens[-1]:
            raise ValueError("a ( is never closed")
        if tokens[-1] == ",":
            tokens.pop()
        elif tokens[-1] != ")":
            raise ValueError(f"{tokens[-1]} is unexpected")
    tokens.pop()  # )
    return call
