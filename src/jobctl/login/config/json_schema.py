"""The JSON Schema of an experiment or a profile, derived from the readers of their keys.

It never refuses what the loader takes: a reader that is not described here accepts anything.
"""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

from jobctl.core import catalog
from jobctl.core.store.files import Json
from jobctl.login.config import profile_schema, readers, schema

FILES = {"experiment": schema.Experiment, "profile": profile_schema.Profile}
_FILLED_IN = r"\$\{"
_NUMERAL = r"[-+]?([0-9.]+([eE][-+]?[0-9]+)?|0[ox][0-9a-fA-F]+)"
_TIME = r"([0-9.]+\s*(d(ays?)?|h(ours?)?|m(in(ute)?s?)?|s(ec(ond)?s?)?)\s*)+|([0-9]+-)?[0-9]+(:[0-9]+){0,2}"
_TRUTHS = "|".join(
    "".join(f"[{letter.upper()}{letter}]" for letter in word) for word in ("true", "false", "yes", "no", "on", "off")
)
_LATER = {"$ref": "#/definitions/null_or_interpolated"}


def of(file: str, arguments: Mapping[str, list[str]] | None = None) -> Json:
    """`arguments` are names to offer under `training`, each with the values that it is known to take."""
    walk = _Walk()
    root = walk.fields(FILES[file])
    extends = {"description": "files to start from, merged in order", **_or_list(_typed("string"))}
    root["properties"] = {"extends": extends, **root["properties"]}
    if arguments and "training" in root["properties"]:
        offered = {name: {"examples": choices} if choices else {} for name, choices in arguments.items()}
        root["properties"]["training"]["properties"] = offered
    later = {"type": ["null", "string"], "pattern": _FILLED_IN}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",  # the newest that every editor reads
        "title": f"jobctl {file}",
        "type": "object",
        "properties": root["properties"],
        "additionalProperties": False,
        "definitions": {"null_or_interpolated": later, **walk.definitions},
    }


def _typed(*types: str, text: str | None = None, **more: Any) -> Json:
    """Null and `${…}` may stand for any value. `text` is the pattern of the other strings that may."""
    found: Json = {"type": list(dict.fromkeys([*types, "string", "null"])), **more}
    if text is not None:
        return found | {"pattern": f"^({text})$|{_FILLED_IN}"}
    return found if "string" in types else found | {"pattern": _FILLED_IN}


def _text(pattern: str | None = None, **more: Any) -> Json:
    """An editor takes 007 for a number, where jobctl reads the text."""
    return _typed("string", "number", "boolean", text=pattern, **more)


def _number(**limits: Any) -> Json:
    return _typed("number", text=_NUMERAL, **limits)


def _or_list(item: Json) -> Json:
    return {"anyOf": [item, {"type": "array", "items": item}]}


def _offering(summaries: Mapping[str, str], other: Json) -> Json:
    return {"anyOf": [*({"const": name, "description": summary} for name, summary in summaries.items()), other]}


def _summaries(table: Mapping[str, Any]) -> dict[str, str]:
    return {name: entry.summary for name, entry in table.items()}


class _Walk:
    def __init__(self) -> None:
        self.definitions: Json = {}

    def fields(self, kind: type) -> Json:
        properties = {}
        for field in dataclasses.fields(kind):
            shape = self.shape(field.metadata.get("reader"))
            has_default = isinstance(field.default, str | int | float) and field.default != ""
            properties[field.name.rstrip("_")] = shape | ({"default": field.default} if has_default else {})
        return _typed("object", properties=properties, additionalProperties=False)

    def section(self, kind: type) -> Json:
        if kind.__name__ not in self.definitions:
            self.definitions[kind.__name__] = {}  # a section may hold itself
            self.definitions[kind.__name__] = self.fields(kind)
        return {"$ref": f"#/definitions/{kind.__name__}"}

    def shape(self, reader: Callable[..., Any] | None) -> Json:
        match getattr(reader, "made_from", None):
            case ("section", kind):
                return self.section(kind)
            case ("scalar", convert):
                return self.shape(convert) or _text()
            case ("whole_number", least, most):
                limits = {"minimum": least} | ({"maximum": most} if isinstance(most, int) else {})
                return _typed("integer", text="[-+]?[0-9]+", **limits)
            case ("one_of", names):
                return {"anyOf": [{"enum": list(names)}, _LATER]}
            case ("matching", pattern, what):
                return _text(_for_any_script(pattern), description=what)
            case ("listed", item):
                return _or_list(self.shape(item))
            case ("mapping", value, check_name):
                pattern = self.shape(check_name).get("pattern")
                names = {"propertyNames": {"pattern": pattern}} if pattern else {}
                return _typed("object", additionalProperties=self.shape(value), **names)
        is_ours = getattr(reader, "__module__", "").startswith(__package__)
        describe = _WRITTEN_OUT.get(getattr(reader, "__name__", "")) if is_ours else None
        return describe(self) if describe else {}

    def sources(self) -> Json:
        where = "a file, a glob, a folder or a dataset on the hub"
        return _or_list({"anyOf": [_text(description=where), self.section(schema.Source)]})


def _for_any_script(pattern: str) -> str:
    """In JavaScript, which editors use, \\w is ASCII alone."""
    letters = r"\w\u0080-\uffff"
    return re.sub(
        r"\[[^]]*\]|\\w",
        lambda found: f"[{letters}]" if found[0] == r"\w" else found[0].replace(r"\w", letters),
        pattern,
    )


# The readers and converters that are not put together from others, by their functions' names.
_WRITTEN_OUT: dict[str, Callable[[_Walk], Json]] = {
    "_boolean": lambda _: _typed("boolean", "integer", text=f"{_TRUTHS}|0|1", minimum=0, maximum=1),
    "number": lambda _: _number(),
    "weight": lambda _: _number(exclusiveMinimum=0),
    "fraction": lambda _: _number(exclusiveMinimum=0, maximum=1, description="the share of the rows that is kept"),
    "holdout": lambda _: _number(exclusiveMinimum=0, description="a share below 1, or a number of rows"),
    "time_limit": lambda _: _typed("integer", text=_TIME, description="like 30m, 12h, 12:00:00 or 2-00:00:00"),
    "duration": lambda _: _typed(
        "integer", "boolean", text=f"{_TIME}|off|never|false", description="like 90s, 15m, 1h30m or off"
    ),
    "memory": lambda _: _typed(
        "integer", text="[0-9.]+ ?[KMGTkmgt]?([iI]?[bB])?", description="for each node, like 64G; 0 is all of it"
    ),
    "words": lambda _: _or_list(_text(r"\S+", description="a name, or a list of them")),
    "option": lambda _: _or_list(_text(description="a value, or true for a bare flag")),
    "reference": lambda _: _text(r"[\s\S]+:[^:]+", description="your own code, as file.py:name or module:name"),
    "task": lambda _: _offering(_summaries(catalog.TASKS) | {catalog.SCRIPT_TASK: catalog.SCRIPT_SUMMARY}, _text()),
    "metrics": lambda _: _or_list(_offering(_summaries(catalog.METRICS), _text())),
    "passed_on": lambda _: _typed("object", description="passed on to the library, under its own names"),
    "arguments": lambda _: _typed("array", "object", description="the program's command line"),
    "deepspeed_choice": lambda _: _offering(catalog.DEEPSPEED_PRESETS, _typed("string", "boolean", "number", "object")),
    "with_arguments": lambda _: _typed(
        "string", "number", "boolean", "object", description="a function's name, or {name: …} with its arguments"
    ),
    "quantization": lambda _: {"anyOf": [{"enum": ["4bit", "8bit"]}, _typed("object")]},
    "header": lambda walk: {"anyOf": [walk.shape(readers.boolean), {"type": "array"}]},
    "_halving": lambda walk: {"anyOf": [walk.shape(readers.boolean), walk.section(schema.Halving)]},
    "_model": lambda walk: walk.section(schema.Model),
    "_sources": lambda walk: walk.sources(),
    "_named_sets": lambda walk: {"anyOf": [walk.sources(), {"type": "object", "additionalProperties": walk.sources()}]},
    "_early_stopping": lambda walk: {
        "anyOf": [walk.shape(readers.whole_number(1)), walk.section(schema.EarlyStopping)]
    },
}
