"""The JSON Schema of an experiment or a profile, for editors.

pydantic's own schema describes values that have been read. An editor sees them as written, and must never refuse
what the loader takes: so null and `${…}` may stand for any value, and a number may be quoted.
"""

import re
from collections.abc import Mapping

from jobctl.core.store.files import Json
from jobctl.login.config.profile_schema import Profile
from jobctl.login.config.schema import Experiment
from jobctl.login.config.validation import Section

FILES: dict[str, type[Section]] = {"experiment": Experiment, "profile": Profile}
_INTERPOLATED = r"\$\{"
_NULL_OR_INTERPOLATED = {"type": ["null", "string"], "pattern": _INTERPOLATED}
_TRUTHS = ("true", "false", "yes", "no", "on", "off", "t", "f", "y", "n")
_EXTENDS = {
    "description": "Files to start from, merged in order. Mappings merge, and lists are replaced.",
    "type": "array",
    "items": {"type": "string"},
}


def json_schema(file: str, trainer_arguments: Mapping[str, list[str]] | None = None) -> Json:
    """`trainer_arguments` are names to offer under `training`, each with the values that it is known to take."""
    strict = FILES[file].model_json_schema(ref_template="#/definitions/{model}")
    properties = _each_for_editors({"extends": _EXTENDS} | strict["properties"])
    if trainer_arguments and "training" in properties:
        offered = {name: _suggesting(choices) for name, choices in trainer_arguments.items()}
        properties["training"]["properties"] = offered
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",  # the newest that every editor reads
        "title": f"jobctl {file}",
        "type": "object",
        "properties": properties,
        "additionalProperties": False,
        "definitions": _each_for_editors(strict["$defs"]),
    }


def _suggesting(choices: list[str]) -> Json:
    return {"examples": choices} if choices else {}


def _each_for_editors(schemas: Json) -> Json:
    return {name: _for_editors(schema) for name, schema in schemas.items()}


def _for_editors(strict: Json) -> Json:
    schema = {word: value for word, value in strict.items() if word != "title"}
    about = {word: schema.pop(word) for word in ("description", "default") if word in schema}
    if about.get("default") in (None, ""):
        about.pop("default", None)
    return about | _loosened(schema)


def _loosened(schema: Json) -> Json:
    kind = schema.get("type")
    if kind is None:
        return _loosened_choice(schema)
    if "enum" in schema:
        return {"anyOf": [{"enum": schema["enum"]}, _NULL_OR_INTERPOLATED]}
    if kind == "array":
        item = _for_editors(schema["items"])
        return {"anyOf": [item, {"type": "array", "items": item}]}
    if kind == "object":
        return _loosened_mapping(schema)
    if kind == "string":
        return _loosened_text(schema)
    if kind == "boolean":
        truths = "|".join(map(_in_any_case, _TRUTHS))
        return _or_text(["boolean", "integer"], f"{truths}|0|1") | {"minimum": 0, "maximum": 1}
    if kind in ("integer", "number"):
        return schema | _or_text([kind], r"\s*[-+]?([0-9_.]+([eE][-+]?[0-9]+)?|0[ox][0-9a-fA-F]+)\s*")
    if "string" in kind:  # an editor takes 007 for a number, where jobctl reads the text
        return schema | {"type": [*kind, "number", "boolean", "null"]}
    return schema | _or_text(kind)


def _loosened_choice(schema: Json) -> Json:
    """Each loosened branch takes null, so `oneOf` would no longer hold."""
    branches = schema.get("anyOf") or schema.get("oneOf")
    if not branches:
        return schema
    loosened = [_for_editors(branch) for branch in branches if branch != {"type": "null"}]
    if len(loosened) == 1:
        return loosened[0]
    return {"anyOf": loosened}


def _loosened_mapping(schema: Json) -> Json:
    loosened = schema | _or_text(["object"])
    if "properties" in schema:
        loosened["properties"] = _each_for_editors(schema["properties"])
    for names, values in loosened.pop("patternProperties", {}).items():
        other_names = f"^(?!({_in_any_script(names)})$)"
        loosened["patternProperties"] = {other_names: {"type": "null"}}  # which takes an entry away
        loosened["additionalProperties"] = values
    if isinstance(loosened.get("additionalProperties"), dict):
        loosened["additionalProperties"] = _for_editors(loosened["additionalProperties"])
    return loosened


def _loosened_text(schema: Json) -> Json:
    """An editor takes 007 for a number, where jobctl reads the text."""
    if "pattern" in schema:
        return schema | _or_text(["number", "boolean"], _in_any_script(schema["pattern"]))
    return schema | {"type": ["string", "number", "boolean", "null"]}


def _or_text(types: list[str], pattern: str | None = None) -> Json:
    """These types, null, text with `${…}`, and text of this pattern."""
    text = _INTERPOLATED
    if pattern is not None:
        text = f"^({pattern})$|{_INTERPOLATED}"
    return {"type": [*types, "string", "null"], "pattern": text}


def _in_any_case(word: str) -> str:
    return "".join(f"[{letter.upper()}{letter}]" for letter in word)


def _in_any_script(pattern: str) -> str:
    """In JavaScript, which editors use, \\w is ASCII alone."""
    letters = r"\w\u0080-\uffff"

    def widened(part: re.Match[str]) -> str:
        if part[0] == r"\w":
            return f"[{letters}]"
        return part[0].replace(r"\w", letters)

    return re.sub(r"\[[^]]*\]|\\w", widened, pattern)
