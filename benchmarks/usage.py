"""`usage` over 1,000 and 10,000 finished runs, as whole processes. Each is a copy of a real run's record."""

import compileall
import json
import math
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from harness import JOBCTL, REPOSITORY, Cost, Sandbox, measure, median_cost, verdict, workplace

REAL = REPOSITORY / "tests/core/store/format-1/my3687rjuwl"  # a training job and two evaluation jobs
REAL_GPU_HOURS = (2 * 17 + 8 + 6) / 3600
SIZES = (1_000, 10_000)
ROUNDS = 5
MOST_S = 2
MOST_MB = 150
MOST_RATIO = 10
FORMS = {"table": [], "--json": ["--json"], "--csv": ["--csv"], "--by month": ["--by", "month"]}
COUNT_OPENED = """
import os, sys, jobctl
home, opened = os.environ["JOBCTL_HOME"], []
sys.addaudithook(lambda event, args: event in ("open", "os.listdir", "os.scandir") and opened.append(str(args[0])))
jobctl.usage()
print(sum(path.startswith(home) for path in opened))
"""


def add_runs(home: Path, numbers: range) -> None:
    """Adds copies of the real run, which ended an hour ago."""
    record = {path.relative_to(REAL): path.read_bytes() for path in REAL.rglob("*") if path.is_file()}
    # Of the files that usage has no call to open, there is no need for 10,000 copies.
    record = {path: content for path, content in record.items() if path.suffix in (".json", ".jsonl")}
    folders = sorted({path.parent for path in record})
    ended_at = time.time() - 3600
    for number in numbers:
        run = home / "runs" / f"my{number:09}"
        for folder in folders:
            (run / folder).mkdir(parents=True, exist_ok=True)
        for path, content in record.items():
            (run / path).write_bytes(content.replace(REAL.name.encode(), run.name.encode()))
        for folder in ("jobs", "launches"):
            os.utime(run / folder, (ended_at, ended_at))


def describe(cost: Cost) -> str:
    return f"{cost.wall_s:.2f} s ({cost.cpu_s:.2f} s of CPU), {cost.peak_mb:.0f} MB"


def count_opened() -> int:
    return int(subprocess.check_output([sys.executable, "-c", COUNT_OPENED]))


def without_index(home: Path, size: int) -> bool:
    shutil.rmtree(home / "cache", ignore_errors=True)
    opened_without_index = count_opened()
    shutil.rmtree(home / "cache")
    cost = measure([JOBCTL, "usage"])
    print(f"{size:,} runs, no index: {describe(cost)}")
    print(f"  files and folders opened: {opened_without_index:,} without the index, {count_opened():,} with it")
    return cost.peak_mb < MOST_MB


def check_total(size: int) -> None:
    usage = json.loads(subprocess.check_output([JOBCTL, "usage", "--by", "user", "--json"]))
    if not math.isclose(usage["gpu_hours"]["total"], size * REAL_GPU_HOURS):
        raise SystemExit(f"the total over {size} runs is wrong: {usage['gpu_hours']}")


def main() -> bool:
    compileall.compile_dir(REPOSITORY / "src", quiet=1)  # as pip does
    met = True
    smallest_homes_s: dict[str, float] = {}  # by form
    runs = 0
    with workplace(), Sandbox.started():  # `usage` asks sacct about the jobs outside jobctl
        home = Path(os.environ["JOBCTL_HOME"])
        for size in SIZES:
            add_runs(home, range(runs, size))
            runs = size
            met &= without_index(home, size)
            for form, options in FORMS.items():
                cost = median_cost([measure([JOBCTL, "usage", *options]) for _ in range(ROUNDS)])
                ratio = cost.wall_s / smallest_homes_s.setdefault(form, cost.wall_s)
                in_target = cost.wall_s < MOST_S and cost.peak_mb < MOST_MB and ratio <= MOST_RATIO
                met &= in_target
                print(f"  {form}: {describe(cost)}, {ratio:.1f} × the time over {SIZES[0]:,}; {verdict(in_target)}")
            check_total(size)
    print(f"targets: under {MOST_S} s and {MOST_MB} MB, and at most {MOST_RATIO} ×; {verdict(met)}")
    return met


if __name__ == "__main__":
    sys.exit(not main())
