"""Reading another tool's file, and keeping account of what becomes of each of its keys."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from jobctl.core.errors import Problem
from jobctl.login.config import document
from jobctl.login.config.document import KeyPath, Node, Origin
from jobctl.login.config.findings import Findings, dotted
from jobctl.login.config.validation import validate

Fate = Literal["carried", "changed", "lost", "unneeded"]


@dataclass(frozen=True)
class Outcome:
    where: str  # "recipe.yaml:14"
    key: str
    fate: Fate
    to: str | None  # the experiment's key
    reason: str | None


class Place(NamedTuple):
    """One key of one mapping."""

    ledger: "Ledger"
    key: str

    @property
    def is_set(self) -> bool:
        return self.key in self.ledger

    @property
    def where(self) -> str:
        return self.ledger.where(self.key)


class Ledger:
    """One mapping of a file. The mappings within it share its outcomes, and a key that has none in the end is lost."""

    def __init__(self, findings: Findings, path: KeyPath, outcomes: dict[KeyPath, Outcome]) -> None:
        self.findings = findings
        self._path = path
        self._outcomes = outcomes

    @classmethod
    def read(cls, file: Path, problems: list[Problem], named_at: str = "") -> "Ledger":
        root = document.read_file(file, problems, named_at)
        return cls(Findings(root, problems, []), (), {})

    @classmethod
    def empty(cls) -> "Ledger":
        """A stand-in for a file or a section that is not given."""
        root = Node({}, Origin("", Path()))
        return cls(Findings(root, [], []), (), {})

    def __contains__(self, key: str) -> bool:
        node = self.node(key)
        return node is not None and not node.is_null

    def node(self, *keys: str | int) -> Node | None:
        return self.findings.root.find(*self._path, *keys)

    def where(self, *keys: str) -> str:
        return self.findings.where((*self._path, *keys))

    def open_keys(self) -> list[str]:
        """The keys that have no outcome yet, in whole or in part."""
        node = self.node()
        if node is None or not isinstance(node.value, dict):
            return []
        return [name for name in node.value if not self._has_any_outcome((*self._path, name))]

    def get(self, key: str, kind: Any = str, default: Any = None) -> Any:
        """The key's value. A bad one is reported at its line, and gives the default."""
        node = self.node(key)
        path = (*self._path, key)
        if node is None or node.is_null or path in self.findings.faulty_paths:
            return default
        value = validate(kind, node, path, self.findings)
        return default if value is None else value

    def take(self, key: str, to: str, kind: Any = str, default: Any = None) -> Any:
        """The key's value, which is recorded as carried over to the experiment's key `to`."""
        if key in self:
            self.carried(key, to)
        return self.get(key, kind, default)

    def within(self, key: str) -> "Ledger":
        self.get(key, dict[str, Any])  # which reports anything but a mapping
        return self._below(key)

    def entries(self, key: str) -> "list[Ledger]":
        """The mappings in a list."""
        node = self.node(key)
        if node is None or not isinstance(node.value, list) or not node.value:
            self.refuse(key, "must be a list of datasets", "start each with `- `")
            return []
        return [self._below(key).within(str(index)) for index in range(len(node.value))]

    def item(self, key: str, index: int) -> Place:
        """The place of one value of a list, which may be written as a lone value."""
        node = self.node(key)
        if node is not None and isinstance(node.value, list):
            return Place(self._below(key), str(index))
        return Place(self, key)

    def refuse(self, key: str, cause: str, remedy: str) -> None:
        path = (*self._path, key)
        if not self.findings.has_problem(*path):
            self.findings.add(path, f"{dotted(path)} {cause}", remedy)

    def carried(self, key: str, to: str) -> None:
        self._record(key, "carried", to, None)

    def changed(self, key: str, to: str | None, reason: str) -> None:
        self._record(key, "changed", to, reason)

    def lost(self, key: str, reason: str) -> None:
        self._record(key, "lost", None, reason)

    def unneeded(self, key: str, reason: str) -> None:
        self._record(key, "unneeded", None, reason)

    def outcomes(self) -> list[Outcome]:
        """The outcome of every key, in the order of the file."""
        return list(self._outcomes_at((), self.findings.root))

    def _below(self, key: str) -> "Ledger":
        return Ledger(self.findings, (*self._path, key), self._outcomes)

    def _record(self, key: str, fate: Fate, to: str | None, reason: str | None) -> None:
        if self.node(key) is not None:
            path = (*self._path, key)
            self._outcomes[path] = Outcome(self.where(key), dotted(path), fate, to, reason)

    def _has_any_outcome(self, path: KeyPath) -> bool:
        return any(recorded[: len(path)] == path for recorded in self._outcomes)

    def _outcomes_at(self, path: KeyPath, node: Node) -> Iterator[Outcome]:
        if path in self._outcomes:
            yield self._outcomes[path]
        elif not path or self._has_any_outcome(path):
            for key, child in node.children():
                yield from self._outcomes_at((*path, str(key)), child)
        elif node.is_null or not node.value:
            yield Outcome(node.origin.where, dotted(path), "unneeded", None, "it is empty")
        else:
            yield Outcome(node.origin.where, dotted(path), "lost", None, "jobctl has nothing like it")
