"""Copying a project to a cluster's login node and running jobctl there, with the user's own ssh and rsync."""

import glob
import hashlib
import itertools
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
from jobctl.login.config.written import read
from jobctl.login.snapshot import git
from jobctl.login.snapshot.code_members import SECRET_FILES
from jobctl.login.snapshot.project_files import ProjectFiles, any_of

_NEED_THE_PROFILE = ("submit", "plan", "smoke", "debug", "prefetch", "doctor", "estimate", "list", "usage", "rerun")
_MAKE_A_FILE = ("report", "export")
_MOST_FILES = 50_000
_MOST_REMOVED = 500  # at a time, since they are named on the command line
_NO_SUCH_COMMAND = 127
_SSH_FAILED = 255


def run_there(to: Destination, args: list[str], file: Path | None) -> int:
    """Runs a command of jobctl on the host, and returns its exit code. `file` is the command's experiment."""
    command = args[0]
    root = _project_root(file)
    remote_root = _remote_root(to, root)
    cwd = Path.cwd()
    if not cwd.is_relative_to(root):
        cwd = root
    remote_cwd = f"{remote_root}/{os.path.relpath(cwd, root)}"

    has_overrides = any("=" in word for word in args)
    has_own_command = "--" in args and command in ("submit", "plan", "debug")
    sends_project = bool(file) or has_own_command or "--new-code" in args or (command == "eval" and has_overrides)
    stale_files = []
    if sends_project:
        stale_files = [f"{remote_root}/{name}" for name in _send_project(to, root, remote_root, file, args)]
        args = [_as_seen_there(word, root, cwd, file) for word in args]
    elif command in _MAKE_A_FILE:
        remote_cwd = f"{remote_root}.out"
    if command in _NEED_THE_PROFILE:
        if sends_project and to.profile.is_relative_to(root):
            remote_profile = f"{remote_root}/{os.path.relpath(to.profile, root)}"
        else:
            remote_profile = _send_profile(to, f"{remote_root}.clusters")
        args = [command, f"--cluster={os.path.relpath(remote_profile, remote_cwd)}", *args[1:]]

    exit_code = _run_over_ssh(to, args, remote_cwd, stale_files)
    if command in _MAKE_A_FILE and exit_code == 0:
        _rsync(to, ["--remove-source-files", "--backup", f"{to.host}:{remote_cwd}/", "."])
        print(f"Copied from {to.host} to this folder.", file=sys.stderr)
    return exit_code


def _run_over_ssh(to: Destination, args: list[str], remote_cwd: str, stale_files: list[str]) -> int:
    steps = []
    if stale_files:
        steps.append(f"rm -f -- {shlex.join(stale_files)}")
    steps += [
        f"mkdir -p {shlex.quote(remote_cwd)}",
        f"cd {shlex.quote(remote_cwd)}",
        "export JOBCTL_ON_HOST=1",
        f"exec {to.jobctl} {shlex.join(args)} >&3",
    ]
    # A login shell, for the site's modules; but what it prints must stay out of the results.
    shell = shlex.join(["sh", "-c", 'exec bash -lc "$0" 3>&1 >&2', " && ".join(steps)])
    ssh = ["ssh"]
    if os.isatty(0) and os.isatty(1):
        ssh += ["-q", "-t"]
    exit_code = terminal.attend([*ssh, to.host, shell], os.environ)
    if exit_code == _NO_SUCH_COMMAND:
        raise JobctlError(
            f"{to.host} has no {to.jobctl}\n  install jobctl there, and give its path as host_jobctl in {to.profile}"
        )
    if exit_code == _SSH_FAILED:
        raise JobctlError(f"ssh to {to.host} failed\n  see that `ssh {to.host}` works; a job that was queued goes on")
    return exit_code


def _project_root(file: Path | None) -> Path:
    cwd = Path.cwd()
    folder = file.absolute().parent if file else cwd
    repository = git.top_level(folder)
    if repository:
        return repository
    if folder.is_relative_to(cwd) and cwd != Path.home():
        return cwd
    return folder


def _remote_root(to: Destination, root: Path) -> str:
    """The project's folder on the host, which no other machine or checkout shares."""
    name = re.sub(r"[^A-Za-z0-9_.-]", "_", root.name)
    digest = hashlib.sha256(os.fsencode(f"{os.uname().nodename}:{root}")).hexdigest()[:8]
    return f"{to.folder}/{name}-{digest}"


def _as_seen_there(word: str, root: Path, cwd: Path, file: Path | None) -> str:
    """An argument with a path into the project made relative."""
    if Path(word) == file:
        return os.path.relpath(word, cwd)
    key, equals, value = word.partition("=")
    if equals and os.path.isabs(value) and Path(value).is_relative_to(root):
        return f"{key}=./{os.path.relpath(value, cwd)}"
    return word


def _send_project(to: Destination, root: Path, remote_root: str, file: Path | None, args: list[str]) -> list[str]:
    """Copies the project, and returns the files that were sent before and are gone now.

    What jobs have written there is left alone.
    """
    names = _files_to_send(to, root, file, args)
    _send_files(to, root, remote_root, sorted(names))
    record = homes.config_dir() / "sent" / f"{to.host}-{os.path.basename(remote_root)}.json"
    gone = sorted(set(files.read_json(record) or []) - names)
    files.write_json(record, [*names, *gone[_MOST_REMOVED:]])
    return gone[:_MOST_REMOVED]


def _files_to_send(to: Destination, root: Path, file: Path | None, args: list[str]) -> set[str]:
    """The names of the files to copy, relative to the project's root."""
    excluded = []
    needed = [to.profile, root / ".git"]  # whether git ignores them or not
    if file:
        options = itertools.takewhile(lambda word: word != "--", args[1:])
        overrides = [word for word in options if re.match(r"[\w.-]+=", word) and not word.startswith("-")]
        experiment = read(file, overrides).root
        excluded = _excluded_patterns(experiment)
        needed += [file.absolute(), *_inputs_in_project(experiment, root)]

    names = set()
    for name in ProjectFiles(root, [], excluded):
        names.add(name)
        if len(names) > _MOST_FILES:
            remedy = "list what the job does not need in .gitignore"
            raise refuse(f"{root} has over {_MOST_FILES} files to copy", remedy)
    for path in needed:
        if path.is_relative_to(root):
            names.update(os.path.relpath(inner, root) for inner in _files_at(path))
    names -= {".git", ".git/config"}
    secret_file = any_of(SECRET_FILES)
    return {name for name in names if not secret_file.match(os.path.basename(name))}


def _excluded_patterns(experiment: Node) -> list[str]:
    exclude = experiment.find("code", "exclude")
    if exclude is None:
        return []
    return [str(node.value) for _, node in exclude.scalars()]


def _inputs_in_project(experiment: Node, root: Path) -> list[Path]:
    """The data and models in the project that the experiment names."""
    inputs = []
    for key_path, node in experiment.scalars():
        is_input = "data" in key_path or "model" in key_path
        if not is_input or not node.text or "${" in node.text:
            continue
        pattern = compose.absolute(node.text, Path(glob.escape(str(node.origin.folder))))
        for match in glob.glob(str(pattern), recursive=True):
            path = Path(match)
            if path.is_relative_to(root) and path != root:
                inputs.append(path)
    return inputs


def _files_at(path: Path) -> list[Path]:
    """The file itself, or all files below the folder."""
    if os.path.isfile(path):
        return [path]
    paths = []
    for folder, _, names in os.walk(path):
        paths += [Path(folder, name) for name in names]
    return paths


def _send_profile(to: Destination, remote_folder: str) -> str:
    """Copies the profile with those that it may extend, and returns its path on the host."""
    may_extend = b"extends" in to.profile.read_bytes()
    names = [
        path.name
        for path in to.profile.parent.iterdir()
        if path == to.profile or (may_extend and path.suffix in profiles.SUFFIXES)
    ]
    _send_files(to, to.profile.parent, remote_folder, names)
    return f"{remote_folder}/{to.profile.name}"


def _send_files(to: Destination, folder: Path, remote_folder: str, names: list[str]) -> None:
    making_folder = f"--rsync-path=mkdir -p {shlex.quote(remote_folder)} && rsync"
    listing = b"\0".join(os.fsencode(name) for name in names)
    _rsync(to, [making_folder, "--files-from=-", "--from0", f"{folder}/", f"{to.host}:{remote_folder}/"], listing)


def _rsync(to: Destination, args: list[str], stdin: bytes = b"") -> None:
    argv = ["rsync", "--recursive", "--links", "--perms", "--times", *args]
    try:
        process = subprocess.run(argv, input=stdin, stdout=2)
    except FileNotFoundError:
        raise JobctlError("rsync was not found on this machine\n  install it") from None
    if process.returncode:
        raise JobctlError(f"copying to or from {to.host} failed\n  see that `ssh {to.host} rsync --version` works")
