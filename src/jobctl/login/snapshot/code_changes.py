"""How the project has changed since a snapshot, leaving aside what jobs wrote and what no job reads."""

import zipfile
import zlib
from pathlib import Path

from jobctl.core.debug_log import passing_over
from jobctl.core.project import copies
from jobctl.core.store.spec import Code
from jobctl.login.snapshot.archives import Archive
from jobctl.login.snapshot.code_members import is_code

_PROSE = (".md", ".rst", ".gitignore")
_MOST_NAMED = 3


def since(code: Code, home: Path, now: Archive, passed_over: set[str]) -> list[str]:
    """The names of the files. `passed_over` are paths, such as the experiment's, whose changes count elsewhere."""
    if code.snapshot in (None, now.name):
        return []
    before = _checksums_in(home / "snapshots" / str(code.snapshot))
    members = [member for member in now.members if not copies.is_signal(member.name, len(member.content))]
    after = {member.name: zlib.crc32(member.content) for member in members}
    changed = {name for name in before if before[name] != after.get(name)}
    changed |= {name for name in after.keys() - before.keys() if is_code(name)}

    def counts(name: str) -> bool:
        path = f"{code.root}/{name}"
        return not (name.endswith(_PROSE) or path in passed_over or copies.is_output(home, path))

    return sorted(filter(counts, changed))


def _checksums_in(snapshot: Path) -> dict[str, int]:
    with passing_over(OSError, zipfile.BadZipFile), zipfile.ZipFile(snapshot) as archive:
        entries = [entry for entry in archive.infolist() if not copies.is_signal(entry.filename, entry.file_size)]
        return {entry.filename: entry.CRC for entry in entries}
    return {}


def described(names: list[str]) -> str:
    text = ", ".join(names[:_MOST_NAMED])
    if len(names) > _MOST_NAMED:
        text += f" and {len(names) - _MOST_NAMED} more"
    return text
