"""jobctl against a careful hand-written sbatch script, through the same faults. It takes about 25 minutes.

Both train the same model with TRL and ZeRO-2, side by side on two nodes each. Both are measured from outside:
by sacct, and by a log that the model itself writes at each step.
"""

import json
import os
import random
import shutil
import signal
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from harness import JOBCTL, REPOSITORY, Sandbox, is_queued, make_tiny_model, verdict, workplace

PEER = Path(__file__).resolve().parent / "recovery_peer"
STEPS = 600
SAVE_STEPS = 120
STEP_WAIT_S = 0.93  # about a second a step
LIMIT_MINUTES = 3  # of the first two allocations
TIMEOUT_S = 60  # the script's timeout for collectives; jobctl has no `recovery` key set
GPUS = 2
FAULTS = ["time limit", "time limit", "preemption", "killed rank", "stopped rank"]
TRAINING = {"max_steps": STEPS, "save_steps": SAVE_STEPS, "per_device_train_batch_size": 2, "learning_rate": 1e-3}


@dataclass
class Start:
    """The time that one start of the ranks lost."""

    startup_s: float
    redone_steps: int  # that a later start did again
    redone_s: float
    stalled_s: float  # from its last step to the next start


@dataclass
class Side:
    """jobctl or the script, and its job."""

    name: str
    nodes: str
    faults_at: dict[str, int]  # the step at which each strikes, once
    job_id: str = ""
    extended: bool = False
    step_wait_s: float = STEP_WAIT_S
    limit_minutes: int = LIMIT_MINUTES
    starts: list[Start] = field(default_factory=list)

    @property
    def env(self) -> dict[str, str]:
        return os.environ | {
            "STEP_LOG": str(Path(f"../steps-{self.name}").resolve()),
            "STEP_WAIT_S": str(self.step_wait_s),
        }

    def steps(self, rank: int = 0) -> list[dict]:
        log = Path(f"{self.env['STEP_LOG']}-{rank}")
        if not log.exists():
            return []
        whole_lines = log.read_text().split("\n")[:-1]
        return [json.loads(line) for line in whole_lines]


def prepare() -> None:
    make_tiny_model("model")
    shutil.copy(PEER / "paced_llama.py", "model")
    classes = {"AutoConfig": "paced_llama.PacedConfig", "AutoModelForCausalLM": "paced_llama.PacedLlama"}
    config = Path("model/config.json")
    changes = {"auto_map": classes, "model_type": "paced_llama", "architectures": ["PacedLlama"]}
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    # One epoch of distinct rows, so that a batch seen twice is a step done twice.
    rows = [json.dumps({"text": f"The number after {n} is {n + 1}."}) for n in range(STEPS * 2 * GPUS)]
    Path("data.jsonl").write_text("\n".join(rows))


def submit_with_jobctl(side: Side, training: dict = TRAINING, **more: dict) -> None:
    experiment = {
        "model": {"name": "./model", "trust_remote_code": True},
        "data": {"train": "data.jsonl"},
        # The model's log takes each forward pass for a step, and regrouping adds a few at the start.
        "training": training | {"regroup": False},
        "deepspeed": "zero2",
        "resources": {
            "nodes": 2,
            "time": side.limit_minutes,
            "partition": "scavenger",
            "sbatch": {"nodelist": side.nodes},
        },
    }
    Path("exp.yaml").write_text(json.dumps(experiment | more))
    answer = subprocess.check_output([JOBCTL, "submit", "exp.yaml", "--json"], env=side.env)
    side.job_id = json.loads(answer)["runs"][0]["job_id"]


def submit_by_hand(side: Side, training: dict = TRAINING) -> None:
    options = ["--parsable", f"--time={side.limit_minutes}", "--partition=scavenger", f"--nodelist={side.nodes}"]
    config = REPOSITORY / "deepspeed_configs/zero2.json"
    arguments = json.dumps(training | {"ddp_timeout": TIMEOUT_S})
    program = [sys.executable, PEER / "train.py", "model", "data.jsonl", config, arguments]
    answer = subprocess.check_output(["sbatch", *options, PEER / "train.sbatch", *program], env=side.env, text=True)
    side.job_id = answer.strip()


def strike_if_due(slurm: Sandbox, side: Side) -> None:
    if not side.extended and int(slurm.field(side.job_id, "RestartCnt")) >= 2:
        side.extended = slurm.field(side.job_id, "State") == "PENDING"
        if side.extended:
            slurm("scontrol", "update", f"JobId={side.job_id}", "TimeLimit=60")
    reached = len({step["batch"] for step in side.steps()})
    fault = next(iter(side.faults_at), None)
    if fault is None or reached < side.faults_at[fault]:
        return
    del side.faults_at[fault]
    if fault == "preemption":
        slurm.preempt(side.nodes.split(",")[0])
    elif fault == "killed rank":
        os.kill(side.steps(rank=1)[-1]["pid"], signal.SIGKILL)
    else:
        os.kill(side.steps(rank=1)[-1]["pid"], signal.SIGSTOP)


class Allocation(NamedTuple):
    start: float
    end: float


def allocation_at(moment: float, allocations: list[Allocation]) -> Allocation:
    return next(allocation for allocation in allocations if allocation.start <= moment <= allocation.end)


def read_allocations(slurm: Sandbox, side: Side) -> list[Allocation]:
    rows = slurm("env", "SLURM_TIME_FORMAT=%s", "sacct", "-DXnP", "-j", side.job_id, "-o", "Start,End")
    allocations = []
    for row in rows.splitlines():
        start, end = row.split("|")
        allocations.append(Allocation(float(start), float(end)))
    return allocations


def measure_starts(slurm: Sandbox, side: Side) -> list[Start]:
    all_steps = side.steps()
    steps_by_pid: dict[int, list[dict]] = {}
    for step in all_steps:
        steps_by_pid.setdefault(step["pid"], []).append(step)
    steps_by_start = list(steps_by_pid.values())
    if len(steps_by_start) != len(FAULTS) + 1 or len({step["batch"] for step in all_steps}) != STEPS:
        raise SystemExit(f"{side.name} started {len(steps_by_start)} times, and did not meet the faults as planned")
    step_s = statistics.median(after["at"] - before["at"] for before, after in pairwise(all_steps))
    last_pid_of_batch = {step["batch"]: step["pid"] for step in all_steps}

    all_allocations = read_allocations(slurm, side)
    allocations = [allocation_at(steps[0]["at"], all_allocations) for steps in steps_by_start]
    began_at = []
    for index, steps in enumerate(steps_by_start):
        if index > 0 and allocations[index] == allocations[index - 1]:  # a restart within the allocation
            began_at.append(steps[0]["born_at"])
        else:
            began_at.append(allocations[index].start)

    starts = []
    for index, steps in enumerate(steps_by_start):
        redone = [step for step in steps if last_pid_of_batch[step["batch"]] != step["pid"]]
        ended_at = allocations[index].end
        if index + 1 < len(began_at):
            ended_at = min(ended_at, began_at[index + 1])
        start = Start(
            startup_s=steps[0]["at"] - began_at[index],
            redone_steps=len(redone),
            redone_s=len(redone) * step_s,
            stalled_s=max(0, ended_at - steps[-1]["at"] - step_s),
        )
        starts.append(start)
    return starts


def lost_s(side: Side) -> float:
    return sum(start.redone_s + start.stalled_s for start in side.starts[:-1])


def startup_s(side: Side) -> float:
    return sum(start.startup_s for start in side.starts)


def report(slurm: Sandbox, ours: Side, theirs: Side) -> bool:
    print("| fault | | steps redone | redone, s | stalled, s | next start-up, s |\n|---|---|---|---|---|---|")
    for index, fault in enumerate(FAULTS):
        for side in (ours, theirs):
            start = side.starts[index]
            cells = [fault, side.name, start.redone_steps, round(start.redone_s), round(start.stalled_s)]
            cells.append(f"{side.starts[index + 1].startup_s:.1f}")
            print("| " + " | ".join(map(str, cells)) + " |")
    our_hours = slurm.gpu_hours(slurm.rows([ours.job_id]))
    their_hours = slurm.gpu_hours(slurm.rows([theirs.job_id]))
    print(f"GPU-hours: {our_hours:.3f} against {their_hours:.3f}, ratio {our_hours / their_hours:.2f}")

    redone_steps = sum(start.redone_steps for start in ours.starts[:3])
    redid_nothing = redone_steps == 0
    print(f"steps redone after limits and preemption: {redone_steps} (target 0): {verdict(redid_nothing)}")
    lost_little = lost_s(ours) <= 0.2 * lost_s(theirs)
    print(
        f"redone and stalled: {lost_s(ours):.0f} s against {lost_s(theirs):.0f} s (target: a fifth): "
        f"{verdict(lost_little)}"
    )
    starts_as_fast = startup_s(ours) <= startup_s(theirs)
    print(
        f"start-up: {startup_s(ours):.0f} s against {startup_s(theirs):.0f} s (target: no more): "
        f"{verdict(starts_as_fast)}"
    )
    return redid_nothing and lost_little and starts_as_fast


def main(seed: int) -> bool:
    # Past where the two time limits can fall, and anywhere between two saves.
    moments = sorted(random.Random(seed).sample(range(340, STEPS - 10, 5), 3))
    faults_at = dict(zip(FAULTS[2:], moments, strict=True))
    print(f"seed {seed}: {faults_at}", flush=True)
    with Sandbox.started() as slurm, workplace():
        prepare()
        sides = [Side("jobctl", "gpu01,gpu02", dict(faults_at)), Side("script", "gpu03,gpu04", dict(faults_at))]
        submit_with_jobctl(sides[0])
        submit_by_hand(sides[1])
        try:
            while True:
                live = [side for side in sides if is_queued(slurm, side.job_id)]
                if not live:
                    break
                for side in live:
                    strike_if_due(slurm, side)
                time.sleep(0.5)
        finally:
            slurm("scancel", *(side.job_id for side in sides))
        time.sleep(3)  # for sacct
        for side in sides:
            side.starts = measure_starts(slurm, side)
        return report(slurm, *sides)


if __name__ == "__main__":
    seed = int(sys.argv[1]) if len(sys.argv) > 1 else 0
    sys.exit(not main(seed))
