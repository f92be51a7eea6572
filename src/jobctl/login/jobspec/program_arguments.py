"""`args` → the words of a command line, in the style that the program's parser reads."""

import itertools
import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from jobctl.core.store.files import Json
from jobctl.login.config.document import typed

_HYDRAS_FLAGS = ("config-name", "config-path", "config-dir", "multirun")


def as_in(command: list[str], args: Json) -> Json:
    """`args`, with a nested mapping as dotted keys where the command has such flags, as `--optimizer.lr`."""
    spelt: Json = {}
    for key, value in args.items():
        has_dotted_flags = any(word.startswith(f"{flag_of(key)}.") for word in command)
        if has_dotted_flags:
            spelt |= dict(_leaves({key: value}, ""))
        else:
            spelt[key] = value
    return spelt


def without_overridden(command: list[str], args: Json, style: str | None) -> list[str]:
    """The command, less the arguments that `args` sets anew."""
    if style == "hydra":
        keys = {key for key, _ in _leaves(args, "")}
        return [word for word in command if "=" not in word or word.partition("=")[0] not in keys]
    new_values = {flag_of(key): value for key, value in args.items()}
    kept = []
    rest = list(command)
    while rest:
        word = rest.pop(0)
        flag, equals, _ = word.partition("=")
        if flag not in new_values:
            kept.append(word)
        elif not equals:
            del rest[: _count_of_values(rest, new_values[flag])]
    return kept


def _count_of_values(following: list[str], new_value: Any) -> int:
    """How many of the words after a flag belong to it, judging by the kind of value that it takes."""
    values = list(itertools.takewhile(lambda word: not re.match(r"--?[A-Za-z]", word), following))
    if isinstance(new_value, list):
        return len(values)
    if isinstance(new_value, bool):
        values = [word for word in values[:1] if word.lower() in ("true", "false")]
    return min(1, len(values))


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
        if _is_hydras_flag(key):
            line += _flag_with_values(flag_of(key), value)
    overrides = dict(_leaves({key: value for key, value in args.items() if not _is_hydras_flag(key)}, ""))
    for key, value in overrides.items():
        is_deletion = key.startswith("~") and value is None
        line.append(key if is_deletion else f"{key}={_hydra_value(value)}")
    return line


def _is_hydras_flag(key: str) -> bool:
    return key.startswith("-") or key in _HYDRAS_FLAGS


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
