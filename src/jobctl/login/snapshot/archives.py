"""Snapshots: one zip file each, since file quotas are tight, named by content, so each is stored once."""

import hashlib
import io
import os
import re
import stat
import zipfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from jobctl.core.debug_log import passing_over
from jobctl.core.store import files
from jobctl.login.snapshot import readers


class Member(NamedTuple):
    name: str
    content: bytes
    mode: int = stat.S_IFREG | 0o644


@dataclass(frozen=True)
class Archive:
    name: str
    members: list[Member]
    derive: Callable[[list[Member]], Iterable[Member]] | None = None  # more members, worked out only if needed

    @property
    def mode(self) -> int:
        return mode_of(self.name)

    def for_readers(self, mode: int, group: int) -> "Archive":
        """One that not everybody may read says so in its name, lest it be shared with somebody else's run."""
        suffix = {readers.OWNER: f"-u{os.getuid()}", readers.GROUP: f"-g{group}"}.get(mode, "")
        return replace(self, name=f"{self.name.removesuffix('.zip')}{suffix}.zip")

    def store(self, home: Path) -> None:
        path = home / "snapshots" / self.name
        with passing_over(OSError):  # `clean` spares one that is this new
            os.utime(path)
            if os.access(path, os.R_OK):
                return
        is_a_colleagues = os.access(path, os.R_OK)
        if is_a_colleagues and not _may_replace(path):
            return
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w") as archive:
            for member in [*self.members, *(self.derive(self.members) if self.derive else [])]:
                entry = zipfile.ZipInfo(member.name)
                entry.external_attr = member.mode << 16
                archive.writestr(entry, member.content, zipfile.ZIP_DEFLATED, compresslevel=1)
        files.write_bytes(path, packed.getvalue(), mode=self.mode)


def mode_of(name: str) -> int:
    found = re.search(r"-([ug])\d+\.zip$", name)
    return {"u": readers.OWNER, "g": readers.GROUP}[found[1]] if found else readers.ANYONE


def _may_replace(path: Path) -> bool:
    """With a new copy, which is as new to `clean`. It must be no harder to read."""
    umask = os.umask(0o077)
    os.umask(umask)
    is_sticky = path.parent.stat().st_mode & stat.S_ISVTX
    return os.access(path.parent, os.W_OK) and not is_sticky and not path.stat().st_mode & umask & 0o044


def of(
    kind: str, members: Iterable[Member], derive: Callable[[list[Member]], Iterable[Member]] | None = None
) -> Archive:
    ordered = sorted(members)
    digest = hashlib.sha256()
    for member in ordered:
        digest.update(repr((member.name, member.mode, len(member.content))).encode())
        digest.update(member.content)
    return Archive(f"{kind}-{digest.hexdigest()[:20]}.zip", ordered, derive)
