"""Masking a record that is to be shared: a value from ${env:…} stays a reference, and credentials are masked."""

import copy
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from jobctl.core.debug_log import passing_over
from jobctl.core.errors import Damaged
from jobctl.core.state.run_state import RunState
from jobctl.core.store.files import Json
from jobctl.core.store.placeholders import SECRET_PREFIX
from jobctl.login.config import credentials
from jobctl.login.config.document import typed
from jobctl.login.config.secrets import Secrets

_OF_PROGRAM = ("env", "command", "args")
_SHORTEST_SEARCHED = 6  # a shorter value is replaced only where it is known to stand
_VALUE = r"""(?P<value>(?!\$)[^\s"'\\&,;}]+)"""
_CREDENTIALS = [
    re.compile(pattern, re.I)
    for pattern in (
        r"""://[^\s/:@"']*:(?P<value>(?!\$)[^\s/"']+)@""",
        r"""://(?P<value>(?!\$)[^\s/:@"']{16,})@""",
        rf"\b(?:Bearer|Authorization: *(?:Basic|token)) +{_VALUE}",
        rf"""\bcurl\b[^|;\n]*? (?:-u *|--user[ =])["']?[^\s:]*:{_VALUE}""",
        rf"(?:hooks\.slack\.com/\w+/|/webhooks?\w*/|api\.telegram\.org/bot|hc-ping\.com/|ntfy\.sh/){_VALUE}",
    )
]
_NAMED_VALUE = re.compile(
    rf"""(?<![\w-])(?=(?P<name>--[\w-]+(?= )|[\w-]+(?=\\?["']?(?:=|: )))\\?["']?(?:=|: | ) *\\?["']?{_VALUE})"""
)
_PATH_OF_URL = re.compile(r"""https?://[^\s/"']+/(?P<value>(?!\$)[^\s"']+)""")


class _Reference(NamedTuple):
    """A place in the experiment at which ${env:…} stood."""

    path: list[str | int]
    variable: str
    value: str


class Mask:
    def __init__(self, run_states: Iterable[RunState], kept: Iterable[str] = ()) -> None:
        """The mask for these runs. A variable whose value is part of one of the `kept` paths is left as it is."""
        self.secrets = Secrets()
        self.variables: set[str] = set()  # those that now stand for a value
        self._kept = list(kept)
        self._values: dict[str, str] = {}  # the variable for each value that is replaced wherever it stands
        self._references: list[_Reference] = []
        self._masked: dict[str, str] = {}  # the variable that was made up for each credential
        for run_state in run_states:
            self._learn(run_state)

    def run_state(self, run_state: RunState) -> RunState:
        facts = replace(run_state.facts, launch_record=self.launch(run_state.facts.launch_record))
        return replace(run_state, facts=facts)

    def launch(self, record: Json) -> Json:
        """A launch.json, masked."""
        if "program" in record:
            record = record | {"program": self._with_references_in(record["program"])}
        masked = {key: self.value(value) for key, value in record.items() if key not in ("experiment", "references")}
        masked["experiment"] = self.value(self._with_references(record.get("experiment", {})))
        return masked

    def spec(self, stored: Json) -> Json:
        """A spec.json, masked. It has the experiment's variables and arguments once more."""
        variables = self._variables_of_program()
        stored = copy.deepcopy(stored)
        for shape in (stored["train"], stored["eval"], stored.get("prepare")):
            if shape:
                shape["env"] = {name: self._replace_whole(text, variables) for name, text in shape["env"].items()}
        if stored["program"]:
            for key in stored["program"].keys() & {"command", "args"}:
                stored["program"][key] = self._with_references_in(stored["program"][key])
        masked: Json = self.value(stored)
        return masked

    def value(self, value: Any, name: str = "") -> Any:
        """Any JSON value, masked. `name` is its key, or the flag before it."""
        if isinstance(value, dict):
            return self._mapping(value, name)
        if isinstance(value, list):
            return self._list(value)
        if not isinstance(value, str):
            return value
        if name == "notify":  # a webhook's address is its password
            return self.text(_PATH_OF_URL.sub(self._mask_match, self._replace_known_values(value)))
        is_literal = "${" not in value and not value.startswith("-")
        if is_literal and credentials.is_secret(name, value, is_variable=False) and value not in self._values:
            return self._mask(value)
        return self.text(value)

    def text(self, text: str) -> str:
        text = self._replace_known_values(text)
        for token in credentials.tokens_in(text):
            text = text.replace(token, self._mask(token))
        text = self.secrets.redact(text)
        for pattern in _CREDENTIALS:
            text = pattern.sub(self._mask_match, text)
        for match in reversed(list(_NAMED_VALUE.finditer(text))):
            start, end = match.span("value")
            is_still_there = text.startswith(match["value"], start)  # matches may overlap
            if is_still_there and _is_credential(match["name"], match["value"]):
                text = text[:start] + self._mask(match["value"]) + text[end:]
        return text

    def finds_in(self, content: bytes, *, is_program: bool) -> bool:
        """Whether a file holds a secret, or something that has been masked in the record."""
        masked = (os.fsencode(value) for value in self._masked if len(value) >= _SHORTEST_SEARCHED)
        return self.secrets.is_in(content, beyond_doubt=is_program) or any(value in content for value in masked)

    def _variables_of_program(self) -> dict[str, str]:
        """The variable for each value that the program got from one."""
        references = [reference for reference in self._references if reference.path[0] in _OF_PROGRAM]
        return {reference.value: reference.variable for reference in references}

    def _with_references_in(self, words: list[str]) -> list[str]:
        variables = self._variables_of_program()
        return [self._replace_whole(word, variables) for word in words]

    def _mapping(self, mapping: dict[Any, Any], name: str) -> dict[Any, Any]:
        if name == "notify":  # everything below it is taken for an address
            return {key: self.value(value, "notify") for key, value in mapping.items()}
        return {key: self.value(value, str(key)) for key, value in mapping.items()}

    def _list(self, items: list[Any]) -> list[Any]:
        masked = []
        flag_before = ""
        for item in items:
            masked.append(self.value(item, flag_before))
            is_flag = isinstance(item, str) and re.fullmatch(r"--?[\w-]+", item)
            flag_before = item if is_flag else ""
        return masked

    def _learn(self, run_state: RunState) -> None:
        for name in run_state.facts.spec.secrets:
            if name in os.environ:
                self.secrets.learn(name, os.environ[name])
        for record in _launch_records(run_state):
            for stored in record.get("references", []):
                reference = _Reference(stored["path"], stored["name"], stored["value"])
                is_in_kept_path = any(reference.value in path for path in self._kept)
                if not is_in_kept_path or _is_handed_on(reference.path):
                    self._references.append(reference)
                if not is_in_kept_path and _is_distinctive(reference.value):
                    self._values[reference.value] = reference.variable

    def _with_references(self, experiment: Json) -> Json:
        experiment = copy.deepcopy(experiment)
        for reference in self._references:
            with passing_over(LookupError, TypeError):  # a profile's key, or one that was dropped
                *sections, key = reference.path
                holder: Any = experiment
                for section in sections:
                    holder = holder[section]
                if isinstance(holder[key], str):
                    holder[key] = self._replace_value(holder[key], reference.value, reference.variable)
                elif holder[key] == typed(reference.value):
                    holder[key] = self._refer_to(reference.variable)
        return experiment

    def _replace_value(self, text: str, value: str, variable: str) -> str:
        parts = re.split(r"(\$\{[^}]*\})", text)
        for index in range(0, len(parts), 2):  # the parts between these are references already
            if value in parts[index]:
                parts[index] = parts[index].replace(value, self._refer_to(variable))
        return "".join(parts)

    def _replace_whole(self, text: str, variables: dict[str, str]) -> str:
        """The text with a reference if it is one of these values, or ends in = and one."""
        if text in variables:
            return self._refer_to(variables[text])
        flag, equals, value = text.rpartition("=")
        if value in variables:
            return flag + equals + self._refer_to(variables[value])
        return text

    def _replace_known_values(self, text: str) -> str:
        for value in sorted(self._values, key=len, reverse=True):
            if value in text:
                text = self._replace_value(text, value, self._values[value])
        return text

    def _mask_match(self, match: re.Match[str]) -> str:
        before = match.string[match.start() : match.start("value")]
        after = match.string[match.end("value") : match.end()]
        return before + self._mask(match["value"]) + after

    def _mask(self, value: str) -> str:
        """A reference to a made-up variable, so that a rerun asks for the value and never runs without it."""
        if value not in self._masked:
            self._masked[value] = f"{SECRET_PREFIX}{len(self._masked) + 1}"
        return self._refer_to(self._masked[value])

    def _refer_to(self, variable: str) -> str:
        self.variables.add(variable)
        return f"${{env:{variable}}}"


def _is_distinctive(value: str) -> bool:
    """Whether the value is unlikely to stand anywhere by chance, as a short number or word may."""
    return len(value) >= _SHORTEST_SEARCHED and not re.fullmatch(r"[\d.e+-]{,9}|[a-z]{,9}", value)


def _is_credential(name: str, value: str) -> bool:
    is_word_or_path = re.fullmatch(r"[a-z_]+|[/.~].*", value)
    if credentials.has_doubtful_name(name) and len(value) >= 12 and not is_word_or_path:
        return True
    return credentials.is_secret(name, value, is_variable=name.isupper())


def _is_handed_on(path: list[str | int]) -> bool:
    return path[0] in (*_OF_PROGRAM, "notify")


def _launch_records(run_state: RunState) -> Iterator[Json]:
    """The launch.json of each launch and each amendment."""
    run = run_state.facts.run
    numbers = [(launch, 0) for launch in range(1, run_state.facts.launch + 1)]
    numbers += [(0, amendment) for amendment in run.amendments()]
    for launch, amendment in numbers:
        with passing_over(Damaged):
            yield run.read_launch(launch, amendment)
