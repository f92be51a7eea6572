"""copies/OWNER.json: a copy of the project that is in use, by a launch's training or by one evaluation job."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from jobctl.core.debug_log import passing_over
from jobctl.core.store import files
from jobctl.core.store.run import Run
from jobctl.core.store.spec import JobSpec

PREFIX = ".jobctl-copy-"


@dataclass(frozen=True)
class Copy:
    """A copy of the project, and what it held when it was made."""

    owner: str
    path: str
    project: str  # where what the job writes belongs
    taken_at: float  # of the snapshot
    members: dict[str, list[int]]  # each file of the snapshot, with its size and CRC
    folders: list[str]  # those that are real here, and not links; the outer ones first
    is_closing: bool = False

    @property
    def unpacked_date(self) -> int:
        """What the snapshot's files have here until the job changes them. Some file systems keep whole seconds."""
        return int(self.taken_at) - 1


def is_signal(name: str, size_bytes: int) -> bool:
    """Whether it is an empty file such as STOP, whose coming and going is a word to the running job."""
    return size_bytes == 0 and not name.endswith(".py")


def owner_of_launch(launch: int) -> str:
    return f"launch-{launch}"


def project_of(run: Run, spec: JobSpec) -> Path:
    """A rerun has a project of its own, where the checkout has changed or is somebody else's."""
    if run.own_project_dir.is_dir():
        return run.own_project_dir
    return Path(spec.code.root)


def write(run: Run, copy: Copy) -> None:
    files.write_json(_record(run, copy.owner), copy, durable=True)


def read(run: Run, owner: str) -> Copy | None:
    return files.read_as(Copy, _record(run, owner))


def forget(run: Run, owner: str) -> None:
    _record(run, owner).unlink(missing_ok=True)


def owners(run: Run) -> list[str]:
    return [name.removesuffix(".json") for name in files.names_in(run.copies_dir)]


def note_written(run: Run, project: str, names: list[str]) -> None:
    """What a job has written is no edit: later jobs see it, and a sweep does not take it for new code."""
    if not names:
        return
    with passing_over(OSError):
        files.write_json(run.written_file, sorted({*_written_by(run), *names}))
        for name in names:
            files.write_bytes(_mark(run.home, os.path.join(project, name)), b"")


def written_so_far(run: Run) -> set[str]:
    """The files of the project that this run, or a stage before it, has written."""
    names = set(_written_by(run))
    for earlier in run.earlier_stages():
        names |= written_so_far(earlier)
    return names


def is_output(home: Path, path: str) -> bool:
    """Whether a job of any run wrote it, or a folder above it."""
    folders = [str(folder) for folder in Path(path).parents]
    return any(os.path.exists(_mark(home, candidate)) for candidate in (path, *folders))


def _written_by(run: Run) -> list[str]:
    return files.read_json(run.written_file) or []


def _mark(home: Path, path: str) -> Path:
    import hashlib  # which loads OpenSSL

    return home / "cache" / f"outputs-{os.getuid()}" / hashlib.sha256(os.fsencode(path)).hexdigest()[:20]


def _record(run: Run, owner: str) -> Path:
    return run.copies_dir / f"{owner}.json"
