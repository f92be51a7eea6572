"""Writing a cluster's profile, and a first experiment."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from jobctl.api.locating import Reference
from jobctl.core.backends import layout as layouts
from jobctl.core.errors import SchedulerError, refuse
from jobctl.core.store import files
from jobctl.core.store.run import current_user
from jobctl.login.setup import first_files


@dataclass(frozen=True)
class Initialised:
    cluster: str
    written: list[str]
    kept: list[str]  # files that were there already


def init(folder: Reference = ".", *, name: str | None = None) -> Initialised:
    """Writes a profile for this cluster and a first experiment. It never replaces a file."""
    if name is not None and not re.fullmatch(r"\w[\w.-]*", name):
        raise refuse(f"{name!r} cannot name a profile", "use letters, digits, - and _")
    try:
        layout = layouts.fetch(current_user())
        name = name or layouts.setting("ClusterName") or "cluster"
    except SchedulerError as error:
        raise SchedulerError(f"{error}\n  run `jobctl init` on the cluster's login node") from None
    if not layout.partitions:
        raise SchedulerError("SLURM shows you no partition\n  ask the site for access")
    texts = {f"clusters/{name}.yaml": first_files.profile(name, layout), **first_files.first_experiment(name, layout)}
    kept = [path for path in texts if os.path.lexists(Path(folder, path))]
    written = [path for path in texts if path not in kept]
    for path in written:
        files.write_text(Path(folder, path), texts[path])
    return Initialised(name, written, kept)
