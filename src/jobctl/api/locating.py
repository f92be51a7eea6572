"""From what the caller names to a run."""

import os
from pathlib import Path

from jobctl.errors import refuse
from jobctl.runs import homes
from jobctl.runs.run import Run, current_user

Reference = str | os.PathLike[str]


def homes_to_search(cluster: str | None) -> list[Path]:
    cluster = cluster or os.environ.get("JOBCTL_CLUSTER")
    if not cluster or os.environ.get("JOBCTL_HOME"):
        return homes.known_homes()
    from jobctl.experiment import profiles

    return homes.known_homes(profiles.home_of(cluster))


def locate(run: Reference | None, cluster: str | None) -> Run:
    return homes.find(homes_to_search(cluster), None if run is None else os.fspath(run))


def locate_own(run: Reference | None, cluster: str | None) -> Run:
    found = locate(run, cluster)
    if found.identity.user != current_user():
        raise refuse(f"{found.id} belongs to {found.identity.user}", "only its owner can change it")
    return found
