"""An experiment as it is written: its file, its bases and its overrides, before any value is read."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jobctl.core.errors import InputError, Problem
from jobctl.login.config import compose
from jobctl.login.config.compose import Override
from jobctl.login.config.document import COMMAND_LINE, Node, Origin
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


def read(file: str | Path, overrides: Sequence[Override]) -> WrittenExperiment:
    path = compose.absolute(str(file), Path.cwd())
    problems: list[Problem] = []
    secrets = Secrets()
    written = WrittenExperiment(path, compose.read_with_bases(path, problems, secrets), problems, secrets)
    written.override(overrides)
    if written.section("name") is None:
        written.root.entries["name"] = compose.literal(path.stem, written.root.origin)
    return written


def from_command_line(name: str, overrides: Sequence[Override]) -> WrittenExperiment:
    """An experiment that has no file. It stands where one of this name would, in the working directory."""
    root = Node({}, Origin(COMMAND_LINE, Path.cwd()))
    written = WrittenExperiment(Path.cwd() / name, root, [], Secrets())
    written.override(overrides)
    return written
