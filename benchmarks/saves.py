"""How long a save holds up training when the shared folder is slow, and kills at seeded moments among such saves.

bindfs throttles the folder. `saves.py stall` and `saves.py kills` each run one half.
"""

import contextlib
import json
import os
import random
import shutil
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from harness import REPOSITORY, Sandbox, make_tiny_model, verdict, workplace
from project import Project, until
from weights import largest_difference

import jobctl

KILLS = 30
LARGER = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 3, "head_dim": 128}
PACE = """
import os, time
from transformers import TrainerCallback

class Pace(TrainerCallback):
    def on_step_begin(self, *_, **__):
        time.sleep(float(os.environ["STEP_WAIT_S"]))
"""


@contextlib.contextmanager
def slow_folder(rate: str) -> Iterator[Path]:
    """Mount it before the cluster starts, whose nodes see no later mount."""
    if not shutil.which("bindfs"):
        subprocess.run(["apt-get", "install", "--yes", "--quiet", "bindfs"], check=True, capture_output=True)
    disk = Path("../disk").resolve()
    folder = Path("../throttled").resolve()
    disk.mkdir()
    folder.mkdir()
    subprocess.run(["bindfs", "--multithreaded", f"--write-rate={rate}", disk, folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def write_project(shared: Path) -> None:
    make_tiny_model("model")
    shutil.copy(REPOSITORY / "jobs/data/train.jsonl", ".")
    Path("pace.py").write_text(PACE)
    direct = {"device": "cpu", "scratch": str(shared)}
    Path("direct.yaml").write_text(json.dumps(direct))
    Path("local.yaml").write_text(json.dumps(direct | {"local_dir": str(Path("../node").resolve())}))
    experiment = {
        "model": {"name": "./model"},
        "data": {"train": "train.jsonl"},
        "training": {"global_batch_size": 4, "learning_rate": 1e-3, "save_strategy": "no"},
        "trainer": {"callbacks": "pace.py:Pace"},
        "deepspeed": "zero2",
        "resources": {"nodes": 2, "time": 60},
    }
    Path("exp.yaml").write_text(json.dumps(experiment))


def finish(run: jobctl.Submitted) -> jobctl.RunDetails:
    details = jobctl.wait(run.id)
    if details.state != "completed":
        raise SystemExit(f"the run ended as {details.state}: {details.reason}")
    return details


def stalls_s(overrides: list[str], cluster: str) -> list[float]:
    """Of each save but the last, by rank 0's timeline."""
    details = finish(jobctl.submit("exp.yaml", overrides, cluster=cluster)[0])
    events = map(json.loads, Path(details.dir, "attempts/1/timeline.jsonl").read_text().splitlines())
    return [after["at"] - event["at"] for event, after in pairwise(events) if event["phase"] == "saving"][:-1]


def compare_stalls() -> bool:
    from transformers import AutoConfig, AutoModelForCausalLM

    with workplace(), slow_folder("50M") as shared, Sandbox.started():
        write_project(shared)
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained("model", **LARGER)).save_pretrained("model")
        paced = ["env.STEP_WAIT_S=2", "training.max_steps=16"]
        asked = [*paced, "training.save_strategy=steps", "training.save_steps=5"]
        whole_s = statistics.median(stalls_s(asked, "direct.yaml"))
        staged_s = statistics.median(stalls_s(asked, "local.yaml"))
        # A run's first save has a model, whatever it is for.
        by_clock = [*paced, "recovery.save_every=9s"]
        lean_s = statistics.median(stalls_s(by_clock, "direct.yaml")[1:])
        both_s = statistics.median(stalls_s(by_clock, "local.yaml")[1:])
    print("| save | stall | ratio |\n|---|---|---|")
    rows = {
        "with the model, straight to the shared folder": whole_s,
        "for recovery, straight to the shared folder": lean_s,
        "with the model, by way of `local_dir`": staged_s,
        "for recovery, by way of `local_dir`": both_s,
    }
    for name, stall_s in rows.items():
        print(f"| {name} | {stall_s:.2f} s | {stall_s / whole_s:.2f} |")
    print(f"target: a third: {verdict(both_s <= whole_s / 3)}", flush=True)
    return both_s <= whole_s / 3


def survive_kills() -> bool:
    draws = random.Random(0)
    with workplace() as folder, slow_folder("2M") as shared, Sandbox.started():
        write_project(shared)
        project = Project(folder / "unused")
        steps = 12 * KILLS  # more than the attempts can do before their kills
        overrides = [f"training.max_steps={steps}", f"recovery={{save_every: 1s, max_restarts: {KILLS}}}"]
        run = jobctl.submit("exp.yaml", [*overrides, "env.STEP_WAIT_S=0.3"], cluster="local.yaml")[0]
        amid_a_copy = 0
        for attempt in range(1, KILLS + 1):
            timeline = Path(run.dir, f"attempts/{attempt}/timeline.jsonl")
            until(lambda timeline=timeline: timeline.exists() and '"saving"' in timeline.read_text(), 600)
            time.sleep(draws.uniform(0, 2))
            victim = project.rank_process(run, draws.randrange(2))
            amid_a_copy += any(Path("../disk").glob("*/checkpoints/_partial/checkpoint-*"))
            os.kill(victim, signal.SIGKILL)
        killed = finish(run)
        straight = finish(jobctl.submit("exp.yaml", [overrides[0], "env.STEP_WAIT_S=0"], cluster="direct.yaml")[0])
        difference = largest_difference(killed.model, straight.model)
    starts = {attempt.resumed_from_step for attempt in killed.attempts}
    is_met = difference == 0 and len(killed.attempts) == KILLS + 1
    print(f"{KILLS} kills, {amid_a_copy} of them amid a copy; {len(killed.attempts)} attempts from {len(starts)} steps")
    print(f"the weights differ from an uninterrupted run's by {difference} (target 0): {verdict(is_met)}")
    return is_met


if __name__ == "__main__":
    halves = {"stall": compare_stalls, "kills": survive_kills}
    results = [halves[name]() for name in sys.argv[1:] or halves]
    sys.exit(not all(results))
