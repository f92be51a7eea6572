"""A folder on the node's own disk, for the snapshots and caches. The first rank there fills it."""

import contextlib
import os
import shutil
import tempfile
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path

from jobctl.core import mounts
from jobctl.core.debug_log import passing_over
from jobctl.core.store import files
from jobctl.core.store.rank_variables import RankVariables
from jobctl.core.store.run import Run
from jobctl.core.store.spec import JobSpec
from jobctl.ranks.starter.place import Place

ACCELERATE_CONFIG = "accelerate.json"


@contextlib.contextmanager
def unpacked(variables: RankVariables, run: Run, spec: JobSpec, place: Place) -> Iterator[Path]:
    """The node's folder, once it is filled. The last rank to leave the block removes it."""
    disk = variables.local_dir or _default_disk(run)
    if spec.batch and not variables.is_evaluation:  # whose own srun reaches the other nodes, with no rank starter
        disk = str(run.temporary_dir)
    folder = Path(disk, f"jobctl-{variables.start_id}-{place.node_number}")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        if place.on_node == 0:
            _fill(folder, run, spec)
            (folder / "ready").touch()
        while not (folder / "ready").exists():
            if (folder / "left-0").exists():
                raise SystemExit("jobctl: the first rank on this node could not unpack the snapshot")
            time.sleep(0.02)
        yield folder
    finally:
        with passing_over(OSError):
            (folder / f"left-{place.on_node}").touch()
        have_all_left = len(list(folder.glob("left-*"))) == place.node_ranks
        if have_all_left:
            shutil.rmtree(folder, ignore_errors=True)


def is_in_memory(folder: str) -> bool:
    """Whether files in the folder would count against the job's memory."""
    return mounts.file_system_of(os.path.realpath(folder), mounts.read_table()) in mounts.IN_MEMORY


def _default_disk(run: Run) -> str:
    for folder in (tempfile.gettempdir(), "/var/tmp"):
        if os.access(folder, os.W_OK) and not is_in_memory(folder):
            return folder
    return str(run.temporary_dir)


def _fill(folder: Path, run: Run, spec: JobSpec) -> None:
    (folder / "tmp").mkdir(exist_ok=True)
    # A copy, since the real path may hold a ":", which PYTHONPATH cannot.
    shutil.copyfile(run.snapshot(spec.runtime), folder / "jobctl.zip")
    data_snapshots = {file.snapshot for file in spec.data_files() if file.snapshot}
    for name in data_snapshots:
        with zipfile.ZipFile(run.snapshot(name)) as archive:
            archive.extractall(folder / "data")
    if spec.accelerate:
        files.write_json(folder / ACCELERATE_CONFIG, spec.accelerate)
