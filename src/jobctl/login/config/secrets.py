"""Secrets travel in the job's environment, and are kept out of everything that jobctl writes.

One variable stands for one value throughout a submission, so each run of a group gets exactly its own.
"""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from jobctl.core.store import placeholders
from jobctl.login.config import credentials
from jobctl.login.config.document import KeyPath, Node

_PASSED_ON = ("env", "command", "args", "training")
_SHORTEST_WHOLE_VALUE = 12  # that is taken for a secret only because a variable has it too


class _WrittenOut(NamedTuple):
    variable: str  # the one that it would have in a lone run
    node: Node
    value: str


class Secrets:
    def __init__(self) -> None:
        self.needed: dict[str, str] = {}  # by any job of the submission, by their variables' names
        self.declared: set[str] = set()
        self.files: set[str] = set()  # in which one is written out
        self._known: dict[str, str] = {}  # the variable of each value that is searched for
        self._written: dict[str, str] = {}  # the same for those written out, however short
        self._shared: set[tuple[str, str]] | None = None  # by all the runs of a group
        self._variables: dict[tuple[str, str], str] = {}
        for name, value in os.environ.items():
            if credentials.is_secret(name, value, is_variable=True):
                self.learn(name, value)

    def is_secret_variable(self, name: str) -> bool:
        return name in self.declared or credentials.is_secret_name(name)

    def learn(self, name: str, value: str) -> None:
        if credentials.is_worth_searching_for(value):
            self._known.setdefault(value, name)

    def learn_from(self, root: Node) -> None:
        """From each file as it is read, since a value that is overridden later is a secret all the same."""
        for variable, node, value in self._written_out(root):
            if "${" not in value:
                self.learn(variable, value)
                self._written.setdefault(value, variable)
                if node.origin.file:
                    self.files.add(node.origin.file)

    def begin_group(self, shared: Node) -> None:
        """A secret that only some runs write out gets a variable of its own, since their jobs hand all of them on."""
        self._shared = set()
        self.share(shared)

    def share(self, root: Node) -> None:
        if self._shared is not None:
            self._shared |= {(secret.variable, secret.value) for secret in self._written_out(root)}

    def require(self, name: str, value: str) -> str:
        """The placeholder that stands for the value: by this name, unless the name may mean another."""
        if (name, value) not in self._variables:
            variable = self._new_variable(name, value)
            self._variables[name, value] = variable
            self.needed[variable] = value
            self.learn(variable, value)
        return placeholders.mark(f"env:{self._variables[name, value]}")

    def _new_variable(self, name: str, value: str) -> str:
        is_taken = self.needed.get(name, value) != value
        is_common = self._shared is None or (name, value) in self._shared or os.environ.get(name) == value
        if is_common and not is_taken:
            return name
        return f"{credentials.variable_for(name)}_{os.urandom(3).hex().upper()}"

    def hide_in(self, root: Node) -> None:
        for variable, node, value in list(self._written_out(root)):
            if not placeholders.marked_names(value):
                node.value = str(node.value).removesuffix(value) + self.require(variable, value)
                node.plain = False
        for path, node in root.scalars():
            if not is_passed_on(path):
                continue
            for variable, value in self._pasted_into(path, str(node.value)):
                node.value = str(node.value).replace(value, self.require(variable, value))
                node.plain = False

    def used_in(self, *roots: Node) -> set[str]:
        """The variables of the secrets that these documents stand in need of."""
        marked = []
        for root in roots:
            for _, node in root.scalars():
                marked += placeholders.marked_names(str(node.value))
        return {name.removeprefix("env:") for name in marked} & self.needed.keys()

    def is_in(self, content: bytes, *, beyond_doubt: bool) -> bool:
        """A password may be a plain word that a file has for its own reasons."""
        text = content.decode(errors="replace")
        suspects = (value for value in self._known if not beyond_doubt or self._is_certain(value))
        return bool(credentials.tokens_in(text)) or any(value in text for value in suspects)

    def redact(self, text: str) -> str:
        """For what is only read by people."""
        for value, name in sorted(self._known.items(), key=lambda item: -len(item[0])):
            text = text.replace(value, f"${{env:{name}}}")
        for token in credentials.tokens_in(text):
            text = text.replace(token, "REDACTED")
        return text

    def redact_argument(self, argument: str) -> str:
        """The result still works as an argument, where the variable is set."""
        if argument in self._written:  # the word after a flag such as --api-key
            return f"${{env:{self._written[argument]}}}"
        key, equals, given = argument.partition("=")
        if any(map(self.is_secret_variable, re.findall(r"[\w-]+", argument))):
            for value, name in self._written.items():
                alone = rf"""(?<![^\s,:=\["']){re.escape(value)}(?![^\s,\]}}"'])"""
                given = re.sub(alone, f"${{env:{name}}}", given)
        return self.redact(key + equals + given)

    def _is_certain(self, value: str) -> bool:
        return credentials.looks_random(value) or self._known[value] in self.declared

    def _pasted_into(self, path: KeyPath, text: str) -> Iterator[tuple[str, str]]:
        """The variable and the value of each secret that the text holds, whatever its key."""
        for value, name in list(self._known.items()):
            is_whole = value == text and len(value) >= _SHORTEST_WHOLE_VALUE and "/" not in value
            if value in text and (is_whole or self._is_certain(value)):
                text = text.replace(value, "")
                yield name, value
        named_after = path[-1:] if _is_variable(path) else path
        for token in credentials.tokens_in(text):
            yield credentials.variable_for("_".join(map(str, named_after))), token

    def _written_out(self, root: Node) -> Iterator[_WrittenOut]:
        """Each value whose key, or whose flag in a list of arguments, says that it is a secret."""
        for path, node, key, value in _passed_on_values(root):
            is_variable = _is_variable(path)
            is_declared = key in self.declared and value
            if not (is_declared or credentials.is_secret(key, value, is_variable=is_variable)):
                continue
            if is_variable:
                yield _WrittenOut(key, node, value)
            else:
                yield _WrittenOut(credentials.variable_for(key), node, value)


def _passed_on_values(root: Node) -> Iterator[tuple[KeyPath, Node, str, str]]:
    """Each with its key. In a list of arguments, that is the flag before it or in front of its `=`."""
    open_flag = ""
    for path, node in root.scalars():
        if not is_passed_on(path):
            continue
        text = node.text or ""
        if not (path[0] in ("command", "args") and isinstance(path[-1], int)):
            yield path, node, str(path[-1]), text
        elif text.startswith("-"):
            flag, equals, value = text.partition("=")
            yield path, node, flag, value
            open_flag = "" if equals else flag
        elif not open_flag and re.match(r"\+*[\w.]+=", text):  # a variable before a command, or one of Hydra's
            key, _, value = text.partition("=")
            yield path, node, key.lstrip("+"), value
        else:
            yield path, node, open_flag, text
            open_flag = ""


def is_passed_on(path: KeyPath) -> bool:
    """Whether only the job needs the value."""
    return bool(path) and (path[0] in _PASSED_ON or _is_variable(path))


def _is_variable(path: KeyPath) -> bool:
    return path[-2:-1] == ("env",)
