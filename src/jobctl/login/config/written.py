"""An experiment as it is written: its file, its bases and its overrides, before any value is read."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jobctl.core.catalog import BATCH_LAUNCHER
from jobctl.core.errors import InputError, Problem, refuse
from jobctl.login.config import batch_scripts, commands, compose, sbatch_lines
from jobctl.login.config.compose import Override, Setting
from jobctl.login.config.document import COMMAND_LINE, Node, Origin, label
from jobctl.login.config.secrets import Secrets


@dataclass
class WrittenExperiment:
    """The runs of a group share all but `root`."""

    file: Path
    root: Node
    problems: list[Problem]
    secrets: Secrets

    def section(self, key: str) -> Node | None:
        return self.root.given(key)

    def override(self, overrides: Sequence[Override]) -> None:
        compose.override(self.root, overrides, self.problems, self.secrets)

    @property
    def group_name(self) -> str:
        """For its sweep or pipeline. A name with references differs from run to run."""
        name = self.section("name")
        if name is None or "${" in str(name.value):
            return self.file.stem
        return str(name.value)

    def require_one_run(self) -> None:
        for key in ("sweep", "stages"):
            node = self.section(key)
            if node:
                cause = f"{key} makes several runs, and this command takes one"
                remedy = f"use `jobctl submit`, or add {key}=null and the keys of the one run that you mean"
                raise InputError(Problem(node.origin.where, cause, remedy))


def read(file: str | Path | None, overrides: Sequence[Override], words: Sequence[str] = ()) -> WrittenExperiment:
    """An experiment's file, a batch script, or neither. `words` are the script's arguments, or else the command."""
    if file is None:
        return _of_command(words, overrides)
    path = compose.absolute(str(file), Path.cwd())
    problems: list[Problem] = []
    secrets = Secrets()
    is_batch_script = sbatch_lines.is_batch_script(path)
    if is_batch_script:
        root = _naming_batch_script(path, words)
        secrets.learn_from(root)
    elif words:
        cause = f"what follows -- is a command, or the arguments of a batch script, and {label(path)} is neither"
        raise refuse(cause, "set command or args in the experiment, or leave the file out")
    else:
        root = compose.read_with_bases(path, problems, secrets)
    written = WrittenExperiment(path, root, problems, secrets)
    written.override(overrides)
    batch_scripts.add_request(root, problems)
    if written.section("name") is None:
        name = batch_scripts.name_of(root, path) if is_batch_script else path.stem
        root.entries["name"] = compose.literal(name, root.origin)
    return written


def _naming_batch_script(path: Path, arguments: Sequence[str]) -> Node:
    origin = Origin(f"{label(path)}:1", path.parent, str(path))
    entries = {"script": compose.literal(str(path), origin), "launcher": Node(BATCH_LAUNCHER, origin)}
    if arguments:
        entries["args"] = commands.as_words(arguments, Origin(COMMAND_LINE, Path.cwd()))
    return Node(entries, origin)


def _of_command(words: Sequence[str], overrides: Sequence[Override]) -> WrittenExperiment:
    if not words:
        raise refuse("there is nothing to run", "name an experiment or a batch script, or put a command after --")
    name = commands.default_name(words) or "command"
    written = from_command_line(name, [Setting("name", name)])
    written.root.entries["command"] = commands.as_words(words, written.root.origin)
    written.secrets.learn_from(written.root)
    written.override(overrides)
    return written


def from_command_line(name: str, overrides: Sequence[Override]) -> WrittenExperiment:
    """An experiment that has no file. It stands where one of this name would, in the working directory."""
    root = Node({}, Origin(COMMAND_LINE, Path.cwd()))
    written = WrittenExperiment(Path.cwd() / name, root, [], Secrets())
    written.override(overrides)
    return written
