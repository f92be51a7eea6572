"""The other machine that a profile names as its `host`."""

import os
from pathlib import Path
from typing import NamedTuple

from jobctl.core.errors import InputError
from jobctl.login.config import profiles, written
from jobctl.login.config.document import Origin


class Destination(NamedTuple):
    host: str
    folder: str  # for projects, from the home there
    jobctl: str
    profile: Path


def destination(file: str | None, args: list[str], cluster: str | None) -> Destination | None:
    """None if the profile names no other machine. Mistakes are left to the command, which reports them all."""
    try:
        path = _profile_path(file, args, cluster)
    except InputError:
        return None
    if path is None:
        return None
    keys = profiles.host_keys(path)
    if "host" not in keys or _is_this_machine(keys["host"]):
        return None
    folder = keys.get("host_dir", "jobctl/projects").removeprefix("~/")
    return Destination(keys["host"], folder, keys.get("host_jobctl", "jobctl"), path)


def _profile_path(file: str | None, args: list[str], cluster: str | None) -> Path | None:
    reference = cluster or os.environ.get("JOBCTL_CLUSTER")
    origin = Origin("--cluster", Path.cwd())
    project = Path.cwd()
    if file:
        project = Path(file).absolute().parent
    if file and not cluster:
        overrides = [word for word in args if word.startswith("cluster=")]
        named = written.read(file, overrides).section("cluster")
        if named:
            reference = named.text or reference
            origin = named.origin
    if not reference or "${" in reference:
        return None
    return profiles.locate(reference, origin, project)


def _is_this_machine(host: str) -> bool:
    name = host.rpartition("@")[2]
    return name.partition(".")[0] == os.uname().nodename.partition(".")[0]
