"""`usage` over 1,000 and 10,000 finished runs, as whole processes. Each is a copy of a real run's record."""

import compileall
import json
import math
import os
import resource
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from harness import JOBCTL, REPOSITORY, measure, verdict, workplace

REAL = REPOSITORY / "tests/core/store/format-1/my3687rjuwl"  # a training job and two evaluation jobs
REAL_GPU_HOURS = (2 * 17 + 8 + 6) / 3600
SIZES, ROUNDS = (1_000, 10_000), 5
MOST_S, MOST_MB, MOST_RATIO = 2, 150, 10
FORMS = {"table": [], "--json": ["--json"], "--csv": ["--csv"], "--by month": ["--by", "month"]}
COUNT_OPENED = """
import os, sys, jobctl
home, opened = os.environ["JOBCTL_HOME"], []
sys.addaudithook(lambda event, args: event in ("open", "os.listdir", "os.scandir") and opened.append(str(args[0])))
jobctl.usage()
print(sum(path.startswith(home) for path in opened))
"""


def add_runs(home: Path, numbers: range) -> None:
    """They ended an hour ago."""
    record = {path.relative_to(REAL): path.read_bytes() for path in REAL.rglob("*") if path.is_file()}
    # Of the files that usage has no call to open, there is no need for 10,000 copies.
    record = {path: content for path, content in record.items() if path.suffix in (".json", ".jsonl")}
    folders, ended_at = sorted({path.parent for path in record}), time.time() - 3600
    for number in numbers:
        run = home / "runs" / f"my{number:09}"
        for folder in folders:
            (run / folder).mkdir(parents=True, exist_ok=True)
        for path, content in record.items():
            (run / path).write_bytes(content.replace(REAL.name.encode(), run.name.encode()))
        for folder in ("jobs", "launches"):
            os.utime(run / folder, (ended_at, ended_at))


def timed(options: list[str]) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds and peak MB."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    cost = measure([JOBCTL, "usage", *options])
    return cost.wall_s, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, cost.peak_mb


def opened() -> int:
    return int(subprocess.check_output([sys.executable, "-c", COUNT_OPENED]))


def main() -> bool:
    compileall.compile_dir(REPOSITORY / "src", quiet=1)  # as pip does
    met, times_s = True, {}
    with workplace():
        home = Path(os.environ["JOBCTL_HOME"])
        for done, size in zip((0, *SIZES), SIZES, strict=False):
            add_runs(home, range(done, size))
            shutil.rmtree(home / "cache", ignore_errors=True)
            opened_cold = opened()
            shutil.rmtree(home / "cache")
            wall_s, cpu_s, peak_mb = timed([])
            met &= peak_mb < MOST_MB
            print(f"{size:,} runs, no index: {wall_s:.2f} s ({cpu_s:.2f} s of CPU), {peak_mb:.0f} MB")
            print(f"  files and folders opened: {opened_cold:,} without the index, {opened():,} with it")
            for form, options in FORMS.items():
                walls_s, cpus_s, peaks_mb = zip(*(timed(options) for _ in range(ROUNDS)), strict=True)
                wall_s = times_s[size, form] = statistics.median(walls_s)
                ratio = wall_s / times_s[SIZES[0], form]
                in_target = wall_s < MOST_S and max(peaks_mb) < MOST_MB and ratio <= MOST_RATIO
                met &= in_target
                print(
                    f"  {form}: {wall_s:.2f} s ({statistics.median(cpus_s):.2f} s of CPU), {max(peaks_mb):.0f} MB, "
                    f"{ratio:.1f} × the time over {SIZES[0]:,}; {verdict(in_target)}"
                )
            usage = json.loads(subprocess.check_output([JOBCTL, "usage", "--by", "user", "--json"]))
            if not math.isclose(usage["gpu_hours"]["total"], size * REAL_GPU_HOURS):
                raise SystemExit(f"the total over {size} runs is wrong: {usage['gpu_hours']}")
    print(f"targets: under {MOST_S} s and {MOST_MB} MB, and at most {MOST_RATIO} ×; {verdict(met)}")
    return met


if __name__ == "__main__":
    sys.exit(not main())
