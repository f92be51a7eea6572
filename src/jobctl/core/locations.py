"""What the name of an input stands for: a path, a repository on the hub, or another run's checkpoint.

Loading an experiment makes every path absolute, so the name alone tells which it is.
"""

from __future__ import annotations

import os
from typing import NamedTuple, Union

RUN_PREFIX = "run:"


class LocalPath(NamedTuple):
    path: str


class HubRepo(NamedTuple):
    name: str
    revision: str | None = None


class RunCheckpoint(NamedTuple):
    run: str  # an id or a name; in a pipeline, a stage
    which: str = "latest"  # best | latest | a step

    @classmethod
    def parse(cls, text: str) -> RunCheckpoint:
        """Reads RUN or RUN@WHICH, with or without the prefix."""
        text = text.removeprefix(RUN_PREFIX)
        run, at, which = text.rpartition("@")
        if not at:
            return cls(text)
        return cls(run, which)

    @property
    def as_start_from(self) -> str:
        return f"{self.run}@{self.which}"

    @property
    def as_model_name(self) -> str:
        return RUN_PREFIX + self.as_start_from


Location = Union[LocalPath, HubRepo, RunCheckpoint]


def location_of(name: str | None, revision: str | None = None) -> Location | None:
    if not name:
        return None
    if name.startswith(RUN_PREFIX):
        return RunCheckpoint.parse(name)
    if os.path.isabs(name):
        return LocalPath(name)
    return HubRepo(name, revision)


def is_local(name: str | None) -> bool:
    return isinstance(location_of(name), LocalPath)


def is_on_hub(name: str | None) -> bool:
    return isinstance(location_of(name), HubRepo)
