"""The `command` key, and what the source of a user's program says of its arguments and its ranks."""

import itertools
import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from jobctl.core.catalog import BATCH_LAUNCHER, launchers
from jobctl.core.debug_log import passing_over
from jobctl.core.store import placeholders
from jobctl.login.config.document import Node, Origin
from jobctl.login.config.findings import Findings

if TYPE_CHECKING:  # `status` loads this module, and does without pydantic
    from jobctl.login.config.schema import Experiment

_MOST_SOURCE_BYTES = 1 << 20
_SHELL_SYNTAX = re.compile(r"[|&;<>()]+")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=.*", re.S)
_IMPORT = re.compile(r"^\s*(?:from|import)\s+\.?([\w.]+)", re.M)
_STYLE_OF_COMMAND = {"trl": "hf", "swift": "hf", "llamafactory-cli": "hydra", "tune": "hydra"}
_CALLS_A_LAUNCHER = re.compile(
    r"^[^#\n]*(?<![\w.-])(torchrun|accelerate[ -]launch|deepspeed\s|trl\s|llamafactory-cli|swift\s|axolotl\s"
    r"|tune\s+run|torch\.distributed\.(run|launch))",
    re.M,
)


def as_words(words: Sequence[str], origin: Origin) -> Node:
    """Words from the shell, which has expanded them already. Only `${run.…}` is left to be filled in."""
    own_fields = "|".join(map(re.escape, placeholders.RUN_FIELDS))
    escaped = [re.sub(rf"\$\{{(?!({own_fields})\}})", "$${", word) for word in words]
    return Node([Node(word, origin, plain=False) for word in escaped], origin)


def default_name(words: Sequence[str]) -> str:
    """That of the program, as `train` for `python train.py`."""
    programs = [Path(word).stem for word in words if word.endswith((".py", ".sh"))]
    found = launchers.find(words)
    if programs:
        return programs[0]
    if found:
        return found.name
    return _module_in(words) or os.path.basename(executable_of(words))


def split(findings: Findings) -> None:
    """Makes a list of a command that is written as one line. No shell ever reads it."""
    node = findings.root.given("command")
    if node is None or not isinstance(node.value, str):
        return
    line = node.value.replace("\\\n", " ")
    operators = shlex.shlex(re.sub(r"\$\{[^}]*\}", "x", line), punctuation_chars=True)
    operators.whitespace_split = True
    try:
        words = shlex.split(line)
        needs_shell = any(_SHELL_SYNTAX.fullmatch(token) or re.match(r"[^']*\$\w", token) for token in operators)
    except ValueError:
        findings.add(("command",), "a quote in command is never closed", "close it, or write the words as a list")
        node.clear()
        return
    if needs_shell:
        remedy = 'write a variable as ${env:NAME}, or ask for a shell: command: [bash, -c, "…"]'
        findings.add(("command",), "command is run without a shell, so it cannot hold $NAME, |, &, ; or >", remedy)
    node.value = [Node(word, node.origin, plain=False) for word in words]


def executable_of(words: Sequence[str]) -> str:
    """The first word that is not an assignment such as FORCE_TORCHRUN=1."""
    return next((word for word in words if not _ASSIGNMENT.fullmatch(word)), "")


def with_choices(experiment: "Experiment") -> "Experiment":
    """With `launcher` and `args_style` decided, so that the record keeps them when the source changes."""
    if experiment.command and experiment.launcher is None:
        experiment = experiment.updated(launcher="own" if _starts_own_ranks(experiment.command) else "srun")
    has_named_args = isinstance(experiment.args, dict) and experiment.args
    if has_named_args and experiment.args_style is None and experiment.task == "script":
        experiment = experiment.updated(args_style=_args_style(experiment))
    return experiment


def _starts_own_ranks(command: list[str]) -> bool:
    if launchers.find(command):
        return True
    is_shell = os.path.basename(executable_of(command)) in ("bash", "sh", "zsh")
    shell_texts = [_text_of(word) for word in command if word.endswith(".sh")]
    if is_shell:
        shell_texts += command[1:]
    return any(_CALLS_A_LAUNCHER.search(text) for text in shell_texts)


def _args_style(experiment: "Experiment") -> str:
    found = launchers.find(experiment.command)
    if found and found.name in _STYLE_OF_COMMAND:
        return _STYLE_OF_COMMAND[found.name]
    if experiment.launcher == BATCH_LAUNCHER:
        return "flags"
    module = experiment.module or _module_in(experiment.command) or ""
    if module.partition(".")[0] in ("trl", "swift"):  # which the job's Python may have, and this one not
        return "hf"
    source = source_of(experiment)
    if re.search(r"hydra\.main\b", source):
        return "hydra"
    if re.search(r"HfArgumentParser|TrlParser|ArgumentParserPlus|\.make_parser\(", source):
        return "hf"
    return "flags"


def source_of(experiment: "Experiment") -> str:
    """The text of the program, and of the modules beside it that it imports. Empty if it is not at hand."""
    entry = entry_file(experiment)
    if entry is None:
        return ""
    text = _text_of(entry)
    imported = []
    for module in dict.fromkeys(_IMPORT.findall(text)):
        file = _file_of_module(module, [Path(entry).parent, Path.cwd()])
        if file:
            imported.append(_text_of(file))
    return "\n".join([text, *imported])


def entry_file(experiment: "Experiment") -> str | None:
    if experiment.script:
        return experiment.script
    module = experiment.module or _module_in(experiment.command)
    if module:
        return _file_of_module(module, [Path.cwd(), *map(Path, sys.path)])
    return next((word for word in experiment.command if word.endswith((".py", ".sh")) and "=" not in word), None)


def _module_in(words: Sequence[str]) -> str | None:
    before_a_file = itertools.takewhile(lambda word: not word.endswith((".py", ".sh")), words)
    modules = [word for flag, word in itertools.pairwise(before_a_file) if flag in ("-m", "--module")]
    programs = [module for module in modules if not launchers.find(["-m", module])]
    return programs[0] if programs else None


def _file_of_module(module: str, folders: list[Path]) -> str | None:
    stem = module.replace(".", "/")
    for folder in folders:
        for name in (f"{stem}.py", f"{stem}/__main__.py", f"src/{stem}.py", f"src/{stem}/__main__.py"):
            if os.path.isfile(folder / name):
                return str(folder / name)
    return None


def _text_of(path: str) -> str:
    with passing_over(OSError, ValueError), open(path, "rb") as file:
        return file.read(_MOST_SOURCE_BYTES).decode(errors="replace")
    return ""
