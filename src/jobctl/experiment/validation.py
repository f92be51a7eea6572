"""A document becomes a model. What is wrong is reported and left out, so that the rest can still be checked."""

import contextlib
import os
import typing
from collections.abc import Iterator
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from jobctl.errors import suggest
from jobctl.experiment.document import KeyPath, Node, typed
from jobctl.experiment.findings import Findings, dotted
from jobctl.experiment.schema import Invalid

M = TypeVar("M", bound=BaseModel)
_PASSED_THROUGH = ("training", "deepspeed", "args")
_EXPECTED = {
    "int": ("a whole number", "write it without a unit or a decimal point"),
    "float": ("a number", "write it like 0.5"),
    "bool": ("true or false", "write true or false"),
    "string": ("a single value", "quote it if it holds brackets or ': '"),
    "dict": ("a mapping", "write `key: value` lines under it"),
    "model": ("a mapping", "write `key: value` lines under it"),
    "list": ("a list", "write it like [a, b]"),
    "none": ("null", "this version of jobctl has no such feature"),
}


class AsWritten(float):
    """A number among a script's arguments, which gets 1.10 as "1.10"."""

    text: str

    def __str__(self) -> str:
        return self.text


def validate(kind: type[M], findings: Findings) -> M:
    first = True
    while True:
        try:
            with _without_plugins():
                return kind.model_validate(plain_data(findings.root))
        except ValidationError as failure:
            errors = failure.errors()
        paths = [_path_in(findings.root, error["loc"]) for error in errors]
        # Taking one value out can spoil what held it, which is no further mistake.
        fresh = [
            (path, error) for path, error in zip(paths, errors, strict=True) if first or not findings.spoils(*path)
        ]
        first = False
        for path, error in fresh:
            _report(kind, findings, path, dict(error))
        for path in paths:
            _remove(findings.root, path)


@contextlib.contextmanager
def _without_plugins() -> Iterator[None]:
    """To look for them, pydantic opens a file of every installed package."""
    ours = "PYDANTIC_DISABLE_PLUGINS" not in os.environ
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    try:
        yield
    finally:
        if ours:
            del os.environ["PYDANTIC_DISABLE_PLUGINS"]


def plain_data(node: Node, path: KeyPath = ()) -> Any:
    passed_through = bool(path) and path[0] in _PASSED_THROUGH and (len(path) > 1 or not isinstance(node.value, str))
    if isinstance(node.value, dict):
        keeps_null = passed_through or path[-1:] == ("env",)
        children = node.value.items()
        return {key: plain_data(child, (*path, key)) for key, child in children if keeps_null or not child.is_null}
    if isinstance(node.value, list):
        children_ = enumerate(node.value)
        return [plain_data(child, (*path, i)) for i, child in children_ if passed_through or not child.is_null]
    if not node.plain:
        return node.value
    if path[-2:-1] in (("sbatch",), ("srun",)) and not passed_through:
        return value if isinstance(value := typed(node.value), bool) else node.value
    if not passed_through:
        return node.value
    return _argument(node.value) if path[0] == "args" else typed(node.value)


def _argument(text: str) -> Any:
    value = typed(text)
    if isinstance(value, float):
        value = AsWritten(value)
        value.text = text
        return value if abs(value) < float("inf") else text
    return text if type(value) is int and str(value) != text else value


def _path_in(root: Node, location: KeyPath) -> KeyPath:
    """pydantic's location has steps for what a validator wrapped, such as a lone source in a list."""
    node, path = root, []
    for key in location:
        if isinstance(node.value, list) and isinstance(key, int):
            key = [index for index, item in enumerate(node.value) if not item.is_null][key]
        if child := node.child(key):
            node = child
            path.append(key)
    return tuple(path)


def _remove(root: Node, path: KeyPath) -> None:
    """An item of a list is made null instead, so that the others keep their places."""
    parent = root.find(*path[:-1])
    if parent and isinstance(parent.value, dict):
        parent.value.pop(str(path[-1]), None)
    elif parent and (node := parent.child(path[-1])):
        node.value, node.plain = "", True


def _report(kind: type[BaseModel], findings: Findings, path: KeyPath, error: dict[str, Any]) -> None:
    name, problem = dotted(path), error["type"]
    context = error.get("ctx", {})
    shown = repr(error["input"]) if isinstance(error["input"], str) else f"a {type(error['input']).__name__}"
    shown = shown.replace("a dict", "a mapping")
    if isinstance(invalid := context.get("error"), Invalid):
        findings.add(path, f"{name} {invalid.cause}", invalid.remedy)
    elif problem == "extra_forbidden":
        _report_unknown(kind, findings, path, error["loc"])
    elif problem == "missing":
        if not findings.spoils(*path):
            findings.add(path, f"{name} lacks {error['loc'][-1]}", "add it")
    elif problem == "literal_error":
        options = context["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        findings.add(path, f"{name} cannot be {shown}", suggest(str(error["input"]), options))
    elif expected := _EXPECTED.get(problem.partition("_")[0]):
        findings.add(path, f"{name} must be {expected[0]}, not {shown}", expected[1])
    else:
        findings.add(path, f"{name} cannot be {shown}", error["msg"].replace("Input should", "it must"))


def _report_unknown(kind: type[BaseModel], findings: Findings, path: KeyPath, location: KeyPath) -> None:
    section = kind
    for step in location[:-1]:
        if isinstance(step, str) and step in section.model_fields:
            section = _model_in(section.model_fields[step].annotation) or section
    key = str(path[-1])
    remedy = suggest(key, section.model_fields)
    if remedy.endswith("?"):  # its absence is the same mistake
        meant = (*path[:-1], remedy.split()[-1].rstrip("?"))
        if findings.root.find(*meant) is None:
            findings.spoiled.append(meant)
    elif section is kind:
        homes = [name for name, field in kind.model_fields.items() if key in _fields_of(field.annotation)]
        remedy = f"move it under {homes[0]}" if homes else remedy
    findings.add(path, f"{dotted(path)} is not a known key", remedy)


def _fields_of(annotation: Any) -> list[str]:
    model = _model_in(annotation)
    return list(model.model_fields) if model else []


def _model_in(annotation: Any) -> type[BaseModel] | None:
    if typing.get_origin(annotation) is None and isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_model_in, typing.get_args(annotation))), None)
