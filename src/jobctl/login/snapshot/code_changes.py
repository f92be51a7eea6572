"""How the project has changed since a snapshot, leaving aside what jobs wrote and what no job reads."""

import zipfile
import zlib
from pathlib import Path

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
    try:
        with zipfile.ZipFile(home / "snapshots" / str(code.snapshot)) as archive:
            before = {
                entry.filename: entry.CRC
                for entry in archive.infolist()
                if not copies.is_signal(entry.filename, entry.file_size)
            }
    except (OSError, zipfile.BadZipFile):
        before = {}
    members = [member for member in now.members if not copies.is_signal(member.name, len(member.content))]
    after = {member.name: zlib.crc32(member.content) for member in members}
    changed = {name for name in before if before[name] != after.get(name)}
    changed |= {name for name in after.keys() - before.keys() if is_code(name)}
    paths = {name: f"{code.root}/{name}" for name in changed if not name.endswith(_PROSE)}
    return sorted(name for name, path in paths.items() if path not in passed_over and not copies.is_output(home, path))


def described(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more
