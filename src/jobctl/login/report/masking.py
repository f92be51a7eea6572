"""What is meant for sharing: a value from ${env:…} stays a reference, and credentials are masked."""

import copy
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from jobctl.core.debug_log import passing_over
from jobctl.core.errors import Damaged
from jobctl.core.state.run_state import RunState
from jobctl.core.store import files
from jobctl.core.store.files import Json
from jobctl.core.store.placeholders import SECRET_PREFIX
from jobctl.login.config import credentials
from jobctl.login.config.document import typed
from jobctl.login.config.secrets import Secrets

_SHORTEST_SEARCHED = 6  # a shorter value is replaced only where it is known to stand
_VALUE = r"""(?P<value>(?!\$)[^\s"'\\&,;}]+)"""
_ALWAYS = [
    re.compile(pattern, re.I)
    for pattern in (
        r"""://[^\s/:@"']*:(?P<value>(?!\$)[^\s/"']+)@""",
        r"""://(?P<value>(?!\$)[^\s/:@"']{16,})@""",
        rf"\b(?:Bearer|Authorization: *(?:Basic|token)) +{_VALUE}",
        rf"""\bcurl\b[^|;\n]*? (?:-u *|--user[ =])["']?[^\s:]*:{_VALUE}""",
        rf"(?:hooks\.slack\.com/\w+/|/webhooks?\w*/|api\.telegram\.org/bot|hc-ping\.com/|ntfy\.sh/){_VALUE}",
    )
]
_NAMED = re.compile(
    rf"""(?<![\w-])(?=(?P<name>--[\w-]+(?= )|[\w-]+(?=\\?["']?(?:=|: )))\\?["']?(?:=|: | ) *\\?["']?{_VALUE})"""
)
_PATH_OF_URL = re.compile(r"""https?://[^\s/"']+/(?P<value>(?!\$)[^\s"']+)""")


class Mask:
    def __init__(self, run_states: Iterable[RunState], kept: Iterable[str] = ()) -> None:
        """A variable whose value is part of one of the `kept` paths is left as it is."""
        self.secrets = Secrets()
        self.variables: set[str] = set()  # those that now stand for a value
        self._kept = list(kept)
        self._values: dict[str, str] = {}  # the variable for each that is replaced wherever it stands
        self._places: list[Json] = []
        self._masked: dict[str, str] = {}
        for run_state in run_states:
            self._learn(run_state)

    def run_state(self, run_state: RunState) -> RunState:
        return replace(
            run_state, facts=replace(run_state.facts, launch_record=self.launch(run_state.facts.launch_record))
        )

    def launch(self, record: Json) -> Json:
        """A launch.json."""
        masked = {key: self.value(each) for key, each in record.items() if key not in ("experiment", "references")}
        return masked | {"experiment": self.value(self._with_references(record.get("experiment", {})))}

    def spec(self, stored: Json) -> Json:
        """A spec.json, which has the experiment's variables and arguments once more."""
        short = {each["value"]: each["name"] for each in self._places if each["path"][0] in ("env", "args")}
        stored = copy.deepcopy(stored)
        for shape in filter(None, [stored["train"], stored["eval"]]):
            shape["env"] = {name: self._whole(text, short) for name, text in shape["env"].items()}
        if stored["program"]:
            stored["program"]["args"] = [self._whole(text, short) for text in stored["program"]["args"]]
        masked: Json = self.value(stored)
        return masked

    def value(self, value: Any, name: str = "") -> Any:
        """`name` is its key, or the flag before it."""
        if isinstance(value, dict):
            return {key: self.value(each, "notify" if name == "notify" else str(key)) for key, each in value.items()}
        if isinstance(value, list):
            flags = [each if isinstance(each, str) and re.fullmatch(r"--?[\w-]+", each) else "" for each in value]
            return [self.value(each, flag) for flag, each in zip(["", *flags], value, strict=False)]
        if not isinstance(value, str):
            return value
        if name == "notify":  # a webhook's address is its password
            return self.text(_PATH_OF_URL.sub(self._mask_match, self._refer(value)))
        is_literal = "${" not in value and not value.startswith("-")
        if is_literal and credentials.is_secret(name, value, is_variable=False):
            return self.text(value) if value in self._values else self._mask(value)
        return self.text(value)

    def text(self, text: str) -> str:
        text = self._refer(text)
        for token in credentials.tokens_in(text):
            text = text.replace(token, self._mask(token))
        text = self.secrets.redact(text)
        for pattern in _ALWAYS:
            text = pattern.sub(self._mask_match, text)
        for found in reversed(list(_NAMED.finditer(text))):
            if text.startswith(found["value"], found.start("value")) and _is_credential(found["name"], found["value"]):
                text = text[: found.start("value")] + self._mask(found["value"]) + text[found.end("value") :]
        return text

    def finds_in(self, content: bytes, *, is_program: bool) -> bool:
        """Whether a file holds a secret, or something that has been masked in the record."""
        masked = (os.fsencode(value) for value in self._masked if len(value) >= _SHORTEST_SEARCHED)
        return self.secrets.is_in(content, beyond_doubt=is_program) or any(value in content for value in masked)

    def _learn(self, run_state: RunState) -> None:
        for name in filter(os.environ.__contains__, run_state.facts.spec.secrets):
            self.secrets.learn(name, os.environ[name])
        for record in _records_of(run_state):
            for reference in record.get("references", []):
                value = reference["value"]
                if any(value in path for path in self._kept) and not _is_handed_on(reference["path"]):
                    continue
                self._places.append(reference)
                is_telling = len(value) >= _SHORTEST_SEARCHED and not re.fullmatch(r"[\d.e+-]{,9}|[a-z]{,9}", value)
                if is_telling and not any(value in path for path in self._kept):
                    self._values[value] = reference["name"]

    def _with_references(self, experiment: Json) -> Json:
        experiment = copy.deepcopy(experiment)
        for place in self._places:
            with passing_over(LookupError, TypeError):  # a profile's key, or one that was dropped
                *above, last = place["path"]
                holder: Any = experiment
                for key in above:
                    holder = holder[key]
                holder[last] = self._in_place(holder[last], place["name"], place["value"])
        return experiment

    def _in_place(self, found: Any, name: str, value: str) -> Any:
        if isinstance(found, str):
            parts = re.split(r"(\$\{[^}]*\})", found)  # every other one is a reference already
            parts[::2] = [part.replace(value, self._reference(name)) if value in part else part for part in parts[::2]]
            return "".join(parts)
        return self._reference(name) if found == typed(value) else found

    def _whole(self, text: str, names: dict[str, str]) -> str:
        flag, equals, value = text.rpartition("=")
        if text in names:
            return self._reference(names[text])
        return flag + equals + self._reference(names[value]) if value in names else text

    def _refer(self, text: str) -> str:
        for value in sorted(self._values, key=len, reverse=True):
            if value in text:
                text = self._in_place(text, self._values[value], value)
        return text

    def _mask_match(self, found: re.Match[str]) -> str:
        start, end = (place - found.start() for place in found.span("value"))
        return found[0][:start] + self._mask(found["value"]) + found[0][end:]

    def _mask(self, value: str) -> str:
        """As a variable, so that a rerun asks for the value and never runs without it."""
        return self._reference(self._masked.setdefault(value, f"{SECRET_PREFIX}{len(self._masked) + 1}"))

    def _reference(self, name: str) -> str:
        self.variables.add(name)
        return f"${{env:{name}}}"


def _is_credential(name: str, value: str) -> bool:
    is_a_keys = credentials.has_doubtful_name(name) and len(value) >= 12 and not re.fullmatch(r"[a-z_]+|[/.~].*", value)
    return is_a_keys or credentials.is_secret(name, value, is_variable=name.isupper())


def _is_handed_on(path: list[str | int]) -> bool:
    return path[0] in ("env", "args", "notify")


def _records_of(run_state: RunState) -> Iterator[Json]:
    run = run_state.facts.run
    numbers = [(launch, 0) for launch in range(1, run_state.facts.launch + 1)]
    numbers += [(0, amendment) for amendment in files.numbers_in(run.dir / "amendments")]
    for number in numbers:
        with passing_over(Damaged):
            yield run.read_launch(*number)
