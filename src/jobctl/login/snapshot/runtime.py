"""The snapshot of jobctl itself, which jobs run. An upgrade then cannot break a queued job."""

import hashlib
import importlib.util
import marshal
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path

import jobctl
from jobctl.login.snapshot import archives
from jobctl.login.snapshot.archives import Archive, Member

_MAIN = Member("__main__.py", b"from jobctl.entry import main\n\nif __name__ == '__main__':\n    main()\n")
_SUFFIXES = (".py", ".json", ".j2")
_UNCHECKED_HASH = (1).to_bytes(4, "little")
# A job loads these only if its own program submits.
_LOGIN_SIDE = ("api", "cli", "login")


def snapshot() -> Archive:
    """Named by its files' sizes and dates, so that a submission need not open hundreds of them."""
    package = Path(jobctl.__file__).parent
    if package.parent.is_file():  # a rank, which runs a snapshot, is submitting
        return archives.named_by_content("jobctl", [_MAIN, *_unzipped(package.parent)], _compiled)
    paths = dict(sorted(_files_under(str(package), "jobctl")))
    stamps = []
    for name, path in paths.items():
        status = os.stat(path)
        stamps.append((name, status.st_size, status.st_mtime_ns))

    def read(_: list[Member]) -> list[Member]:
        members = [_MAIN, *(Member(name, Path(path).read_bytes()) for name, path in paths.items())]
        return [*members, *_compiled(members)]

    return Archive(f"jobctl-{hashlib.sha256(repr(stamps).encode()).hexdigest()[:20]}.zip", [], read)


def _unzipped(path: Path) -> Iterator[Member]:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if name.startswith("jobctl/") and name.endswith(_SUFFIXES)]
        yield from (Member(name, archive.read(name)) for name in names)


def _files_under(folder: str, inside: str) -> Iterator[tuple[str, str]]:
    for entry in os.scandir(folder):
        if entry.name.endswith(_SUFFIXES):
            yield f"{inside}/{entry.name}", entry.path
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _files_under(entry.path, f"{inside}/{entry.name}")


def _compiled(members: list[Member]) -> Iterator[Member]:
    """Python cannot cache bytecode in a zip file, and every rank would compile anew. Other versions ignore it."""
    for name, source, _ in members:
        if name.endswith(".py") and name.removeprefix("jobctl/").partition("/")[0] not in _LOGIN_SIDE:
            header = importlib.util.MAGIC_NUMBER + _UNCHECKED_HASH + importlib.util.source_hash(source)
            yield Member(f"{name}c", header + marshal.dumps(compile(source, name, "exec", dont_inherit=True)))
