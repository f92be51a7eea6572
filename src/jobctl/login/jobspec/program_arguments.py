"""`args` → the words of a command line, in the style that the program's parser reads."""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from jobctl.core.store.files import Json
from jobctl.login.config.document import typed


def words(args: list[Any] | Json, style: str | None, switches: Collection[str] = ()) -> list[str]:
    """`switches` are flags that take no value, even in a program that parses with HfArgumentParser."""
    if isinstance(args, list):
        return [_word(item) for item in args]
    if style == "hydra":
        return _hydra_words(args)
    line = []
    for key, value in args.items():
        flag = flag_of(key)
        if value is False and style == "hf" and flag not in switches:
            line += [flag, "false"]
        else:
            line += _flag_with_values(flag, value)
    return line


def flag_of(key: str) -> str:
    return key if key.startswith("-") else f"--{key}"


def _flag_with_values(flag: str, value: Any) -> list[str]:
    """True is a bare flag, and false or null leaves the flag out."""
    if value is None or value is False:
        return []
    if value is True:
        return [flag]
    if isinstance(value, list):
        return [flag, *map(_word, value)]
    return [flag, _word(value)]


def _word(value: Any) -> str:
    if isinstance(value, dict | list | bool | None):
        return json.dumps(value, ensure_ascii=False).replace("\\u0000", "\0")  # placeholders stay placeholders
    return str(value)


def _hydra_words(args: Json) -> list[str]:
    """Hydra's own flags, such as --config-name, and then `key=value` for each leaf."""
    line = []
    for key, value in args.items():
        if key.startswith("-"):
            line += _flag_with_values(key, value)
    overrides = dict(_leaves({key: value for key, value in args.items() if not key.startswith("-")}, ""))
    for key, value in overrides.items():
        is_deletion = key.startswith("~") and value is None
        line.append(key if is_deletion else f"{key}={_hydra_value(value)}")
    return line


def _leaves(mapping: Json, above: str) -> Iterator[tuple[str, Any]]:
    for key, value in mapping.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, f"{above}{key}.")
        else:
            yield f"{above}{key}", value


def _hydra_value(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_hydra_value, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_hydra_value(item)}" for key, item in value.items()) + "}"
    if not isinstance(value, str):
        return _word(value)
    looks_like_other_type = typed(value.lower()) != value.lower() or re.fullmatch(
        r"[-+]?([\d_.]+|inf|nan)", value, re.I
    )
    if re.fullmatch(r"[A-Za-z0-9_./@+-]+", value) and not looks_like_other_type:
        return value
    # Within quotes, a backslash is special only before a quote or at the end.
    escaped = re.sub(r"(\\*)('|\Z)", lambda end: 2 * end[1] + (end[2] and "\\'"), value, count=0)
    return f"'{escaped}'"
