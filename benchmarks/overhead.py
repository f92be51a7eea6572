"""The GPU-hours of a five-minute run without evaluations, beside recovery.py's hand-written script."""

import sys
import time

from harness import Sandbox, is_queued, verdict, workplace
from recovery import TRAINING, Side, prepare, submit_by_hand, submit_with_jobctl

STEPS = 300
MOST_RATIO = 1.02
HEAD_START_S = 30


def main() -> bool:
    with Sandbox.started() as slurm, workplace():
        prepare()
        sides = [
            Side("jobctl", "gpu01,gpu02", {}, limit_minutes=30),
            Side("script", "gpu03,gpu04", {}, limit_minutes=30),
        ]
        for side, submit in zip(sides, (submit_with_jobctl, submit_by_hand), strict=True):
            submit(side, TRAINING | {"max_steps": STEPS})
            time.sleep(HEAD_START_S)  # so that neither slows the other's start
        for side in sides:
            while is_queued(slurm, side.job_id):
                time.sleep(2)
            assert len(side.steps()) == STEPS
        time.sleep(3)  # for sacct
        ours, theirs = (slurm.gpu_hours(slurm.rows([side.job_id])) for side in sides)
    met = ours <= MOST_RATIO * theirs
    print(f"jobctl {ours:.4f} GPU-hours, script {theirs:.4f}, ratio {ours / theirs:.3f}; {verdict(met)}")
    return met


if __name__ == "__main__":
    sys.exit(not main())
