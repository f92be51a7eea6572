"""From what the caller names to a run."""

import itertools
import os
from pathlib import Path

from jobctl.core.errors import InputError, refuse
from jobctl.core.store import groups, homes
from jobctl.core.store.groups import Campaign
from jobctl.core.store.run import Run, current_user

Reference = str | os.PathLike[str]


def homes_to_search(cluster: str | None) -> list[Path]:
    cluster = cluster or os.environ.get("JOBCTL_CLUSTER")
    if not cluster or os.environ.get("JOBCTL_HOME"):
        return homes.known_homes()
    from jobctl.login.config import profiles

    return homes.known_homes(profiles.home_of(cluster))


def locate(run: Reference | None, cluster: str | None) -> Run:
    try:
        return homes.find(homes_to_search(cluster), None if run is None else os.fspath(run))
    except InputError:
        if group := find_group(run, cluster):
            remedy = f"name one of them; `jobctl status {group.id}` lists them"
            raise refuse(f"{run} is a {group.identity.kind} of several runs", remedy) from None
        raise


def find_group(name: Reference | None, cluster: str | None) -> Campaign | None:
    """The sweep or pipeline of this id, or the newest of this name unless a newer run has it."""
    searched, user = homes_to_search(cluster), current_user()
    found = [each for each in groups.newest_first(searched) if name in (each.id, each.identity.name)] if name else []
    group = next((each for each in found if each.identity.user == user), next(iter(found), None))
    if group and group.id != name:
        newer = itertools.takewhile(lambda run: run.id > group.id, homes.newest_first(searched))
        return None if any(run.identity.name == name and run.group_id != group.id for run in newer) else group
    return group


def locate_all(name: Reference | None, cluster: str | None) -> list[Run]:
    """A run, or those of a sweep or pipeline."""
    group = find_group(name, cluster)
    return group.runs() if group else [locate(name, cluster)]


def locate_own(run: Reference | None, cluster: str | None) -> Run:
    found = locate(run, cluster)
    if found.identity.user != current_user():
        raise refuse(f"{found.id} belongs to {found.identity.user}", "only its owner can change it")
    return found
