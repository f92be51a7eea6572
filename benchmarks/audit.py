"""`audit` over 100,000 jobs, as a whole process, without their logs.

No test cluster can run that many, so a script stands in for sacct, and prints rows of the form that SLURM 24.11 gives.
They all lie in one window, which is the worst case for memory.
"""

import compileall
import json
import math
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from harness import JOBCTL, REPOSITORY, measure, median_cost, verdict, workplace

from jobctl.core.backends import history

JOBS = 100_000
ROUNDS = 3
MOST_S = 10
MOST_MB = 200
GPUS = 4
STATES = ["COMPLETED"] * 6 + ["FAILED", "FAILED", "TIMEOUT", "CANCELLED by 1000"]
FORMS = {
    "table": [],
    "--no-logs": ["--no-logs"],
    "--json": ["--json"],
    "--by job": ["--by", "job"],
    "--by job --csv": ["--by", "job", "--csv"],
}


def elapsed_s(number: int) -> int:
    return 60 + number * 7919 % 20_000


def rows_of(number: int, began: int, workdir: Path) -> Iterator[dict[str, object]]:
    """A job and its three steps."""
    started_at = began + number
    job_id = 5_000_000 + number
    row: dict[str, object] = {
        "JobIDRaw": job_id,
        "State": STATES[number % len(STATES)],
        "ExitCode": "0:0",
        "Submit": started_at - 50,
        "Start": started_at,
        "End": started_at + elapsed_s(number),
        "ElapsedRaw": elapsed_s(number),
        "TotalCPU": f"{number % 24:02}:{number % 59:02}:{number % 53:02}",
        "AllocTRES": f"billing=32,cpu=32,gres/gpu:a100={GPUS},gres/gpu={GPUS},mem={64_000 + number % 50}M,node=1",
        "Account": "lab",
        "NodeList": f"gpu{number % 400:03}",
    }
    yield row | {
        "JobID": job_id,
        "TimelimitRaw": 1440,
        "User": f"user{number % 40}",
        "Partition": "gpu",
        "JobName": f"finetune-{number}",
        "WorkDir": workdir,
        "SubmitLine": f"sbatch train.sbatch --seed {number}",
        "StdOut": f"{workdir}/logs/%x-%j.out",
    }
    usage = f"cpu=00:10:00,energy=0,fs/disk=1687142,gres/gpuutil={number % 400},mem={9_000_000_000 + number},pages=2"
    for step in ("batch", "extern", "0"):
        command = f"srun python train.py --seed {number}" if step == "0" else ""
        yield row | {"JobID": f"{job_id}.{step}", "JobName": step, "TRESUsageInTot": usage, "SubmitLine": command}


def stand_in_for_sacct(project: Path) -> None:
    fields = f"{history._FIELDS},{history._LOG_FIELDS}".split(",")
    began = int(time.time()) - 4 * 86400
    with open("answer", "w") as answer:
        for number in range(JOBS):
            for row in rows_of(number, began, project):
                answer.write("".join(f"{row.get(name, '')}{history._DELIMITER}" for name in fields) + "\n")
    script = project / "sacct"
    script.write_text('#!/bin/sh\nif [ "$1" = --helpformat ]; then echo StdOut StdErr; else exec cat answer; fi\n')
    script.chmod(0o755)
    os.environ["PATH"] = f"{project}{os.pathsep}{os.environ['PATH']}"


def main() -> bool:
    compileall.compile_dir(REPOSITORY / "src", quiet=1)  # as pip does
    met = True
    with workplace() as project:
        del os.environ["JOBCTL_CLUSTER"]
        stand_in_for_sacct(project)
        print(f"{JOBS:,} jobs with three steps each, in {os.path.getsize('answer') / 1e6:.0f} MB from sacct")
        audit = [JOBCTL, "audit", "--account", "lab", "--since", "5d"]
        for form, options in FORMS.items():
            cost = median_cost([measure([*audit, *options]) for _ in range(ROUNDS)])
            in_target = cost.wall_s < MOST_S and cost.peak_mb < MOST_MB
            met &= in_target
            figures = f"{cost.wall_s:.1f} s ({cost.cpu_s:.1f} s of CPU), {cost.peak_mb:.0f} MB"
            print(f"  {form}: {figures}; {verdict(in_target)}")
        total = json.loads(subprocess.check_output([*audit, "--json"], stderr=subprocess.DEVNULL))["gpu_hours"]
        if not math.isclose(total, GPUS * sum(map(elapsed_s, range(JOBS))) / 3600):
            raise SystemExit(f"the total is wrong: {total}")
    print(f"targets: under {MOST_S} s and {MOST_MB} MB; {verdict(met)}")
    return met


if __name__ == "__main__":
    sys.exit(not main())
