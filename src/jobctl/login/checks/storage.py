"""The folders that a job needs: whether the nodes can see them, and whether the checkpoints have room."""

import os
import shutil
import sys
from pathlib import Path

from jobctl.core import mounts
from jobctl.core.errors import Problem
from jobctl.core.store.spec import JobSpec
from jobctl.login.config.load import LoadedExperiment

_ON_A_DISK = ("ext2", "ext3", "ext4", "xfs", "btrfs", "overlay")
_TEMPORARY = ("/tmp/", "/var/tmp/", "/dev/shm/", "/run/")


def check_visible(loaded: LoadedExperiment, spec: JobSpec, home: Path) -> None:
    """Call only if the nodes are other machines. Any other local disk may well be exported to them."""
    table = mounts.read_table()

    def check(what: str, path: str | None, where: str, remedy: str) -> None:
        if path and os.path.isabs(path) and is_private(os.path.realpath(path), table):
            cause = f"{what}, {path}, is on this machine's own disk, which the nodes cannot see"
            loaded.findings.problems.append(Problem(where, cause, remedy))

    in_profile = loaded.profile_findings.where
    in_experiment = loaded.findings.where
    move_it = "move it to a shared file system"
    first_large_file = next((file.path for file in spec.data_files() if not file.snapshot), None)
    set_home = "set JOBCTL_HOME, or home in the profile, to a shared folder"
    check("the run's folder", str(home), _where_home_is_set(loaded), set_home)
    check("scratch", loaded.profile.scratch, in_profile(("scratch",)), "set scratch to a shared file system")
    check("the model", spec.model.get("name"), in_experiment(("model", "name")), move_it)
    check("the data file", first_large_file, in_experiment(("data",)), move_it)
    check("jobctl's own Python", sys.executable, "", "install jobctl on a shared file system")


def _where_home_is_set(loaded: LoadedExperiment) -> str:
    if os.environ.get("JOBCTL_HOME"):
        return "JOBCTL_HOME"
    if loaded.profile.home:
        return loaded.profile_findings.where(("home",))
    return ""


def is_private(path: str, table: str) -> bool:
    kind = mounts.file_system_of(path, table)
    return kind in mounts.IN_MEMORY or (kind in _ON_A_DISK and f"{path}/".startswith(_TEMPORARY))


def check_room(loaded: LoadedExperiment, home: Path, needed_gib: float, checkpoint_gib: float) -> None:
    """Free space is the file system's, so a quota may still leave less."""
    folder = Path(loaded.profile.scratch or home)
    existing = next(above for above in (folder, *folder.parents) if os.path.exists(above))
    free_gib = shutil.disk_usage(existing).free / 2**30
    if free_gib < needed_gib:
        cause = f"the checkpoints need about {needed_gib:,.0f} GiB, and {folder} has {free_gib:,.0f} GiB free"
        remedy = "set scratch in the profile to a larger file system"
        if free_gib > 3 * checkpoint_gib:
            remedy = f"set training.save_total_limit: {max(1, int(free_gib / checkpoint_gib) - 3)}, or {remedy}"
        loaded.findings.add(("training", "save_steps"), cause, remedy)
