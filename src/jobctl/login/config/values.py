"""The types of value that jobctl's keys take."""

import datetime
import math
import re
import sys
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    PlainValidator,
    Tag,
    TypeAdapter,
    ValidateAs,
    ValidationError,
    WithJsonSchema,
    WrapValidator,
)

from jobctl.core import catalog, units
from jobctl.core.catalog import references
from jobctl.core.data import expressions
from jobctl.core.errors import suggest
from jobctl.core.store import tags
from jobctl.login.config.document import Scalar, is_null, passed_through, typed
from jobctl.login.config.validation import Invalid

T = TypeVar("T")
Key = TypeVar("Key")
Other = TypeVar("Other")

_TIME = r"([0-9.]+\s*(d(ays?)?|h(ours?)?|m(in(ute)?s?)?|s(ec(ond)?s?)?)\s*)+|([0-9]+-)?[0-9]+(:[0-9]+){0,2}"
_NEVER = ("off", "never", "false", "0")


class AsWritten(float):
    """A number among a script's arguments, which gets 1.10 as "1.10"."""

    text: str

    def __str__(self) -> str:
        return self.text


# Lists and mappings


def _as_list(written: Any) -> list[Any]:
    if not isinstance(written, list):
        return [written]
    return [item for item in written if not is_null(item)]


def _without_nulls(written: Any) -> Any:
    if not isinstance(written, dict):
        return written
    return {name: value for name, value in written.items() if not is_null(value)}


def _is_mapping(written: Any) -> str:
    return "<mapping>" if isinstance(written, dict) else "<other>"


def _is_list(written: Any) -> str:
    return "<list>" if isinstance(written, list) else "<other>"


Listed = Annotated[list[T], BeforeValidator(_as_list)]  # a lone value is a list of one
Keyed = Annotated[dict[Key, T], BeforeValidator(_without_nulls)]
# What was written picks the type, so that an error speaks of that one alone.
MappingOr = Annotated[Annotated[T, Tag("<mapping>")] | Annotated[Other, Tag("<other>")], Discriminator(_is_mapping)]
ListOr = Annotated[Annotated[T, Tag("<list>")] | Annotated[Other, Tag("<other>")], Discriminator(_is_list)]


# Text


class Checked:
    """Annotates a type with the function that checks it, and with what an editor may assume of it."""

    def __init__(self, check: Callable[[Any], Any], **for_editors: Any) -> None:
        self._validator = AfterValidator(check)
        self._for_editors = for_editors

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        return self._validator.__get_pydantic_core_schema__(source, handler)

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> Any:
        return handler(schema) | self._for_editors


def one_of(*names: str) -> Checked:
    def check(value: str) -> str:
        if value not in names:
            raise Invalid(f"cannot be {value!r}", suggest(value, names))
        return value

    return Checked(check, enum=list(names))


def matching(pattern: str, what: str, remedy: str) -> Checked:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise Invalid(f"is not {what}: {value!r}", remedy)
        return value

    return Checked(check, pattern=pattern)


def _offering(summaries: Mapping[str, str]) -> list[dict[str, Any]]:
    """For an editor to suggest, where other names are valid too."""
    return [*({"const": name, "description": summary} for name, summary in summaries.items()), {}]


def _require_duration_s(value: str, example: str) -> float:
    try:
        duration_s = units.parse_duration_s(value)
    except ValueError:
        duration_s = 0
    if duration_s <= 0:
        raise Invalid(f"is not a length of time: {value!r}", f"write it like {example}")
    return duration_s


def _time_limit(value: str) -> str:
    return units.slurm_time(_require_duration_s(value, "30m, 12h, 12:00:00 or 2-00:00:00"))


def _duration(value: str) -> str:
    if value in _NEVER:
        return "off"
    if value.isdecimal():
        raise Invalid(f"needs a unit: {value!r}", f"write {value}s or {value}m")
    _require_duration_s(value, "90s, 15m, 1h30m or off")
    return value


def _date(value: str) -> str:
    try:
        return datetime.date.fromisoformat(value).isoformat()
    except ValueError:
        raise Invalid(f"is not a date: {value!r}", "write it like 2026-01-31") from None


def _memory(value: str) -> str:
    """As --mem takes it, which is only a whole number."""
    parts = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT]?)(?:i?B)?", value, re.I)
    smaller_units = {"G": "M", "T": "G"}
    if parts is None or ("." in parts[1] and parts[2].upper() not in smaller_units):
        raise Invalid(f"is not an amount of memory: {value!r}", "write it like 64G, or 0 for all of a node's")
    amount = float(parts[1])
    unit = parts[2].upper()
    if amount.is_integer():
        return f"{amount:.0f}{unit}"
    return f"{amount * 1024:.0f}{smaller_units[unit]}"


def _task(value: str) -> str:
    built_in = (*catalog.TASKS, catalog.SCRIPT_TASK)
    if value in built_in or references.is_reference(value) or value in references.entry_points("tasks", sys.path):
        return value
    raise Invalid(f"cannot be {value!r}", suggest(value, built_in))


def _code_reference(value: str) -> str:
    if not references.is_reference(value):
        raise Invalid(f"does not name code: {value!r}", "write file.py:name or module:name")
    return value


def _delimiter(value: str) -> str:
    delimiter = value.replace("\\t", "\t")
    if len(delimiter) != 1:
        raise Invalid(f"cannot be {value!r}", 'give one character, such as ";"')
    return delimiter


def _expression(value: str) -> str:
    try:
        expressions.parse(value)
    except ValueError as error:
        remedy = "write it like clean(join(title, body)), and quote it inside { } or [ ]"
        raise Invalid(f"is not an expression: {error}", remedy) from None
    return value


_TASK_SUMMARIES = {name: task.summary for name, task in catalog.TASKS.items()}
_TASK_SUMMARIES[catalog.SCRIPT_TASK] = catalog.SCRIPT_SUMMARY

Word = Annotated[str, matching(r"\S+", "a name", "remove the white space")]
RunTag = Annotated[str, matching(tags.PATTERN, "a tag", tags.REMEDY)]
Words = Annotated[str, ValidateAs(Listed[Word], ",".join)]
VariableName = Annotated[str, matching(r"[A-Za-z_][A-Za-z0-9_]*", "a variable's name", "use letters, digits and _")]
Variables = dict[VariableName, str]
TimeLimit = Annotated[str, Checked(_time_limit, pattern=_TIME)]
Duration = Annotated[str, Checked(_duration, pattern="|".join([_TIME, *_NEVER]))]
Date = Annotated[str, Checked(_date)]
Memory = Annotated[str, Checked(_memory, pattern="[0-9.]+ ?[KMGTkmgt]?([iI]?[bB])?")]
Task = Annotated[str, Checked(_task, anyOf=_offering(_TASK_SUMMARIES))]
CodeReference = Annotated[str, Checked(_code_reference, pattern=r"[\s\S]+:[^:]+")]
Delimiter = Annotated[str, Checked(_delimiter)]
Expression = Annotated[str, Checked(_expression)]


# Numbers


def _fraction(written: Any) -> float:
    number = typed(written) if isinstance(written, str) else written
    if type(number) not in (int, float) or not 0 < number <= 1:
        raise Invalid(f"cannot be {written!r}", "give a number above 0 and at most 1")
    return float(number)


def _holdout(number: float) -> float:
    if 0 < number < 1:
        return number
    if number < 1 or not number.is_integer():
        raise Invalid(f"cannot be {number:g}", "give a share below 1, or a whole number of rows")
    return int(number)


Count = Annotated[int, Field(ge=1)]
CountFromZero = Annotated[int, Field(ge=0)]
Number = Annotated[float, Field(allow_inf_nan=False)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Fraction = Annotated[float, Field(gt=0, le=1), BeforeValidator(_fraction)]
Holdout = Annotated[Number, Checked(_holdout, exclusiveMinimum=0)]


# What goes on to a library or a program, and so is typed by YAML 1.2


def as_argument(written: str) -> Any:
    """By YAML 1.2, but a program must get 007 and 1.10 as they were written."""
    value = typed(written)
    if type(value) is int and str(value) != written:
        return written
    if not isinstance(value, float):
        return value
    if not math.isfinite(value):
        return written
    number = AsWritten(value)
    number.text = written
    return number


def _arguments(written: Any) -> Any:
    if isinstance(written, str):
        raise Invalid("must be a list or a mapping", "write args: [--lr, 2e-5] or args: {lr: 2e-5}")
    return passed_through(written, as_argument)


def _command_line(written: Any) -> list[str]:
    if not isinstance(written, list) or not all(isinstance(word, str) for word in written):
        raise Invalid("must be a line, or a list of words", "write command: python train.py --lr 2e-5")
    return [str(word) for word in written]


def _name_or_config(written: Any) -> Any:
    if isinstance(written, list):
        raise Invalid("must be a preset, a path, a mapping or none", "write deepspeed: zero2, for example")
    if isinstance(written, str):
        return str(written)
    return passed_through(written)


def _function_with_arguments(written: Any) -> Any:
    if isinstance(written, str):
        return {"name": Scalar(written, is_plain=False)}
    if not isinstance(written, dict):
        return written
    if not isinstance(passed_through(written.get("name")), str):
        raise Invalid("lacks name", "write it like {name: length, weight: 0.5, target: 100}")
    if "weight" in written:
        try:
            TypeAdapter(Number).validate_python(written["weight"])
        except ValidationError:
            weight = passed_through(written["weight"])
            raise Invalid(f"must be a number, not {weight!r}", "write it without a unit") from None
    return written


def _flag_or_text(written: Any, validate_text: Callable[[Any], str]) -> str | bool:
    flag = passed_through(written)
    if isinstance(flag, bool):
        return flag
    return validate_text(written)


def _preprocess_step(written: Any, validate_mapping: Callable[[Any], dict[str, str]]) -> Any:
    """A lone expression makes the text. A lone function changes the whole record."""
    if not isinstance(written, str):
        return validate_mapping(written)
    is_call = written.rstrip().endswith(")")
    if not is_call and re.fullmatch(r"[\w.-]+|.+:[\w.]+", written):
        return str(written)
    return {"text": _expression(str(written))}


def _with_groups_spelt_out(names: list[str]) -> list[str]:
    metrics: list[str] = []
    for name in names:
        metrics += catalog.METRIC_GROUPS.get(name, [name])
    return list(dict.fromkeys(metrics))


_METRIC_SUMMARIES = {name: metric.summary for name, metric in catalog.METRICS.items()}

AnyValue = Annotated[Any, AfterValidator(passed_through)]
PassedOn = Annotated[dict[str, Any], AfterValidator(passed_through)]
Arguments = Annotated[
    list[Any] | dict[str, Any], PlainValidator(_arguments), WithJsonSchema({"type": ["array", "object"]})
]
CommandLine = Annotated[list[str], PlainValidator(_command_line), WithJsonSchema({"type": ["string", "array"]})]
PathOrConfig = Annotated[
    str | dict[str, Any], PlainValidator(_name_or_config), WithJsonSchema({"type": ["string", "object"]})
]
PresetOrConfig = Annotated[PathOrConfig, Checked(lambda choice: choice, anyOf=_offering(catalog.DEEPSPEED_PRESETS))]
FunctionWithArguments = Annotated[
    PassedOn, BeforeValidator(_function_with_arguments), WithJsonSchema({"type": ["string", "object"]})
]
LongOption = Annotated[str, matching(r"-{0,2}[A-Za-z][\w-]+", "a long option", "write mail-type, not -m")]
OptionValue = Annotated[str | bool, ValidateAs(Listed[str], ",".join), WrapValidator(_flag_or_text)]
PreprocessStep = Annotated[
    Keyed[str, Expression], WrapValidator(_preprocess_step), WithJsonSchema({"type": ["string", "object"]})
]
Metric = Annotated[str, Checked(str, anyOf=_offering(_METRIC_SUMMARIES))]
Metrics = Annotated[Listed[Metric], AfterValidator(_with_groups_spelt_out)]
