"""Which of a project's files belong in its snapshot. Paths are text here: there may be many thousands."""

import fnmatch
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from jobctl.core.project import copies
from jobctl.login.snapshot import git

_LITTER = ("slurm-*.out", "*.pyc", "core.[0-9]*", ".git", "__pycache__", ".cache", "node_modules", f"{copies.PREFIX}*")
_KEY_FOLDERS = (".ssh", ".aws", ".gnupg", ".kube", ".docker")
_TOOLS_CACHES = (".mypy_cache", ".ruff_cache", ".pytest_cache", ".ipynb_checkpoints")
_SIGNS_OF_AN_ENVIRONMENT = ("pyvenv.cfg", "conda-meta")


def any_of(patterns: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, patterns)))


def is_litter(name: str) -> bool:
    return any(fnmatch.fnmatch(os.path.basename(name), pattern) for pattern in _LITTER)


class ProjectFiles:
    def __init__(self, root: Path, skipped: Iterable[str], excluded: list[str]) -> None:
        """`skipped` are absolute paths. `excluded` are patterns, for a path from the root or for a bare name."""
        self._root = str(root)
        self._skipped = {os.path.relpath(path, root) for path in skipped}
        own = [pattern.strip("/").removeprefix("./") for pattern in excluded]
        self._unwanted = any_of([*_LITTER, *_KEY_FOLDERS, *_TOOLS_CACHES, *own])
        self._is_folder_unwanted = {"": False}

    def __iter__(self) -> Iterator[str]:
        return self._under("")

    def _under(self, folder: str) -> Iterator[str]:
        here = os.path.join(self._root, folder)
        entries = None
        if not folder or os.path.exists(os.path.join(here, ".git")):
            entries = git.listed_files(Path(here))
        for entry in entries or os.listdir(here):
            name = os.path.join(folder, entry.rstrip("/"))
            path = os.path.join(self._root, name)
            if self._is_unwanted(name) or self._is_unwanted_folder(os.path.dirname(name)):
                continue
            if not os.access(path, os.R_OK):  # deleted but still tracked, a broken link, or private
                continue
            if os.path.islink(path) and copies.PREFIX in os.readlink(path):  # a running job's output
                continue
            if os.path.isfile(path) or os.path.islink(path):
                yield name
            elif os.path.isdir(path) and not self._is_unwanted_folder(name):
                yield from self._under(name)

    def _is_unwanted(self, name: str) -> bool:
        return name in self._skipped or any(map(self._unwanted.match, (name, os.path.basename(name))))

    def _is_unwanted_folder(self, folder: str) -> bool:
        if folder not in self._is_folder_unwanted:
            self._is_folder_unwanted[folder] = (
                self._is_unwanted(folder)
                or self._is_unwanted_folder(os.path.dirname(folder))
                or any(os.path.exists(os.path.join(self._root, folder, sign)) for sign in _SIGNS_OF_AN_ENVIRONMENT)
            )
        return self._is_folder_unwanted[folder]
