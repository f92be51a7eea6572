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
from jobctl.core.store.run import Run
from jobctl.core.store.spec import JobSpec
from jobctl.ranks.starter.place import Place

ACCELERATE_CONFIG = "accelerate.json"


@contextlib.contextmanager
def unpacked(run: Run, spec: JobSpec, place: Place) -> Iterator[Path]:
    disk = os.environ.get("JOBCTL_LOCAL_DIR") or _default_disk(run)
    folder = Path(disk, f"jobctl-{os.environ['JOBCTL_START_ID']}-{place.node_number}")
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
        if len(list(folder.glob("left-*"))) == place.node_ranks:
            shutil.rmtree(folder, ignore_errors=True)


def is_in_memory(folder: str) -> bool:
    """What is written there would count against the job's memory."""
    return mounts.file_system_of(os.path.realpath(folder), mounts.read_table()) in mounts.IN_MEMORY


def _default_disk(run: Run) -> str:
    usable = (each for each in (tempfile.gettempdir(), "/var/tmp") if os.access(each, os.W_OK))
    return next((each for each in usable if not is_in_memory(each)), str(run.storage / "tmp"))


def _fill(folder: Path, run: Run, spec: JobSpec) -> None:
    (folder / "tmp").mkdir(exist_ok=True)
    # A copy, since the real path may hold a ":", which PYTHONPATH cannot.
    shutil.copyfile(run.snapshot(spec.runtime), folder / "jobctl.zip")
    for name in {file.snapshot for file in spec.data_files() if file.snapshot}:
        with zipfile.ZipFile(run.snapshot(name)) as archive:
            archive.extractall(folder / "data")
    if spec.accelerate:
        files.write_json(folder / ACCELERATE_CONFIG, spec.accelerate)
