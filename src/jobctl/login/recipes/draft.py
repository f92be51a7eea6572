"""The experiment while it is put together, and what is known of the place where it will run."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jobctl.core.store.files import Json
from jobctl.login.config.compose import absolute
from jobctl.login.recipes.ledger import Ledger


@dataclass(frozen=True)
class Installed:
    """The packages of the job's Python, as far as that can be seen from here."""

    arguments: Callable[[str], Mapping[str, str] | None]  # of a task's trainer, with their annotations
    lacks: Callable[[str], bool]
    trl: Path | None


@dataclass(frozen=True)
class Added:
    """A value that the recipe leaves to a default which is not jobctl's."""

    key: str
    value: Any
    reason: str


@dataclass
class Draft:
    recipe: Ledger
    file: Path
    folder: Path  # of the experiment, where its relative paths start
    project: str
    task: str
    installed: Installed
    arguments: Mapping[str, str] | None
    notes: list[str]
    experiment: Json = field(default_factory=dict)
    added: list[Added] = field(default_factory=list)
    others: list[Ledger] = field(default_factory=list)  # the files that come with the recipe

    def set(self, key: str, value: Any) -> None:
        *outer, last = key.split(".")
        section = self.experiment
        for name in outer:
            section = section.setdefault(name, {})
        section[last] = value

    def get(self, key: str) -> Any:
        value: Any = self.experiment
        for name in key.split("."):
            value = (value or {}).get(name)
        return value

    def add(self, key: str, value: Any, reason: str) -> None:
        self.set(key, value)
        self.added.append(Added(key, value, reason))

    def carry(self, key: str, to: str, kind: Any = str) -> None:
        """Sets the experiment's key `to` to the value of the recipe's `key`, if that has one."""
        value = self.recipe.take(key, to, kind)
        if value is not None:
            self.set(to, value)

    def open(self, file: Path, named_at: str) -> Ledger:
        ledger = Ledger.read(file, self.recipe.findings.problems, named_at)
        self.others.append(ledger)
        return ledger

    @property
    def start_folders(self) -> list[Path]:
        """The folders in which a recipe's paths may start: here, or the root of the recipe's project."""
        return [Path.cwd(), *self.file.parents[:-1]]

    def find(self, name: str) -> Path | None:
        for folder in self.start_folders:
            path = absolute(name, folder)
            if os.path.exists(path):
                return path
        return None

    def relative(self, path: Path) -> str:
        """The path from the experiment's folder, or absolute where the two have nothing in common but the root."""
        common = Path(os.path.commonpath([path, self.folder]))
        if len(common.parts) > 1:
            return os.path.relpath(path, self.folder)
        return str(path)

    def hub_or_path(self, name: str) -> str:
        path = self.find(name)
        if path and not os.path.isabs(name):
            return self.relative(path)
        return name
