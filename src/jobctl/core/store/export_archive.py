"""An exported run: a zip file laid out as a home with one run in it.

runs/ID/ is the record, and snapshots/ its code and small data. export.json says where under inputs/ the files
lie that a run reads in place, if they were packed. MODEL_CARD.md and model/ are for people.
"""

import contextlib
import dataclasses
import os
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from jobctl.core.errors import Damaged, InputError, refuse
from jobctl.core.store import facts, files
from jobctl.core.store.run import Run

MANIFEST = "export.json"
CARD = "MODEL_CARD.md"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Source:
    """A run to repeat or compare, in a home or in an archive."""

    run: Run
    archive: zipfile.ZipFile | None = None
    packed: dict[str, str] = field(default_factory=dict)  # an input's key → its folder in the archive

    def unpack(self, key: str, target: Path) -> Path:
        assert self.archive is not None
        _extract(self.archive, (f"{self.packed[key]}/",), target)
        return target / self.packed[key]


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Source]:
    """Only the record and the snapshots are unpacked, into a temporary folder."""
    try:
        archive = zipfile.ZipFile(path)
    except zipfile.BadZipFile:
        raise _not_an_export(path) from None
    with archive, tempfile.TemporaryDirectory(prefix="jobctl-") as temporary:
        folder = Path(temporary)
        for name in archive.namelist():
            if name and not stays_inside(name.removesuffix("/")):
                raise _damaged(archive, f"{name!r} points outside it")
        _extract(archive, (MANIFEST, "runs/", "snapshots/"), folder)
        yield _read(archive, folder)


def stays_inside(name: str) -> bool:
    if os.path.isabs(name):
        return False
    return all(part not in ("", ".", "..") for part in name.split("/"))


def _read(archive: zipfile.ZipFile, folder: Path) -> Source:
    manifest = files.read_json(folder / MANIFEST)
    ids = files.names_in(folder / "runs")
    if not isinstance(manifest, dict) or len(ids) != 1:
        raise _not_an_export(archive.filename)
    try:
        if manifest["format"] > FORMAT_VERSION:
            raise refuse(f"{archive.filename} was written by a newer jobctl", "upgrade jobctl")
        run = Run.open(folder / "runs" / ids[0])
        run = Run(run.dir, dataclasses.replace(run.identity, scratch=None))  # which was the other cluster's
        facts.read(run)
        packed = {key: name for key, name in manifest["packed"].items() if stays_inside(name)}
    except (LookupError, TypeError, AttributeError, Damaged):
        raise _damaged(archive, "its record is not whole") from None
    return Source(run, archive, packed)


def _extract(archive: zipfile.ZipFile, starts: tuple[str, ...], target: Path) -> None:
    """zipfile makes no links, so nothing can be written through one."""
    try:
        archive.extractall(target, [name for name in archive.namelist() if name.startswith(starts)])
    except (zipfile.BadZipFile, zlib.error) as error:
        raise _damaged(archive, str(error)) from None


def _damaged(archive: zipfile.ZipFile, flaw: str) -> InputError:
    return refuse(f"{archive.filename} is damaged: {flaw}", "copy it again, or export the run again")


def _not_an_export(path: object) -> InputError:
    remedy = "name a run, or a file that `jobctl export` wrote; if it is one, copy it again"
    return refuse(f"{path} is not an exported run, or was cut short", remedy)
