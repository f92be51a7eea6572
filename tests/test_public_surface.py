"""What users' programs rely on: commands, flags, keys, functions and the fields of what they return.

public-surface.txt has a line for each. A line may be added. One that goes needs an upgrade step in the changelog.
To write the file again, run this one with Python.
"""

import dataclasses
import inspect
import typing
from pathlib import Path

import click

import jobctl
from jobctl.cli import main

LISTED = Path(__file__).parent / "public-surface.txt"


def commands():
    context = click.Context(main)
    for name in main.list_commands(context):
        options = [each for each in main.get_command(context, name).params if isinstance(each, click.Option)]
        flags = [flag for each in options for flag in (*each.opts, *each.secondary_opts)]
        yield from (f"command {name} {flag}" for flag in ["--help", *flags])


def keys(file):
    schema = jobctl.schema(file)

    def below(node, path):
        if "$ref" in node:
            yield from below(schema["definitions"][node["$ref"].rpartition("/")[2]], path)
        if isinstance(node.get("additionalProperties"), dict):
            yield from below(node["additionalProperties"], f"{path}*.")
        for choice in node.get("anyOf", []):
            yield from below(choice, path)
        for name, child in node.get("properties", {}).items():
            if not path.startswith(("training", "stages")):  # the trainers' own, and the file's again
                yield f"key {file} {path}{name}"
                yield from below(child, f"{path}{name}.")

    return below(schema, "")


def fields(kind, path, enclosing=()):
    """By their path in the JSON, since the inner classes' names are not public."""
    for argument in typing.get_args(kind):
        yield from fields(argument, path, enclosing)
    if dataclasses.is_dataclass(kind) and kind not in enclosing:
        hints = typing.get_type_hints(kind)
        for field in dataclasses.fields(kind):
            yield f"field {path}.{field.name}"
            yield from fields(hints[field.name], f"{path}.{field.name}", (*enclosing, kind))


def names():
    for name in jobctl.__all__:
        value = getattr(jobctl, name)
        yield f"name {name}"
        if inspect.isfunction(value):
            yield from (f"parameter {name} {each}" for each in inspect.signature(value).parameters)
        elif dataclasses.is_dataclass(value):
            yield from fields(value, name)


def surface():
    return {*commands(), *keys("experiment"), *keys("profile"), *names()}


def test_nothing_public_has_gone():
    assert set(LISTED.read_text().splitlines()) - surface() == set()


def test_all_that_is_public_is_listed():
    assert surface() - set(LISTED.read_text().splitlines()) == set()


if __name__ == "__main__":
    LISTED.write_text("".join(f"{line}\n" for line in sorted(surface())))
