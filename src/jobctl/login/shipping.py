"""Copying a project to a cluster's login node and running jobctl there, with the user's own ssh and rsync."""

import glob
import hashlib
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from jobctl.core.backends import terminal
from jobctl.core.errors import JobctlError, refuse
from jobctl.core.store import files, homes
from jobctl.login.config import compose, profiles
from jobctl.login.config.document import Node
from jobctl.login.config.hosts import Destination
from jobctl.login.config.load import read
from jobctl.login.snapshot import git
from jobctl.login.snapshot.code_members import SECRET_FILES
from jobctl.login.snapshot.project_files import ProjectFiles, any_of

_NEED_THE_PROFILE = ("submit", "plan", "smoke", "debug", "prefetch", "doctor", "estimate", "list", "usage", "rerun")
_MAKE_A_FILE = ("report", "export")
_MOST_FILES = 50_000
_MOST_REMOVED = 500  # at a time, since they are named on the command line
_NO_SUCH_COMMAND, _SSH_FAILED = 127, 255


def run_there(to: Destination, args: list[str], file: Path | None) -> int:
    command, root = args[0], _root(file)
    whose = hashlib.sha256(os.fsencode(f"{os.uname().nodename}:{root}")).hexdigest()[:8]
    there = f"{to.folder}/{re.sub(r'[^A-Za-z0-9_.-]', '_', root.name)}-{whose}"
    here = Path.cwd() if Path.cwd().is_relative_to(root) else root
    folder, gone = f"{there}/{os.path.relpath(here, root)}", list[str]()
    with_code = file or "--new-code" in args or (command == "eval" and any("=" in word for word in args))
    if with_code:
        gone = _send_project(to, root, there, file, args)
        args = [_as_seen_there(word, root, here, is_file=file is not None and Path(word) == file) for word in args]
    elif command in _MAKE_A_FILE:
        folder = f"{there}.out"
    if command in _NEED_THE_PROFILE:
        args = [
            command,
            f"--cluster={os.path.relpath(_send_profile(to, root if with_code else None, there), folder)}",
            *args[1:],
        ]
    steps = [f"rm -f -- {shlex.join(f'{there}/{name}' for name in gone)}"] if gone else []
    steps += [f"mkdir -p {shlex.quote(folder)}", f"cd {shlex.quote(folder)}"]
    # A login shell, for the site's modules; but what it prints must stay out of the results.
    line = " && ".join([*steps, f"export JOBCTL_ON_HOST=1 && exec {to.jobctl} {shlex.join(args)} >&3"])
    shell = shlex.join(["sh", "-c", 'exec bash -lc "$0" 3>&1 >&2', line])
    code = terminal.attend(
        ["ssh", *(["-q", "-t"] if os.isatty(0) and os.isatty(1) else []), to.host, shell], os.environ
    )
    if code == _NO_SUCH_COMMAND:
        raise JobctlError(
            f"{to.host} has no {to.jobctl}\n  install jobctl there, and give its path as host_jobctl in {to.profile}"
        )
    if code == _SSH_FAILED:
        raise JobctlError(f"ssh to {to.host} failed\n  see that `ssh {to.host}` works; a job that was queued goes on")
    if command in _MAKE_A_FILE and code == 0:
        _rsync(to, ["--remove-source-files", "--backup", f"{to.host}:{folder}/", "."])
        print(f"Copied from {to.host} to this folder.", file=sys.stderr)
    return code


def _root(file: Path | None) -> Path:
    folder = file.absolute().parent if file else Path.cwd()
    return git.top_level(folder) or (
        Path.cwd() if folder.is_relative_to(Path.cwd()) and Path.cwd() != Path.home() else folder
    )


def _as_seen_there(word: str, root: Path, here: Path, *, is_file: bool) -> str:
    if is_file:
        return os.path.relpath(word, here)
    key, equals, value = word.partition("=")
    is_ours = equals and os.path.isabs(value) and Path(value).is_relative_to(root)
    return f"{key}=./{os.path.relpath(value, here)}" if is_ours else word


def _send_project(to: Destination, root: Path, there: str, file: Path | None, args: list[str]) -> list[str]:
    """Returns the files that were sent before and are gone now. What jobs have written there is left alone."""
    written = (
        read(file, [word for word in args[1:] if re.match(r"[\w.-]+=", word) and word[0] != "-"]).root if file else None
    )
    excluded = written.find("code", "exclude") if written else None
    secret, names = any_of(SECRET_FILES), set()
    for name in ProjectFiles(root, [], [str(each.value) for _, each in excluded.scalars()] if excluded else []):
        names.add(name)
        if len(names) > _MOST_FILES:
            raise refuse(
                f"{root} has over {_MOST_FILES} files to copy", "list what the job does not need in .gitignore"
            )
    named = [*_named_in(written, root), *map(str, [to.profile, root / ".git", *([file.absolute()] if file else [])])]
    for path in (each for each in named if Path(each).is_relative_to(root)):  # ignored by git or not
        inside = (os.path.join(folder, name) for folder, _, found in os.walk(path) for name in found)
        names.update(os.path.relpath(each, root) for each in ([path] if os.path.isfile(path) else inside))
    names = {name for name in names if not secret.match(os.path.basename(name)) and name not in (".git", ".git/config")}
    _rsync(to, [*_making(there), "--files-from=-", "--from0", f"{root}/", f"{to.host}:{there}/"], sorted(names))
    record = homes.config_dir() / "sent" / f"{to.host}-{os.path.basename(there)}.json"
    gone = sorted(set(files.read_json(record) or []) - names)
    files.write_json(record, [*names, *gone[_MOST_REMOVED:]])
    return gone[:_MOST_REMOVED]


def _named_in(written: Node | None, root: Path) -> list[str]:
    """The data and models in the project that the experiment names."""
    found = []
    for path, node in written.scalars() if written else ():
        if node.text and {"data", "model"} & set(map(str, path)) and "${" not in node.text:
            matches = glob.glob(
                str(compose.absolute(node.text, Path(glob.escape(str(node.origin.folder))))), recursive=True
            )
            found += [each for each in matches if Path(each).is_relative_to(root) and Path(each) != root]
    return found


def _send_profile(to: Destination, sent: Path | None, there: str) -> str:
    """Its path there. One from outside the project goes beside it, with those that it may extend."""
    if sent and to.profile.is_relative_to(sent):
        return f"{there}/{os.path.relpath(to.profile, sent)}"
    extends = b"extends" in to.profile.read_bytes()
    names = [
        each.name
        for each in to.profile.parent.iterdir()
        if each == to.profile or (extends and each.suffix in profiles.SUFFIXES)
    ]
    target = f"{there}.clusters"
    _rsync(to, [*_making(target), "--files-from=-", "--from0", f"{to.profile.parent}/", f"{to.host}:{target}/"], names)
    return f"{target}/{to.profile.name}"


def _making(folder: str) -> list[str]:
    return [f"--rsync-path=mkdir -p {shlex.quote(folder)} && rsync"]


def _rsync(to: Destination, args: list[str], names: list[str] | None = None) -> None:
    listing = b"\0".join(map(os.fsencode, names or []))
    try:
        done = subprocess.run(["rsync", "--recursive", "--links", "--perms", "--times", *args], input=listing, stdout=2)
    except FileNotFoundError:
        raise JobctlError("rsync was not found on this machine\n  install it") from None
    if done.returncode:
        raise JobctlError(f"copying to or from {to.host} failed\n  see that `ssh {to.host} rsync --version` works")
