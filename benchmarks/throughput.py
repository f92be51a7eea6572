"""Steps a second beside recovery.py's plain TRL script, and the time that jobctl's callbacks take of a step."""

import json
import shutil
import statistics
from pathlib import Path

from harness import Sandbox, workplace
from recovery import PEER, TRAINING, Side, prepare, submit_by_hand, submit_with_jobctl

ROUNDS = 3
STEPS = 160
WARM_UP = 10
STEP_S = 0.1
STEP_WAIT_S = 0.06


def steps_a_second(slurm: Sandbox, side: Side) -> float:
    slurm.await_end(side.job_id)
    steps = side.steps()[-(STEPS - WARM_UP) :]
    return (len(steps) - 1) / (steps[-1]["at"] - steps[0]["at"])


def main() -> None:
    training = TRAINING | {"max_steps": STEPS, "save_steps": STEPS}
    submitters = {"jobctl": submit_with_jobctl, "script": submit_by_hand}
    speeds: dict[str, list[float]] = {name: [] for name in submitters}
    with Sandbox.started() as slurm, workplace():
        prepare()
        for _ in range(ROUNDS):
            for name, submit in submitters.items():
                side = Side(name, "gpu01,gpu02", {}, step_wait_s=STEP_WAIT_S)
                submit(side, training)
                speeds[name].append(steps_a_second(slurm, side))
            shutil.rmtree("out")
        shutil.copy(PEER.with_name("stopwatch.py"), ".")
        side = Side("timed", "gpu01,gpu02", {}, step_wait_s=STEP_WAIT_S)
        submit_with_jobctl(side, training, trainer={"callbacks": "stopwatch.py:Stopwatch"})
        slurm.await_end(side.job_id)
        by_rank = [json.loads(Path(f"spent-{rank}.json").read_text())[WARM_UP:] for rank in range(2)]
    for name, rates in speeds.items():
        median = statistics.median(rates)
        print(f"{name}: median {median:.2f} steps a second, from {min(rates):.2f} to {max(rates):.2f}")
    print(f"ratio {statistics.median(speeds['jobctl']) / statistics.median(speeds['script']):.3f}")
    # The ranks meet in the callback, where the first to come also waits for the other's step.
    last_to_come_s = statistics.fmean(min(step_s) for step_s in zip(*by_rank, strict=True))
    slowest_s = max(statistics.fmean(times_s) for times_s in by_rank)
    print(f"callbacks: {1000 * last_to_come_s:.2f} ms a step, {last_to_come_s / STEP_S:.1%} of 0.1 s")
    print(f"with the wait for the other rank: {1000 * slowest_s:.2f} ms")


if __name__ == "__main__":
    main()
