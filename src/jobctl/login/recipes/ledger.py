"""Reading another tool's file, and keeping account of what becomes of each of its keys."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from jobctl.core.errors import Problem
from jobctl.login.config import document, readers
from jobctl.login.config.document import KeyPath, Node
from jobctl.login.config.findings import Findings, dotted
from jobctl.login.config.readers import Invalid, Reader

Fate = Literal["carried", "changed", "lost", "unneeded"]


@dataclass(frozen=True)
class Outcome:
    where: str  # "recipe.yaml:14"
    key: str
    fate: Fate
    to: str | None  # the experiment's key
    reason: str | None


class Ledger:
    """One mapping of a file. Those within it share its outcomes, and a key that has none in the end is lost."""

    def __init__(self, findings: Findings, path: KeyPath = (), settled: dict[KeyPath, Outcome] | None = None) -> None:
        self.findings, self._path, self._settled = findings, path, {} if settled is None else settled

    @classmethod
    def of(cls, file: Path, problems: list[Problem], named_at: str = "") -> "Ledger":
        return cls(Findings(document.read_file(file, problems, named_at), problems, []))

    def __contains__(self, key: str) -> bool:
        return (node := self.node(key)) is not None and not node.is_null

    def node(self, *keys: str | int) -> Node | None:
        return self.findings.root.find(*self._path, *keys)

    def where(self, *keys: str) -> str:
        return self.findings.where((*self._path, *keys))

    def open_keys(self) -> list[str]:
        """Those of which nothing has been said yet."""
        own = self.node()
        names = list(own.value) if own and isinstance(own.value, dict) else []
        return [name for name in names if not self._is_touched((*self._path, name))]

    def get(self, key: str, reader: Reader = readers.text, default: Any = None) -> Any:
        """A bad value is reported at its line, and gives the default."""
        node, path = self.node(key), (*self._path, key)
        if node is None or node.is_null or path in self.findings.spoiled:
            return default
        try:
            return reader(node, path, self.findings)
        except Invalid as invalid:
            self.refuse(key, *invalid.args)
            return default

    def take(self, key: str, to: str, reader: Reader = readers.text, default: Any = None) -> Any:
        if key in self:
            self.carried(key, to)
        return self.get(key, reader, default)

    def within(self, key: str) -> "Ledger":
        self.get(key, readers.mapping(lambda *_: None))
        return Ledger(self.findings, (*self._path, key), self._settled)

    def entries(self, key: str) -> "list[Ledger]":
        """The mappings in a list."""
        node = self.node(key)
        if node is None or not isinstance(node.value, list) or not node.value:
            self.refuse(key, "must be a list of datasets", "start each with `- `")
            return []
        listing = Ledger(self.findings, (*self._path, key), self._settled)
        return [listing.within(str(index)) for index in range(len(node.value))]

    def item(self, key: str, index: int) -> "tuple[Ledger, str]":
        """The place of one value of a list, which may be written as a lone value."""
        node = self.node(key)
        is_list = node is not None and isinstance(node.value, list)
        return (Ledger(self.findings, (*self._path, key), self._settled), str(index)) if is_list else (self, key)

    def refuse(self, key: str, cause: str, remedy: str) -> None:
        path = (*self._path, key)
        if not self.findings.spoils(*path):
            self.findings.add(path, f"{dotted(path)} {cause}", remedy)

    def carried(self, key: str, to: str) -> None:
        self._settle(key, "carried", to, None)

    def changed(self, key: str, to: str | None, reason: str) -> None:
        self._settle(key, "changed", to, reason)

    def lost(self, key: str, reason: str) -> None:
        self._settle(key, "lost", None, reason)

    def unneeded(self, key: str, reason: str) -> None:
        self._settle(key, "unneeded", None, reason)

    def outcomes(self) -> list[Outcome]:
        """In the order of the file."""
        return list(self._outcomes((), self.findings.root))

    def _settle(self, key: str, fate: Fate, to: str | None, reason: str | None) -> None:
        if self.node(key) is not None:
            path = (*self._path, key)
            self._settled[path] = Outcome(self.where(key), dotted(path), fate, to, reason)

    def _is_touched(self, path: KeyPath) -> bool:
        return any(known[: len(path)] == path for known in self._settled)

    def _outcomes(self, path: KeyPath, node: Node) -> Iterator[Outcome]:
        if path in self._settled:
            yield self._settled[path]
        elif not path or self._is_touched(path):
            for key, child in node.children():
                yield from self._outcomes((*path, str(key)), child)
        elif node.is_null or not node.value:
            yield Outcome(node.origin.where, dotted(path), "unneeded", None, "it is empty")
        else:
            yield Outcome(node.origin.where, dotted(path), "lost", None, "jobctl has nothing like it")
