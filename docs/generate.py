"""Writes the reference pages that follow from the code. `make docs` runs it."""

import inspect
import json
import re
from collections import deque
from pathlib import Path
from typing import Any

import click

import jobctl
from jobctl.cli import main
from jobctl.core.diagnosis.causes import CAUSES

Schema = dict[str, Any]

REFERENCE = Path(__file__).parent / "reference"
NOTICE = "<!-- `make docs` writes this page from the code. Do not edit it. -->"

EXPERIMENT_INTRODUCTION = """\
# The keys of an experiment

This page lists every key of an experiment file. [The experiment file](../topics/experiments.md) explains how \
jobctl reads the values, and [the topic pages](../README.md#topics) have the longer rules, with examples.

Any key may be `null`, which restores its default, or `${…}`. Where a key takes a list, one item may stand alone."""

PROFILE_INTRODUCTION = """\
# The keys of a profile

This page lists every key of a cluster's profile. [Clusters and profiles](../topics/clusters.md) has the longer \
rules, with examples.

Any key may be `null`, which restores its default, or `${…}`. Where a key takes a list, one item may stand alone."""

COMMANDS_INTRODUCTION = """\
# Commands

**Naming a run.** `RUN` is a run's id, the start of its id, its name, a SLURM job id or its folder. If several runs \
have the same name, the name means the newest. If you name no run, a command takes your newest, except that `cancel` \
always needs a name. `status`, `watch`, `wait`, `cancel`, `compare`, `report` and `clean` also take the id or name of \
a sweep or pipeline, and `resume` takes that of a pipeline.

**Overrides.** `KEY=VALUE` \
[changes a key of the experiment](../topics/experiments.md#changing-a-value-on-the-command-line).

**Output.** Results go to stdout, and messages go to stderr. `--json` prints [JSON](json.md) in place of text. \
`--cluster NAME|PATH` [chooses the profile](../topics/clusters.md#choosing-a-profile).

**Exit codes.** Bad input exits with 2, and a failure of SLURM exits with 1. `wait`, `run` and any command with \
`--wait` also exit with 1 if the run did not complete. `doctor` and `smoke` exit with 1 if a check failed.

**Waiting.** `wait` and `--wait` wait for the training and for its evaluations. Ctrl-C stops only the waiting, and \
not the run.

**Seeing more.** `jobctl --verbose COMMAND` also prints each call of SLURM, and each error that jobctl passes over."""

CAUSES_INTRODUCTION = """\
# Causes of failure

`jobctl why` and `jobctl status` name one of these causes. [My run failed](../how-to/my-run-failed.md) says how to \
go on. A run that has ended as `stopped` can also have the cause [`budget`](../topics/budgets.md) or \
[`halving`](../topics/sweeps.md#stopping-poor-runs-early)."""

# The introduction to the commands explains these.
COMMON_OPTIONS = ("--cluster", "--json")

PAGE_ABOUT_COMMAND = {
    "init": "how-to/set-up-a-cluster.md#1-write-a-profile",
    "doctor": "how-to/set-up-a-cluster.md#2-test-the-profile",
    "import": "how-to/import-a-recipe.md",
    "schema": "how-to/set-up-my-editor-and-shell.md",
    "estimate": "topics/estimate.md#before-you-have-an-experiment",
    "plan": "topics/checks.md",
    "smoke": "topics/checks.md#a-short-trial-smoke",
    "debug": "topics/checks.md#a-debugger-debug",
    "prefetch": "how-to/work-without-internet.md",
    "submit": "tutorial.md",
    "run": "how-to/move-from-sbatch-or-submitit.md#training-in-your-own-allocation",
    "generate": "topics/generate.md",
    "watch": "topics/watching.md#a-live-view-watch",
    "logs": "topics/watching.md#a-runs-output-logs",
    "why": "how-to/my-run-failed.md",
    "shell": "topics/checks.md#a-shell-in-a-running-job-shell",
    "save": "topics/checkpoints.md",
    "resume": "topics/checkpoints.md#resuming",
    "eval": "topics/evaluation.md#adding-scores-later",
    "rerun": "how-to/repeat-a-run.md",
    "compare": "topics/sweeps.md#comparing-the-runs",
    "report": "topics/watching.md#a-page-to-send-report",
    "diff": "topics/reproducing.md#what-diff-compares",
    "usage": "topics/accounting.md",
    "publish": "topics/models.md#publishing-the-model",
    "export": "topics/reproducing.md#what-export-packs",
    "clean": "how-to/free-disk-space.md",
}

TYPE_NAMES = {
    "string": "text",
    "integer": "a whole number",
    "number": "a number",
    "boolean": "true or false",
    "array": "a list",
    "object": "a mapping",
}


def table(headings: list[str], rows: list[list[str]]) -> str:
    lines = [table_row(headings), "|---" * len(headings) + "|"]
    lines += [table_row(row) for row in rows]
    return "\n".join(lines)


def table_row(cells: list[str]) -> str:
    one_line_cells = [" ".join(cell.split()).replace("|", "\\|") for cell in cells]
    return f"| {' | '.join(one_line_cells)} |"


def page(parts: list[str]) -> str:
    return "\n\n".join([NOTICE, *parts]) + "\n"


def as_code(value: Any) -> str:
    if isinstance(value, str):
        return f"`{value}`"
    return f"`{json.dumps(value)}`"


def meant_types(schema: Schema) -> list[str]:
    """The types of a value, without those that the schema allows only so that an editor refuses nothing valid."""
    types = schema.get("type", [])
    if isinstance(types, str):
        types = [types]
    takes_null_or_interpolation = "null" in types and schema.get("pattern") == r"\$\{"
    types = [name for name in types if name != "null"]
    if {"string", "number", "boolean"} <= set(types):  # text, which an editor may take for a number
        return ["string", *(name for name in types if name in ("array", "object"))]
    has_unit = "pattern" in schema and re.search(schema["pattern"], "30m")  # a length of time, or an amount of memory
    if has_unit:
        return ["string"]
    if takes_null_or_interpolation or (len(types) > 1 and "pattern" in schema):
        types = [name for name in types if name != "string"]
    if types == ["boolean", "integer"]:  # 0 and 1 are truth values too
        return ["boolean"]
    return types


class KeyTables:
    """A table for each mapping in a JSON Schema. A mapping that several keys take has one table, under the first."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._paths_and_mappings = [("", root)]
        self._waiting = deque(self._paths_and_mappings)

    def parts(self) -> list[str]:
        parts = []
        while self._waiting:
            path, mapping = self._waiting.popleft()
            parts.append(f"## `{path}`" if path else "## At the top of the file")
            rows = [self._row(f"{path}.{name}".lstrip("."), key) for name, key in mapping["properties"].items()]
            parts.append(table(["key", "takes", "default", "meaning"], rows))
        return parts

    def _row(self, path: str, key: Schema) -> list[str]:
        key = self._resolved(key)
        default = ""
        if key.get("default") is not None:
            default = as_code(key["default"])
        choices = dict.fromkeys(self._choices(path, key))
        return [f"`{path}`", ", or ".join(choices), default, key.get("description", "")]

    def _resolved(self, schema: Schema) -> Schema:
        """The definition that a `$ref` names, under what stands beside the `$ref`."""
        if "$ref" not in schema:
            return schema
        definition = self._root
        for name in schema["$ref"].removeprefix("#/").split("/"):
            definition = definition[name]
        return self._resolved(definition) | {word: value for word, value in schema.items() if word != "$ref"}

    def _choices(self, path: str, schema: Schema) -> list[str]:
        """In words, each kind of value that the schema takes."""
        schema = self._resolved(schema)
        if "const" in schema:
            return [as_code(schema["const"])]
        if "enum" in schema:
            return [", ".join(as_code(value) for value in schema["enum"])]
        if "anyOf" in schema:
            return self._choices_of_branches(path, schema["anyOf"])
        if "properties" in schema:
            return [self._link_to_table(path, schema)]
        return [self._type_in_words(path, name, schema) for name in meant_types(schema)]

    def _choices_of_branches(self, path: str, branches: list[Schema]) -> list[str]:
        choices = []
        constants = [branch["const"] for branch in branches if "const" in branch]
        if constants:
            choices.append(", ".join(as_code(value) for value in constants))
        for branch in branches:
            if "const" in branch:
                continue
            if branch.get("items") in branches:  # the choices for one item have just been named
                choices.append("a list of these")
            elif not branch.keys() & {"type", "enum", "anyOf", "$ref"}:  # which takes anything
                choices.append("another value")
            else:
                choices += self._choices(path, branch)
        return choices

    def _type_in_words(self, path: str, type_name: str, schema: Schema) -> str:
        if type_name == "array":
            items = self._choices(path, schema.get("items", {}))
            if items:
                return f"a list (each item: {', or '.join(items)})"
        if type_name == "object" and isinstance(schema.get("additionalProperties"), dict):
            values = self._choices(f"{path}.NAME", schema["additionalProperties"])
            if values:
                return f"a mapping by name (each value: {', or '.join(values)})"
        return TYPE_NAMES[type_name]

    def _link_to_table(self, path: str, mapping: Schema) -> str:
        table_path = self._path_of_table(path, mapping)
        anchor = table_path.lower().replace(".", "")
        if table_path == path:
            return f"[a mapping](#{anchor})"
        return f"[a mapping as for `{table_path}`](#{anchor})"

    def _path_of_table(self, path: str, mapping: Schema) -> str:
        """Where the mapping's keys are listed. A mapping that is met for the first time gets its table at `path`."""
        for known_path, known_mapping in self._paths_and_mappings:
            if known_mapping["properties"] == mapping["properties"]:
                return known_path
        self._paths_and_mappings.append((path, mapping))
        self._waiting.append((path, mapping))
        return path


def keys_page(introduction: str, schema: Schema) -> str:
    return page([introduction, *KeyTables(schema).parts()])


def commands_page() -> str:
    context = click.Context(main, info_name="jobctl")
    commands = {name: main.get_command(context, name) for name in main.list_commands(context)}
    overview = [
        [f"[`{name}`](#jobctl-{name})", command.get_short_help_str(limit=1000)] for name, command in commands.items()
    ]
    parts = [COMMANDS_INTRODUCTION, table(["command", "what it does"], overview)]
    for name, command in commands.items():
        parts += command_section(name, click.Context(command, info_name=name, parent=context))
    return page(parts)


def command_section(name: str, context: click.Context) -> list[str]:
    command = context.command
    usage = " ".join([context.command_path, *command.collect_usage_pieces(context)])
    parts = [f"## jobctl {name}", f"```\n{usage}\n```", inspect.cleandoc(command.help)]
    if name in PAGE_ABOUT_COMMAND:
        parts.append(f"See also [its page in the manual](../{PAGE_ABOUT_COMMAND[name]}).")

    rows = []
    common = []
    for option in command.params:
        if not isinstance(option, click.Option) or option.hidden:
            continue
        if option.opts[0] in COMMON_OPTIONS:
            common.append(as_code(option.opts[0]))
        else:
            flags, meaning = option.get_help_record(context)
            rows.append([as_code(flags), meaning])
    if rows:
        parts.append(table(["option", "meaning"], rows))
    if common:
        parts.append(f"Common options: {', '.join(common)}.")
    return parts


def causes_page() -> str:
    lasting = []
    passing = []
    for name, cause in CAUSES.items():
        row = [as_code(name), cause.summary, cause.advice]
        if cause.transient:
            passing.append(row)
        else:
            lasting.append(row)
    headings = ["cause", "what happened", "what to do"]
    return page(
        [
            CAUSES_INTRODUCTION,
            "## Causes that fail the run at once",
            "Another try would meet the same fault.",
            table(headings, lasting),
            "## Causes that are retried",
            "jobctl [restarts the run](../topics/recovery.md) after these. A rank that is killed by a signal and "
            "leaves no error has the cause `unknown`, or `host_oom` if SLURM shows that its memory was full. "
            "`killed` and `crashed` are what `why` calls a signal in a log file.",
            table(headings, passing),
        ]
    )


def pages() -> dict[Path, str]:
    return {
        REFERENCE / "experiment-keys.md": keys_page(EXPERIMENT_INTRODUCTION, jobctl.schema("experiment")),
        REFERENCE / "profile-keys.md": keys_page(PROFILE_INTRODUCTION, jobctl.schema("profile")),
        REFERENCE / "commands.md": commands_page(),
        REFERENCE / "causes.md": causes_page(),
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
