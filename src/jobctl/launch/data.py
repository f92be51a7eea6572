"""The snapshot of small data. Larger data stays where it is, and the job hashes it."""

import dataclasses
import hashlib
from pathlib import Path

from jobctl.checks.once import Once
from jobctl.experiment.inputs import Inputs
from jobctl.launch import archives
from jobctl.launch.archives import Archive, Member
from jobctl.launch.readers import ANYONE, Readers
from jobctl.runs.spec import SMALL_DATA_BYTES, DataSource


def take(inputs: Inputs, readers: Readers, once: Once) -> list[Archive]:
    """One archive a source, so that runs which share a source share its copy. Updates `inputs`."""
    taken = []
    for sources in (inputs.train_data, *inputs.eval_data.values()):
        for index, source in enumerate(sources):
            if (
                source.files
                and source.size_bytes < SMALL_DATA_BYTES
                and not (source.files[0].snapshot or source.options.get("late"))
            ):
                sources[index], archive = once(_copied, source, readers, by=source)
                taken.append(archive)
    return taken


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
