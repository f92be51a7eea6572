"""The few lines that let a program survive time limits, preemption and crashes."""

import argparse
import time

import jobctl

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int)
parser.add_argument("--step-seconds", type=float)
args = parser.parse_args()

job = jobctl.join()
total = int((job.resume_from / f"total-{job.rank}").read_text()) if job.resume_from else 0

for step in range(job.step + 1, args.steps + 1):
    time.sleep(args.step_seconds)
    total += step
    if job.should_save(step, max_steps=args.steps) or step % 100 == 0:
        with job.checkpoint(step) as folder:
            (folder / f"total-{job.rank}").write_text(str(total))

print(f"rank {job.rank} of {job.world_size}: the total is {total}")
