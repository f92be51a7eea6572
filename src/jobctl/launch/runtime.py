"""The snapshot of jobctl itself, which jobs run. An upgrade then cannot break a queued job."""

import importlib.util
import marshal
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path

import jobctl
from jobctl.launch import archives
from jobctl.launch.archives import Archive, Member

_MAIN = Member("__main__.py", b"from jobctl.entry import main\n\nif __name__ == '__main__':\n    main()\n")
_SUFFIXES = (".py", ".json", ".j2")
_UNCHECKED_HASH = (1).to_bytes(4, "little")


def snapshot() -> Archive:
    return archives.of("jobctl", [_MAIN, *_sources(Path(jobctl.__file__).parent)], _compiled)


def _sources(package: Path) -> Iterator[Member]:
    if package.parent.is_file():  # a rank, which runs a snapshot, is submitting
        with zipfile.ZipFile(package.parent) as archive:
            names = [name for name in archive.namelist() if name.startswith("jobctl/") and name.endswith(_SUFFIXES)]
            yield from (Member(name, archive.read(name)) for name in names)
    for folder, _, names in os.walk(package, followlinks=True):
        inside = "jobctl" + folder.removeprefix(str(package))
        for name in names:
            if name.endswith(_SUFFIXES):
                yield Member(f"{inside}/{name}", Path(folder, name).read_bytes())


def _compiled(members: list[Member]) -> Iterator[Member]:
    """Python cannot cache bytecode in a zip file, and every rank would compile anew. Other versions ignore it."""
    for name, source, _ in members:
        if name.endswith(".py"):
            header = importlib.util.MAGIC_NUMBER + _UNCHECKED_HASH + importlib.util.source_hash(source)
            yield Member(f"{name}c", header + marshal.dumps(compile(source, name, "exec", dont_inherit=True)))
