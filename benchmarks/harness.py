"""What the benchmarks share: the test cluster, a scratch project, and whole-process measurements."""

import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

REPOSITORY = Path(__file__).resolve().parent.parent
JOBCTL = str(Path(sys.executable).with_name("jobctl"))
sys.path.append(str(REPOSITORY / "tests"))

from sandbox import Sandbox  # noqa: E402


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_mb: float


@contextlib.contextmanager
def workplace() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="jobctl-benchmark-") as folder:
        project = Path(folder, "project")
        project.mkdir()
        os.environ |= {
            "JOBCTL_HOME": f"{folder}/home",
            "JOBCTL_CLUSTER": str(REPOSITORY / "jobs/clusters/cpu.yaml"),
            "SLURM_CONF": Sandbox.conf,
            "HF_HOME": f"{folder}/hf",
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        with contextlib.chdir(project):
            yield project


def copy_example_project() -> None:
    """Fills the current folder with jobs/ and its tiny model."""
    shutil.copytree(REPOSITORY / "jobs", ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("tiny-model"))
    make_tiny_model("tiny-model")


def make_tiny_model(folder: str) -> None:
    subprocess.run([sys.executable, REPOSITORY / "jobs/make_tiny_model.py", folder], check=True, capture_output=True)


def is_queued(slurm: Sandbox, job_id: str) -> bool:
    """Whether the job still waits or runs."""
    return job_id in slurm("squeue", "-h", "-o", "%i").split()


def measure(command: list[str]) -> Cost:
    began = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed")
    return Cost(time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000)


def median_cost(costs: list[Cost]) -> Cost:
    """The median times, and the highest peak."""
    return Cost(
        wall_s=statistics.median(cost.wall_s for cost in costs),
        cpu_s=statistics.median(cost.cpu_s for cost in costs),
        peak_mb=max(cost.peak_mb for cost in costs),
    )


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"
