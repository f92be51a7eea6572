"""`sweep.random`: settings drawn from lists and ranges."""

import math
import random
from typing import Any, NamedTuple

from jobctl.core.errors import closest_name
from jobctl.login.config.document import Node, typed
from jobctl.login.config.findings import Findings

DISTRIBUTIONS = ("uniform", "log_uniform", "integer", "choice")


class Distribution(NamedTuple):
    kind: str
    values: Node  # the choices, or the two ends
    node: Node

    @classmethod
    def from_node(cls, node: Node) -> "Distribution":
        """A bare list is a choice."""
        if not (isinstance(node.value, dict) and node.value):
            return cls("choice", node, node)
        kind, values = next(iter(node.value.items()))
        return cls(kind.replace("loguniform", "log_uniform"), values, node)

    def check(self, key: str, findings: Findings) -> bool:
        """Whether it is sound. Reports it if not."""
        flaw = self._flaw(key)
        if flaw:
            findings.add_at(self.node, *flaw)
        return flaw is None

    def _flaw(self, key: str) -> tuple[str, str] | None:
        ends = numbers_in(self.values)
        if not isinstance(ends, list) or not ends:
            return f"sweep.random has nothing to draw {key} from", f"give a list, or one of: {', '.join(DISTRIBUTIONS)}"
        if self.kind == "choice":
            return _misspelt_distribution(key)
        if not self._is_range(ends):
            return f"{self.kind} takes a lowest and a highest value for {key}", f"write {self.kind}: [1, 10]"
        if self.kind == "log_uniform" and ends[0] <= 0:
            return f"log_uniform cannot start at {ends[0]}", "start above 0, or use uniform"
        return None

    def _is_range(self, ends: list[Any]) -> bool:
        types = (int,) if self.kind == "integer" else (int, float)
        are_numbers = all(type(end) in types and math.isfinite(end) for end in ends)
        return len(ends) == 2 and are_numbers and ends[0] < ends[1]

    def draw(self, seed: str) -> Node:
        """From `random()` alone, whose sequence every Python keeps."""
        share = random.Random(seed).random()
        if self.kind == "choice":
            choices = self.values.items()
            return choices[int(share * len(choices))]
        low, high = numbers_in(self.values)
        if self.kind == "integer":
            return Node(str(low + int(share * (high - low + 1))), self.node.origin)
        if self.kind == "log_uniform":
            drawn = low * (high / low) ** share
        else:
            drawn = low + share * (high - low)
        rounded = float(f"{drawn:.4g}")
        return Node(repr(min(high, max(low, rounded))), self.node.origin)


def is_distribution(node: Node) -> bool:
    return bool(node.entries.keys() & {*DISTRIBUTIONS, "loguniform"})


def numbers_in(node: Node) -> Any:
    """A number or a list of them, quoted or not."""
    if isinstance(node.value, list):
        return [numbers_in(item) for item in node.value]
    if isinstance(node.value, str):
        return typed(node.value)
    return None


def _misspelt_distribution(key: str) -> tuple[str, str] | None:
    """It would pass for the last part of a key, with two choices."""
    section, _, name = key.rpartition(".")
    meant = closest_name(name, DISTRIBUTIONS)
    if section and meant:
        return f"{name} is not a distribution", f"did you mean {meant}?"
    return None
