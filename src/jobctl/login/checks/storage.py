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
    profile, own = loaded.profile_findings, loaded.findings
    named_by = (
        "JOBCTL_HOME" if os.environ.get("JOBCTL_HOME") else profile.where(("home",)) if loaded.profile.home else ""
    )
    large = [file.path for file in spec.data_files() if not file.snapshot][:1]
    needed = [
        (str(home), named_by, "the run's folder", "set JOBCTL_HOME, or home in the profile, to a shared folder"),
        (loaded.profile.scratch, profile.where(("scratch",)), "scratch", "set scratch to a shared file system"),
        (spec.model.get("name"), own.where(("model", "name")), "the model", "move it to a shared file system"),
        *((path, own.where(("data",)), "the data file", "move it to a shared file system") for path in large),
        (sys.executable, "", "jobctl's own Python", "install jobctl on a shared file system"),
    ]
    table = mounts.read_table()
    for path, where, what, remedy in needed:
        if path and os.path.isabs(path) and is_private(os.path.realpath(path), table):
            own.problems.append(
                Problem(where, f"{what}, {path}, is on this machine's own disk, which the nodes cannot see", remedy)
            )


def is_private(path: str, table: str) -> bool:
    kind = mounts.file_system_of(path, table)
    return kind in mounts.IN_MEMORY or (kind in _ON_A_DISK and f"{path}/".startswith(_TEMPORARY))


def check_room(loaded: LoadedExperiment, home: Path, needed_gib: float, checkpoint_gib: float) -> None:
    """Free space is the file system's, so a quota may still leave less."""
    folder = Path(loaded.profile.scratch or home)
    free_gib = shutil.disk_usage(next(each for each in (folder, *folder.parents) if os.path.exists(each))).free / 2**30
    if free_gib < needed_gib:
        cause = f"the checkpoints need about {needed_gib:,.0f} GiB, and {folder} has {free_gib:,.0f} GiB free"
        remedy = "set scratch in the profile to a larger file system"
        if free_gib > 3 * checkpoint_gib:
            remedy = f"set training.save_total_limit: {max(1, int(free_gib / checkpoint_gib) - 3)}, or {remedy}"
        loaded.findings.add(("training", "save_steps"), cause, remedy)
