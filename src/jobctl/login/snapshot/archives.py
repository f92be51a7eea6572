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
        members = list(self.members)
        if self.derive:
            members += self.derive(self.members)
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w") as archive:
            for member in members:
                entry = zipfile.ZipInfo(member.name)
                entry.external_attr = member.mode << 16
                archive.writestr(entry, member.content, zipfile.ZIP_DEFLATED, compresslevel=1)
        files.write_bytes(path, packed.getvalue(), mode=self.mode)


def mode_of(name: str) -> int:
    if re.search(r"-u\d+\.zip$", name):
        return readers.OWNER
    if re.search(r"-g\d+\.zip$", name):
        return readers.GROUP
    return readers.ANYONE


def _may_replace(path: Path) -> bool:
    """With a new copy, which is as new to `clean`. It must be no harder to read."""
    would_lose_readers = path.stat().st_mode & readers.current_umask() & 0o044
    is_sticky = path.parent.stat().st_mode & stat.S_ISVTX
    return os.access(path.parent, os.W_OK) and not is_sticky and not would_lose_readers


def named_by_content(
    kind: str, members: Iterable[Member], derive: Callable[[list[Member]], Iterable[Member]] | None = None
) -> Archive:
    ordered = sorted(members)
    digest = hashlib.sha256()
    for member in ordered:
        digest.update(repr((member.name, member.mode, len(member.content))).encode())
        digest.update(member.content)
    return Archive(f"{kind}-{digest.hexdigest()[:20]}.zip", ordered, derive)
