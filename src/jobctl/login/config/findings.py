"""Collecting every problem, so that the user mends them in one go."""

import re
from typing import NamedTuple

from jobctl.core.errors import InputError, Problem
from jobctl.login.config.document import KeyPath, Node


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


class Reference(NamedTuple):
    """A value that came from ${env:NAME}."""

    path: KeyPath
    name: str
    value: str


class Findings:
    def __init__(self, root: Node, problems: list[Problem], notes: list[str]) -> None:
        self.root, self.problems, self.notes = root, problems, notes
        self.spoiled: list[KeyPath] = []
        self.references: list[Reference] = []

    def where(self, path: KeyPath) -> str:
        """Of the key, or of the nearest thing above it that was written."""
        node = self.root
        for key in path:
            node = node.child(key) or node
        return node.origin.where

    def add(self, path: KeyPath, cause: str, remedy: str) -> None:
        self.spoiled.append(path)
        self.problems.append(Problem(self.where(path), cause, remedy))

    def add_at(self, node: Node, cause: str, remedy: str) -> None:
        self.problems.append(Problem(node.origin.where, cause, remedy))

    def spoils(self, *path: str | int) -> bool:
        """Whether a problem is known at, above or below this key, so that checking it would only add noise."""
        return any(known[: len(path)] == path[: len(known)] for known in self.spoiled if known)

    def raise_if_any(self) -> None:
        if self.problems:
            raise InputError(*sorted(dict.fromkeys(self.problems), key=_by_file_and_line))


def _by_file_and_line(problem: Problem) -> tuple[str, int]:
    found = re.fullmatch(r"(.*):(\d+)", problem.where)
    return (found[1], int(found[2])) if found else (problem.where, 0)
