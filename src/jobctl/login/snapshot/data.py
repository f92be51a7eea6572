"""The snapshot of small data. Larger data stays where it is, and the job hashes it."""

import dataclasses
import hashlib
from pathlib import Path

from jobctl.core.store.spec import SMALL_DATA_BYTES, DataSource
from jobctl.login.config.inputs import Inputs
from jobctl.login.snapshot import archives
from jobctl.login.snapshot.archives import Archive, Member
from jobctl.login.snapshot.readers import ANYONE, Readers


class Copies:
    """One archive a source, so that runs which share a source share its copy."""

    def __init__(self) -> None:
        self._made: dict[tuple[str, Readers], tuple[DataSource, Archive]] = {}

    def take(self, inputs: Inputs, readers: Readers) -> list[Archive]:
        """Updates `inputs`."""
        taken = []
        for sources in (inputs.train_data, *inputs.eval_data.values()):
            for index, source in enumerate(sources):
                if not _needs_copy(source):
                    continue
                key = (repr(source), readers)
                if key not in self._made:
                    self._made[key] = _copied(source, readers)
                sources[index], archive = self._made[key]
                taken.append(archive)
        return taken


def _needs_copy(source: DataSource) -> bool:
    if not source.files or source.files[0].snapshot or source.options.get("late"):
        return False
    return source.size_bytes < SMALL_DATA_BYTES


def _copied(source: DataSource, readers: Readers) -> tuple[DataSource, Archive]:
    contents = [Path(file.path).read_bytes() for file in source.files]
    hashed = [
        dataclasses.replace(file, sha256=hashlib.sha256(content).hexdigest())
        for file, content in zip(source.files, contents, strict=True)
    ]
    archive = archives.of(
        "data", {Member(file.member, content) for file, content in zip(hashed, contents, strict=True)}
    )
    archive = archive.for_readers(readers.of(file.path for file in source.files), readers.group)
    return dataclasses.replace(
        source, files=[dataclasses.replace(file, snapshot=archive.name) for file in hashed]
    ), archive


def mode_of(inputs: Inputs, readers: Readers) -> int:
    """The most that a file which quotes the data may allow."""
    found = [file for source in inputs.sources() for file in source.files]
    in_place = readers.of(file.path for file in found if not file.snapshot)
    return min([ANYONE, in_place, *(archives.mode_of(file.snapshot) for file in found if file.snapshot)])
