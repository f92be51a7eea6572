"""From a job's start to its first step: the two sides of recovery.py, in turn, so that neither slows the other."""

import shutil
import statistics
import sys

from harness import Sandbox, verdict, workplace
from recovery import TRAINING, Side, prepare, submit_by_hand, submit_with_jobctl

ROUNDS = 5


def main() -> bool:
    submitters = {"jobctl": submit_with_jobctl, "script": submit_by_hand}
    seconds: dict[str, list[float]] = {name: [] for name in submitters}
    with Sandbox.started() as slurm, workplace():
        prepare()
        for _ in range(ROUNDS):
            for name, submit in submitters.items():
                side = Side(name, "gpu01,gpu02", {})
                submit(side, TRAINING | {"max_steps": 1})
                slurm.await_end(side.job_id)
                start_time = [
                    "env",
                    "SLURM_TIME_FORMAT=%s",
                    "squeue",
                    "-h",
                    "--states=all",
                    "-j",
                    side.job_id,
                    "-o",
                    "%S",
                ]
                seconds[name].append(side.steps()[-1]["at"] - float(slurm(*start_time)))
            shutil.rmtree("out")
    for name, times_s in seconds.items():
        print(f"{name}: median {statistics.median(times_s):.1f} s, from {min(times_s):.1f} to {max(times_s):.1f}")
    ratio = statistics.median(seconds["jobctl"]) / statistics.median(seconds["script"])
    print(f"ratio {ratio:.2f} (target 1); {verdict(ratio <= 1)}")
    return ratio <= 1


if __name__ == "__main__":
    sys.exit(not main())
