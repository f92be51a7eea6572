"""The other machine that a profile names as its `host`."""

import os
from dataclasses import dataclass
from pathlib import Path

from jobctl.core.errors import InputError
from jobctl.login.config import profiles
from jobctl.login.config.document import Node, Origin


@dataclass(frozen=True)
class Destination:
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
    said = profiles.about_host(path, "")
    if "host" not in said or _is_this_machine(said["host"]):
        return None
    folder = said.get("host_dir", "jobctl/projects").removeprefix("~/")
    return Destination(said["host"], folder, said.get("host_jobctl", "jobctl"), path)


def _profile_path(file: str | None, args: list[str], cluster: str | None) -> Path | None:
    reference = cluster or os.environ.get("JOBCTL_CLUSTER")
    origin = Origin("--cluster", Path.cwd())
    named = _cluster_in(file, args) if file and not cluster else None
    if named:
        reference = named.text or reference
        origin = named.origin
    if not reference or "${" in reference:
        return None
    project = Path(file).absolute().parent if file else Path.cwd()
    return profiles.locate(reference, origin, project)


def _cluster_in(file: str, args: list[str]) -> Node | None:
    from jobctl.login.config.load import read  # heavy, and most commands take no experiment

    return read(file, [word for word in args if word.startswith("cluster=")]).section("cluster")


def _is_this_machine(host: str) -> bool:
    name = host.rpartition("@")[2]
    return name.partition(".")[0] == os.uname().nodename.partition(".")[0]
