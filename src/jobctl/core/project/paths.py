"""From a path in the project to the same in the job's copy."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from jobctl.core.project import copies
from jobctl.core.store import placeholders, preparation
from jobctl.core.store import spec as specs
from jobctl.core.store.run import Run
from jobctl.core.store.spec import JobSpec

VARIABLE = "JOBCTL_CODE_DIR"
_REST_OF_A_WORD = r"""[^\s:,;"']*"""


def name_in_project(path: str, roots: Iterable[str]) -> str | None:
    """The path relative to the first root that holds it. None if it lies outside them all."""
    for root in roots:
        for resolve in (os.path.normpath, os.path.realpath):
            name = os.path.relpath(resolve(path), resolve(root))
            if name == ".":
                return ""
            if name != ".." and not name.startswith("../"):
                return name
    return None


class Paths:
    """Turns a rank's paths into its copy's. Where its job has no copy, every path stays as it is."""

    def __init__(self, run: Run, spec: JobSpec) -> None:
        self.copy = os.environ.get(VARIABLE)
        self._workdir = spec.workdir
        self._roots = list(dict.fromkeys([str(copies.project_of(run, spec)), spec.code.root]))
        any_root = "|".join(re.escape(root) for root in self._roots)
        self._mention = re.compile(rf"(?<![\w./-])(?:{any_root}){_REST_OF_A_WORD}")

    def holds(self, path: str) -> bool:
        return name_in_project(path, self._roots) is not None

    def folder(self, original: str) -> str | None:
        """Where to run what would have run in this folder. None if it is gone."""
        candidates = [original]
        if self.copy:
            candidates.append(self.copy)
            name = name_in_project(original, self._roots)
            if name is not None:
                candidates.insert(0, f"{self.copy}/{name}")
        for candidate in candidates:
            if os.path.isdir(candidate):
                return os.path.normpath(candidate)
        return None

    def in_text(self, text: str) -> str:
        """The text, with each path that names a part of the snapshot leading into the copy."""
        if not self.copy:
            return text
        if os.path.isabs(text):
            as_one_path = self._in_copy(text)
            if as_one_path:
                return as_one_path
        return self._mention.sub(lambda mention: self._in_copy(mention[0]) or mention[0], text)

    def in_argument(self, text: str) -> str:
        """A program's argument, leading into the copy."""
        if not self.copy:
            return text
        flag = ""
        value = text
        if text.startswith("-"):
            name, equals, value = text.partition("=")
            flag = name + equals
        # A relative path leads there by itself, unless the job starts outside the project.
        starts_outside = name_in_project(self._workdir, self._roots) is None
        if not starts_outside and not os.path.isabs(value):
            return self.in_text(text)
        copied = self._in_copy(os.path.join(self._workdir, value))
        if copied is None:
            return self.in_text(text)
        if os.path.isfile(copied) or "/" in value:
            return flag + copied
        return text  # a bare word that only happens to be a folder's name

    def in_values(self, values: Any) -> Any:
        return placeholders.map_text(values, self.in_text)

    def in_variables(self, env: Mapping[str, str]) -> dict[str, str]:
        changed = dict(env)
        for name, text in env.items():
            if not name.startswith("JOBCTL_"):
                changed[name] = self.in_text(text)
        return changed

    def _in_copy(self, path: str) -> str | None:
        """None for what is only linked there, which is better used where it is."""
        name = name_in_project(path, self._roots)
        if name is None:
            return None
        copied = os.path.normpath(f"{self.copy}/{name}")
        if not os.path.exists(copied):
            return None
        is_linked = os.path.realpath(copied) != os.path.normpath(f"{self._real_copy}/{name}")
        if is_linked:
            return None
        if path.endswith("/"):
            return copied + "/"
        return copied

    @property
    def _real_copy(self) -> str:
        return os.path.realpath(str(self.copy))


def read_own_spec(run: Run) -> JobSpec:
    """In a rank: the spec that it was started for, naming the copy's files."""
    launch = int(os.environ["JOBCTL_LAUNCH"])
    amendment = int(os.environ.get("JOBCTL_AMENDMENT", 0))
    spec = specs.read(run, launch, amendment, with_secrets=True)
    if os.environ.get("JOBCTL_PREPARING"):
        spec = preparation.as_seen_by_its_job(spec)
    paths = Paths(run, spec)
    program = spec.program
    if program:
        args = [paths.in_argument(argument) for argument in program.args]
        command = [paths.in_argument(word) for word in program.command]
        program = replace(program, command=command, args=args, values=paths.in_values(program.values))
    evaluating = spec.evaluating
    if evaluating:
        evaluating = replace(evaluating, lm_eval=paths.in_values(evaluating.lm_eval))
    return replace(
        spec,
        program=program,
        evaluating=evaluating,
        training=paths.in_values(spec.training),
        accelerate=paths.in_values(spec.accelerate),
    )
