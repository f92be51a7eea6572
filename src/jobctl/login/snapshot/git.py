"""What git knows of the user's code. Without git, or outside a repository, the answers are empty."""

import os
import subprocess
from pathlib import Path

from jobctl.core.store.files import Json


def top_level(folder: Path) -> Path | None:
    # The way up, not the resolved path: `folder` may be reached through a link.
    up = _git(folder, "rev-parse", "--show-cdup", "--show-toplevel")
    if up is None:
        return None
    way, real = os.fsdecode(up).removesuffix("\n").split("\n", 1)
    top = Path(os.path.normpath(folder / way))
    if os.path.samefile(top, real):
        return top
    return Path(real)


def listed_files(folder: Path) -> list[str] | None:
    """Tracked files, and untracked ones that are not ignored. A submodule is one entry."""
    listing = _git(folder, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    if listing is None:
        return None
    return [name for name in dict.fromkeys(os.fsdecode(listing).split("\0")) if name]


def state(folder: Path, patterns: tuple[str, ...], names: list[str]) -> tuple[Json | None, bytes]:
    """The commit, and the uncommitted changes to tracked files other than those of these patterns and names."""
    status = _git(folder, "status", "--porcelain=v2", "--branch", "--untracked-files=normal", ".")
    if status is None:
        return None, b""
    lines = status.decode(errors="replace").splitlines()
    headers = dict(line[2:].split(" ", 1) for line in lines if line.startswith("# "))
    commit = None if headers["branch.oid"] == "(initial)" else headers["branch.oid"]
    diff = None
    has_tracked_changes = any(line[0] in "12u" for line in lines)  # changed, renamed or unmerged
    if commit and has_tracked_changes:
        excluded = [f":(exclude,glob)**/{pattern}" for pattern in patterns]
        excluded += [f":(exclude,literal){name}" for name in names]
        diff = _git(folder, "diff", "--no-color", "--no-ext-diff", "--no-textconv", "HEAD", "--", ".", *excluded)
    dirty = any(not line.startswith("#") for line in lines)
    return {"commit": commit, "branch": headers["branch.head"], "dirty": dirty}, diff or b""


def _git(folder: Path, *arguments: str) -> bytes | None:
    try:
        done = subprocess.run(["git", "--no-optional-locks", "-C", folder, *arguments], capture_output=True)
    except FileNotFoundError:
        return None
    return done.stdout if done.returncode == 0 else None
