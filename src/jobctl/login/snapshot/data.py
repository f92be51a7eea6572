"""The snapshot of small data. Larger data stays where it is, and the job hashes it."""

import dataclasses
import hashlib
from pathlib import Path
from typing import NamedTuple

from jobctl.core.store.spec import SMALL_DATA_BYTES, DataSource
from jobctl.login.config.inputs import Inputs
from jobctl.login.snapshot import archives
from jobctl.login.snapshot.archives import Archive, Member
from jobctl.login.snapshot.readers import ANYONE, Readers


class _Copy(NamedTuple):
    source: DataSource
    archive: Archive


class Copies:
    """One archive a source, so that runs which share a source share its copy."""

    def __init__(self) -> None:
        self._made: dict[tuple[str, Readers], _Copy] = {}

    def take(self, inputs: Inputs, readers: Readers) -> tuple[Inputs, list[Archive]]:
        """The inputs with each small source read from its copy, and those copies."""
        taken = []

        def from_its_copy(source: DataSource) -> DataSource:
            if not _needs_copy(source):
                return source
            key = (repr(source), readers)
            if key not in self._made:
                self._made[key] = _copied(source, readers)
            taken.append(self._made[key].archive)
            return self._made[key].source

        return inputs.with_each_source(from_its_copy), taken


def _needs_copy(source: DataSource) -> bool:
    if not source.files or source.files[0].snapshot or source.options.get("late"):
        return False
    return source.size_bytes < SMALL_DATA_BYTES


def _copied(source: DataSource, readers: Readers) -> _Copy:
    hashed = []
    members = set()
    for file in source.files:
        content = Path(file.path).read_bytes()
        hashed.append(dataclasses.replace(file, sha256=hashlib.sha256(content).hexdigest()))
        members.add(Member(hashed[-1].member, content))
    mode = readers.mode_for(file.path for file in source.files)
    archive = archives.named_by_content("data", members).for_readers(mode, readers.group)
    files = [dataclasses.replace(file, snapshot=archive.name) for file in hashed]
    return _Copy(dataclasses.replace(source, files=files), archive)


def mode_of(inputs: Inputs, readers: Readers) -> int:
    """The most that a file which quotes the data may allow."""
    files = inputs.data_files()
    in_place = readers.mode_for(file.path for file in files if not file.snapshot)
    return min([ANYONE, in_place, *(archives.mode_of(file.snapshot) for file in files if file.snapshot)])
