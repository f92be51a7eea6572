"""The Python that a job will run, as far as it can be seen from here without importing anything of it."""

import functools
import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jobctl.core.backends import containers
from jobctl.core.debug_log import passing_over
from jobctl.core.store import files, homes
from jobctl.login.config.load import load_profile
from jobctl.login.config.profile_schema import Profile
from jobctl.login.jobspec import site

_PATIENCE_S = 60
_FRESH_S = 86400
_SEARCH_PATH = "import json, sys; print(); print(json.dumps(sys.path[1:]))"
# An image's files cannot be seen from outside, so its packages' names and its trainers' arguments are copied out.
_OUTLINE = """
import json, pathlib, sys
found = {}
for site in map(pathlib.Path, reversed(sys.path[1:])):
    found.update({each.name + "/.keep": "" for each in site.glob("*") if each.is_dir()})
    found.update({each.name: "" for each in site.glob("*.py")})
    for pattern in "trl/trainer/*config.py", "transformers/training_args*.py", "transformers/trainer_utils.py":
        found.update({str(each.relative_to(site)): each.read_text("utf-8") for each in site.glob(pattern)})
print(); print(json.dumps(found))
"""


class Unreadable(Exception):
    """The job's Python cannot be looked into from this machine."""


class JobPython:
    def __init__(
        self, executable: str, cache_dir: Path | None, profile: Profile | None = None, gpu_type: str | None = None
    ) -> None:
        self.executable = executable
        self.cache_dir = cache_dir
        self._others: dict[str, JobPython] = {}
        self._remembered: dict[str, Any] = {}
        self._profile = profile or Profile()
        self._gpu_type = gpu_type

    @classmethod
    def from_profile(cls, profile: Profile, gpu_type: str | None, home: Path) -> "JobPython":
        cache_dir = home / "cache" if home.is_dir() else None
        return cls(site.python(profile, sys.executable), cache_dir, profile, gpu_type)

    @classmethod
    def of_cluster(cls, cluster: str | None, project: Path) -> "JobPython":
        """For a command that has no experiment."""
        profile = load_profile(cluster, project)
        return cls.from_profile(profile, profile.resources.gpu_type, homes.home_for(profile.home))

    def other(self, executable: str | None) -> "JobPython":
        if not executable:
            return self
        if executable not in self._others:
            self._others[executable] = JobPython(executable, self.cache_dir, self._profile, self._gpu_type)
        return self._others[executable]

    def command(self, folders: list[str | None] | None = None) -> tuple[list[str], dict[str, str]]:
        """What starts it here, and with which variables. The profile's own setup lines are for jobs only."""
        profile = self._profile
        entry = containers.ContainerLaunch()
        if profile.container:
            if profile.container.runtime == "pyxis":
                raise Unreadable("a Pyxis container opens only inside a job")
            described = profile.container.for_spec()
            entry = containers.entry(described, folders or [], {}, with_gpus=False, by_srun=False)
        elif self._is_chosen_by_setup():
            raise Unreadable(f"the profile's setup decides which {self.executable} runs; give python its full path")
        lines = site.setup(profile, self._gpu_type, with_own_lines=False)
        argv = [*entry.prefix, self.executable]
        if lines:
            script = "\n".join(['python=("$@")', "set -e --", *lines, 'exec "${python[@]}"'])
            argv = ["bash", "-c", script, "bash", *argv]
        return argv, entry.env

    def _is_chosen_by_setup(self) -> bool:
        profile = self._profile
        has_setup = bool(profile.setup or profile.gpu_type(self._gpu_type).setup)
        return has_setup and "/" not in self.executable and not profile.conda

    @property
    def search(self) -> list[str]:
        if isinstance(self._search, Unreadable):
            raise self._search
        return self._search

    @functools.cached_property
    def _search(self) -> list[str] | Unreadable:
        if self.executable == sys.executable and not (self._profile.container or self._profile.modules):
            return sys.path
        try:
            if self._profile.container:
                return self._outline(self._profile.container.image)
            return self._search_path()
        except Unreadable as reason:
            return reason

    def _search_path(self) -> list[str]:
        found_by = "" if "/" in self.executable else os.environ.get("PATH")
        cache = self._cache_path("python", [self.command(), found_by, os.environ.get("PYTHONPATH")])
        cached = _read(cache)
        if cached and cached["stamps"] == _stamps(cached["search"]) and time.time() - cached["at"] < _FRESH_S:
            return list(cached["search"])
        search: list[str] = self._ask(_SEARCH_PATH)
        _keep(cache, {"search": search, "stamps": _stamps(search), "at": time.time()})
        return search

    def _outline(self, image: str) -> list[str]:
        command = self.command()
        if not os.path.exists(image):
            raise Unreadable(f"{image} is not a file here, and pulling it would take minutes")
        folder = self._cache_path("image", [command, _stamps([image])], "")
        if folder is None:
            self._scratch = tempfile.TemporaryDirectory()
            folder = Path(self._scratch.name, "image")
        if not folder.is_dir():
            draft = files.aside(folder)
            for name, text in self._ask(_OUTLINE).items():
                files.write_text(draft / name, text)
            with passing_over(OSError):  # another command was quicker
                draft.rename(folder)
        return [str(folder)]

    def _ask(self, program: str) -> Any:
        argv, env = self.command()
        reason = f"{self.executable} does not run on this machine"
        with passing_over(OSError, subprocess.SubprocessError, ValueError, IndexError):
            done = subprocess.run(
                [*argv, "-c", program],
                env=os.environ | env,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=_PATIENCE_S,
            )
            if done.returncode == 0:
                return json.loads(done.stdout.splitlines()[-1])
            if done.stderr.strip():
                reason += f" ({done.stderr.strip().splitlines()[-1]})"
        raise Unreadable(reason)

    def _cache_path(self, kind: str, inputs: object, suffix: str = ".json") -> Path | None:
        digest = hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
        return self.cache_dir and self.cache_dir / f"{kind}-{digest}{suffix}"

    def find(self, module: str, first: list[str] | None = None) -> Path | None:
        """A module's file or a package's folder."""
        for folder in [*(first or []), *self.search]:
            place = Path(folder, *module.split("."))
            if os.path.isfile(place.with_suffix(".py")):
                return place.with_suffix(".py")
            if os.path.isdir(place):  # a plain file of that name is a command, as in an environment's bin
                return place
        return None

    def has(self, package: str) -> bool:
        """An editable install may have nothing on the path but its metadata."""
        if self.find(package):
            return True
        return any(any(Path(folder).glob(f"{package}-*-info")) for folder in self.search)

    def remembered(self, kind: str, sources: list[Path], read: Callable[[], Any]) -> Any:
        """What `read` makes of `sources`, kept until they change."""
        stamps = [(str(path), path.stat().st_mtime_ns) for path in sources]
        key = repr([kind, stamps])
        if key not in self._remembered:
            self._remembered[key] = _cached(self._cache_path(kind, stamps), read)
        return self._remembered[key]


def _cached(cache: Path | None, read: Callable[[], Any]) -> Any:
    value = _read(cache)
    if value is None:
        value = read()
        _keep(cache, value)
    return value


def _read(cache: Path | None) -> Any:
    return cache and files.read_json(cache)


def _stamps(paths: list[str]) -> list[int | None]:
    return [os.stat(path).st_mtime_ns if os.path.exists(path) else None for path in paths]


def _keep(cache: Path | None, value: Any) -> None:
    with passing_over(OSError):
        if cache:
            files.write_json(cache, value)
