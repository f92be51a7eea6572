"""From what the caller names to a run."""

import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from jobctl.core.errors import InputError, refuse
from jobctl.core.store import groups, homes
from jobctl.core.store.groups import GroupDir
from jobctl.core.store.run import Run, current_user

Reference = str | os.PathLike[str]


def homes_to_search(cluster: str | None) -> list[Path]:
    cluster = cluster or os.environ.get("JOBCTL_CLUSTER")
    if not cluster or os.environ.get("JOBCTL_HOME"):
        return homes.known_homes()
    from jobctl.login.config import profiles  # PyYAML is slow to import

    return homes.known_homes(profiles.home_of(cluster))


def locate(run: Reference | None, cluster: str | None) -> Run:
    try:
        return homes.find(homes_to_search(cluster), None if run is None else os.fspath(run))
    except InputError:
        group = find_group(run, cluster)
        if group is None:
            raise
        remedy = f"name one of them; `jobctl status {group.id}` lists them"
        raise refuse(f"{run} is a {group.identity.kind} of several runs", remedy) from None


def find_group(name: Reference | None, cluster: str | None) -> GroupDir | None:
    """The sweep or pipeline of this id, or the newest of this name unless a newer run has it."""
    searched = homes_to_search(cluster)
    if not name:
        return None
    named = [group for group in groups.newest_first(searched) if name in (group.id, group.identity.name)]
    if not named:
        return None
    own = [group for group in named if group.identity.user == current_user()]
    group = (own or named)[0]
    if group.id == name:
        return group
    for run in itertools.takewhile(lambda run: run.id > group.id, homes.newest_first(searched)):
        if run.identity.name == name and run.group_id != group.id:
            return None
    return group


def locate_all(names: Reference | Sequence[Reference], cluster: str | None) -> list[Run]:
    """The runs named, and those of each sweep or pipeline that is named."""
    if isinstance(names, str | os.PathLike):
        names = [names]
    runs = []
    for name in names:
        group = find_group(name, cluster)
        if group:
            runs += group.runs()
        else:
            runs.append(locate(name, cluster))
    return runs


def distinct(runs: Iterable[Run]) -> list[Run]:
    return list({run.dir: run for run in runs}.values())


def locate_own(reference: Reference | None, cluster: str | None) -> Run:
    return require_own(locate(reference, cluster))


def require_own(run: Run) -> Run:
    if run.identity.user != current_user():
        raise refuse(f"{run.id} belongs to {run.identity.user}", "only its owner can change it")
    return run


def path_or_none(file: Reference | None) -> str | None:
    if file is None:
        return None
    return os.fspath(file)
