"""Collecting every problem, so that the user mends them in one go."""

import re
from typing import NamedTuple

from jobctl.core.errors import InputError, Problem
from jobctl.login.config.document import KeyPath, Node


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


class VariableUse(NamedTuple):
    """A value that came from ${env:NAME}."""

    path: KeyPath
    name: str
    value: str


class Findings:
    """The problems and notes of one document, which knows the line of each key."""

    def __init__(self, root: Node, problems: list[Problem], notes: list[str]) -> None:
        self.root = root
        self.problems = problems
        self.notes = notes
        self.faulty_paths: list[KeyPath] = []
        self.variable_uses: list[VariableUse] = []

    def where(self, path: KeyPath) -> str:
        """The file and line of the key, or of the nearest key above it that was written."""
        node = self.root
        for key in path:
            node = node.child(key) or node
        return node.origin.where

    def add(self, path: KeyPath, cause: str, remedy: str) -> None:
        self.faulty_paths.append(path)
        self.problems.append(Problem(self.where(path), cause, remedy))

    def add_at(self, node: Node, cause: str, remedy: str) -> None:
        self.problems.append(Problem(node.origin.where, cause, remedy))

    def error_at(self, path: KeyPath, cause: str, remedy: str) -> InputError:
        """For a problem after which nothing more can be checked."""
        return InputError(Problem(self.where(path), cause, remedy))

    def has_problem(self, *path: str | int) -> bool:
        """Whether a problem is known at, above or below this key, so that checking it would only add noise."""
        return any(faulty[: len(path)] == path[: len(faulty)] for faulty in self.faulty_paths if faulty)

    def raise_if_any(self) -> None:
        if self.problems:
            distinct = dict.fromkeys(self.problems)
            raise InputError(*sorted(distinct, key=_file_and_line))


def _file_and_line(problem: Problem) -> tuple[str, int]:
    numbered = re.fullmatch(r"(.*):(\d+)", problem.where)
    if numbered is None:
        return problem.where, 0
    return numbered[1], int(numbered[2])
