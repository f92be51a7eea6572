"""Readers for the kinds of value that jobctl's keys take."""

import re
import sys
from typing import Any

from jobctl.core import units
from jobctl.core.catalog import METRIC_GROUPS, SCRIPT_TASK, TASKS, references
from jobctl.core.data import expressions
from jobctl.core.errors import suggest
from jobctl.login.config import readers
from jobctl.login.config.document import KeyPath, Node, typed
from jobctl.login.config.findings import Findings
from jobctl.login.config.readers import Invalid, boolean, listed, mapping, matching, scalar, text, whole_number


def _check_duration(value: str, example: str) -> float:
    try:
        if (duration_s := units.parse_duration_s(value)) > 0:
            return duration_s
    except ValueError:
        pass
    raise Invalid(f"is not a length of time: {value!r}", f"write it like {example}")


def time_limit(value: str) -> str:
    return units.slurm_time(_check_duration(value, "30m, 12h, 12:00:00 or 2-00:00:00"))


def duration(value: str) -> str:
    if value in ("off", "never", "false", "0"):
        return "off"
    if value.isdecimal():
        raise Invalid(f"needs a unit: {value!r}", f"write {value}s or {value}m")
    _check_duration(value, "90s, 15m, 1h30m or off")
    return value


def date(value: str) -> str:
    import datetime

    try:
        return datetime.date.fromisoformat(value).isoformat()
    except ValueError:
        raise Invalid(f"is not a date: {value!r}", "write it like 2026-01-31") from None


def memory(value: str) -> str:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT]?)(?:i?B)?", value, re.I)
    if found is None or (found[2].upper() not in ("G", "T") and "." in found[1]):
        raise Invalid(f"is not an amount of memory: {value!r}", "write it like 64G, or 0 for all of a node's")
    amount, unit = float(found[1]), found[2].upper()
    return f"{amount:.0f}{unit}" if amount.is_integer() else f"{amount * 1024:.0f}{'M' if unit == 'G' else 'G'}"


def fraction(value: str) -> float:
    number = typed(value)
    if type(number) not in (int, float) or not 0 < number <= 1:
        raise Invalid(f"cannot be {value!r}", "give a number above 0 and at most 1")
    return float(number)


def words(node: Node, path: KeyPath, findings: Findings) -> str:
    return ",".join(listed(word)(node, path, findings))


def option(node: Node, path: KeyPath, findings: Findings) -> str | bool:
    flag = typed(node.value) if isinstance(node.value, str) and node.plain else None
    return flag if isinstance(flag, bool) else ",".join(listed(text)(node, path, findings))


def passed_on(node: Node, path: KeyPath, findings: Findings) -> Any:
    return mapping(lambda child, *_: readers.passed_through(child), keep_null=True)(node, path, findings)


def deepspeed_choice(node: Node, _path: KeyPath, _findings: Findings) -> Any:
    if isinstance(node.value, list):
        raise Invalid("must be a preset, a path, a mapping or none", "write deepspeed: zero2, for example")
    return node.value if isinstance(node.value, str) else readers.passed_through(node)


def arguments(node: Node, _path: KeyPath, _findings: Findings) -> Any:
    if isinstance(node.value, str):
        raise Invalid("must be a list or a mapping", "write args: [--lr, 2e-5] or args: {lr: 2e-5}")
    return readers.passed_through(node, readers.as_argument)


def number(value: str) -> float:
    if type(found := typed(value)) not in (int, float) or not abs(found) < float("inf"):
        raise Invalid(f"must be a number, not {value!r}", "write it without a unit")
    return float(found)


def weight(value: str) -> float:
    if (found := number(value)) <= 0:
        raise Invalid(f"cannot be {value}", "give a number above 0")
    return found


def holdout(value: str) -> float:
    if not 0 < (found := number(value)) < 1 and (found < 1 or not found.is_integer()):
        raise Invalid(f"cannot be {value}", "give a share below 1, or a whole number of rows")
    return found if found < 1 else int(found)


def task(value: str) -> str:
    known = (*TASKS, SCRIPT_TASK)
    if value in known or references.is_reference(value) or value in references.entry_points("tasks", sys.path):
        return value
    raise Invalid(f"cannot be {value!r}", suggest(value, known))


def reference(value: str) -> str:
    if not references.is_reference(value):
        raise Invalid(f"does not name code: {value!r}", "write file.py:name or module:name")
    return value


def with_arguments(node: Node, path: KeyPath, findings: Findings) -> dict[str, Any]:
    """A function's name, or a mapping of `name` and its arguments."""
    if isinstance(node.value, str):
        return {"name": node.value}
    given: dict[str, Any] = passed_on(node, path, findings)
    if not isinstance(given.get("name"), str):
        raise Invalid("lacks name", "write it like {name: length, weight: 0.5, target: 100}")
    if (share := node.child("weight")) is not None:
        scalar(number)(share, path, findings)
    return given


def metrics(node: Node, path: KeyPath, findings: Findings) -> list[str]:
    given = listed(text)(node, path, findings)
    return list(dict.fromkeys(metric for name in given for metric in METRIC_GROUPS.get(name, [name])))


def header(node: Node, path: KeyPath, findings: Findings) -> Any:
    return (listed(text) if isinstance(node.value, list) else boolean)(node, path, findings)


def delimiter(value: str) -> str:
    if len(found := value.replace("\\t", "\t")) != 1:
        raise Invalid(f"cannot be {value!r}", 'give one character, such as ";"')
    return found


def _expression(value: str) -> str:
    try:
        expressions.parse(value)
    except ValueError as error:
        remedy = "write it like clean(join(title, body)), and quote it inside { } or [ ]"
        raise Invalid(f"is not an expression: {error}", remedy) from None
    return value


def preprocess_step(node: Node, path: KeyPath, findings: Findings) -> Any:
    """A lone expression makes the text; a lone function changes the whole record."""
    if not isinstance(node.value, str):
        return mapping(scalar(_expression))(node, path, findings)
    is_expression = node.value.rstrip().endswith(")") or not re.fullmatch(r"[\w.-]+|.+:[\w.]+", node.value)
    return {"text": _expression(node.value)} if is_expression else node.value


def special_tokens(node: Node, path: KeyPath, findings: Findings) -> Any:
    """A list of new ones, or the tokenizer's own names for them."""
    if not isinstance(node.value, dict):
        return listed(text)(node, path, findings)
    role = matching(
        r"(bos|eos|unk|sep|pad|cls|mask)_token|(additional|extra)_special_tokens",
        "a role",
        "write pad_token, eos_token or additional_special_tokens, for example",
    )
    return mapping(lambda child, *rest: (listed(text) if isinstance(child.value, list) else text)(child, *rest), role)(
        node, path, findings
    )


def quantization(node: Node, path: KeyPath, findings: Findings) -> Any:
    return (passed_on if isinstance(node.value, dict) else readers.one_of("4bit", "8bit"))(node, path, findings)


def lm_eval(node: Node, path: KeyPath, findings: Findings) -> Any:
    """Its tasks, or the arguments of simple_evaluate."""
    if not isinstance(node.value, dict):
        return {"tasks": listed(text)(node, path, findings)}
    if (tasks := node.child("tasks")) is None:
        raise Invalid("lacks tasks", "write lm_eval: {tasks: [hellaswag], limit: 500}, for example")
    return passed_on(node, path, findings) | {"tasks": listed(text)(tasks, (*path, "tasks"), findings)}


count = whole_number(1)
word = scalar(matching(r"\S+", "a name", "remove the white space"))
variable = matching(r"[A-Za-z_][A-Za-z0-9_]*", "a variable's name", "use letters, digits and _")
variables = mapping(text, variable, keep_null=True)
options = mapping(option, matching(r"-{0,2}[A-Za-z][\w-]+", "a long option", "write mail-type, not -m"))
