"""From a path in the project to the same in the job's copy."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from jobctl.core.project import copies
from jobctl.core.store import placeholders
from jobctl.core.store import spec as specs
from jobctl.core.store.run import Run
from jobctl.core.store.spec import JobSpec

VARIABLE = "JOBCTL_CODE_DIR"
_REST_OF_A_WORD = r"""[^\s:,;"']*"""


def name_in_project(path: str, roots: Iterable[str]) -> str | None:
    """None if it lies outside."""
    for root in roots:
        for resolve in (os.path.normpath, os.path.realpath):
            name = os.path.relpath(resolve(path), resolve(root))
            if name != ".." and not name.startswith("../"):
                return "" if name == "." else name
    return None


class Paths:
    """For a rank. Where its job has no copy, every path stays as it is."""

    def __init__(self, run: Run, spec: JobSpec) -> None:
        self.copy = os.environ.get(VARIABLE)
        self._workdir = spec.workdir
        self._roots = list(dict.fromkeys([str(copies.project_of(run, spec)), spec.code.root]))
        self._mention = re.compile(rf"(?<![\w./-])(?:{'|'.join(map(re.escape, self._roots))}){_REST_OF_A_WORD}")

    def folder(self, original: str) -> str | None:
        """Where to run what would have run in this folder. None if it is gone."""
        name = name_in_project(original, self._roots) if self.copy else None
        candidates = [original, self.copy] if name is None else [f"{self.copy}/{name}", original, self.copy]
        return next((os.path.normpath(each) for each in candidates if each and os.path.isdir(each)), None)

    def in_text(self, text: str) -> str:
        """With each path that names a part of the snapshot leading into the copy."""
        if not self.copy:
            return text
        if os.path.isabs(text) and (whole := self._in_copy(text)):
            return whole
        return self._mention.sub(lambda found: self._in_copy(found[0]) or found[0], text)

    def in_argument(self, text: str) -> str:
        """A relative path leads there by itself, unless the job starts outside the project."""
        flag, equals, value = text.partition("=") if text.startswith("-") else ("", "", text)
        path = os.path.join(self._workdir, value)
        starts_outside = name_in_project(self._workdir, self._roots) is None
        if self.copy and (starts_outside or os.path.isabs(value)) and (found := self._in_copy(path)):
            return flag + equals + found if os.path.isfile(found) or "/" in value else text
        return self.in_text(text)

    def in_values(self, values: Any) -> Any:
        return placeholders.map_text(values, self.in_text)

    def in_variables(self, env: Mapping[str, str]) -> dict[str, str]:
        return {name: text if name.startswith("JOBCTL_") else self.in_text(text) for name, text in env.items()}

    def _in_copy(self, path: str) -> str | None:
        """None for what is only linked there, which is better used where it is."""
        name = name_in_project(path, self._roots)
        if name is None:
            return None
        found = os.path.normpath(f"{self.copy}/{name}")
        is_own = os.path.exists(found) and os.path.realpath(found) == os.path.normpath(f"{self._real_copy}/{name}")
        return found + "/" * path.endswith("/") if is_own else None

    @property
    def _real_copy(self) -> str:
        return os.path.realpath(str(self.copy))


def read_own_spec(run: Run) -> JobSpec:
    """In a rank: the spec that it was started for, naming the copy's files."""
    launch, amendment = int(os.environ["JOBCTL_LAUNCH"]), int(os.environ.get("JOBCTL_AMENDMENT", 0))
    spec = specs.read(run, launch, amendment, with_secrets=True)
    paths, program, rule = Paths(run, spec), spec.program, spec.evaluating
    if program:
        args = list(map(paths.in_argument, program.args))
        program = replace(program, args=args, values=paths.in_values(program.values))
    if rule:
        rule = replace(rule, lm_eval=paths.in_values(rule.lm_eval))
    settings = {name: paths.in_values(getattr(spec, name)) for name in ("training", "accelerate")}
    return replace(spec, program=program, evaluating=rule, **settings)
