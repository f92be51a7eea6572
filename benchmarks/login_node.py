"""`submit` and `status` against TorchX and bare submitit, and against themselves at scale. All as whole processes."""

import compileall
import contextlib
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from harness import JOBCTL, REPOSITORY, Sandbox, copy_example_project, measure, median_cost, verdict, workplace
from usage import add_runs

ROUNDS = 21
MOST_MB = 100
MOST_SUBMITS_A_SWEEP = 30
TORCHX_HOME = REPOSITORY / ".venv/torchx"  # of its own, since it needs an old urllib3, and is quickest there
TORCHX = str(TORCHX_HOME / "bin/torchx")
SUBMITIT_SUBMIT = """
import submitit, sys, time
executor = submitit.SlurmExecutor("submitit-logs")
executor.update_parameters(job_name="benchmark", gres="gpu:2", time=10, partition=sys.argv[1])
print(executor.submit(time.sleep, 600).job_id)
"""
SUBMITIT_STATE = "import submitit, sys; assert submitit.SlurmJob('submitit-logs', sys.argv[1]).state == 'RUNNING'"
COUNT_FILES = """
import atexit, os, sys
seen = []
sys.addaudithook(lambda event, args: event in ("open", "os.mkdir", "os.symlink") and seen.append((event, args)))
def report():
    made = sum(event != "open" or bool(args[2] & os.O_CREAT) for event, args in seen)
    torch = "torch" in sys.modules
    print(f"COUNTED {sum(event == 'open' for event, _ in seen)} {made} {torch}", file=sys.stderr)
atexit.register(report)
"""


class Touched(NamedTuple):
    opened: int  # files that Python opened, its modules included
    made: int  # files and folders
    imports_torch: bool


def files_touched(command: list[str]) -> Touched:
    hook = Path("../hook")
    hook.mkdir(exist_ok=True)
    (hook / "sitecustomize.py").write_text(COUNT_FILES)
    process = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(hook)}, capture_output=True, text=True)
    opened, made, torch = re.findall(r"COUNTED (\d+) (\d+) (\w+)", process.stderr)[-1]
    return Touched(int(opened), int(made), torch == "True")


def compare(title: str, sides: dict[str, list[str]], targets: dict[str, float]) -> bool:
    """Runs the sides in turns, and holds the first to its `targets`, which are multiples of the others' times."""
    rounds = {name: [] for name in sides}
    for _ in range(ROUNDS):
        for name, command in sides.items():
            rounds[name].append(measure(command))
    costs = {name: median_cost(rounds[name]) for name in sides}
    our_name = next(iter(sides))
    ours = costs[our_name]
    met = ours.peak_mb < MOST_MB
    print(title)
    for name, cost in costs.items():
        touched = files_touched(sides[name])
        if name == our_name and touched.imports_torch:
            met = False
        line = f"  {name}: {1000 * cost.wall_s:.0f} ms, {cost.peak_mb:.0f} MB"
        line += f", {touched.opened} opened, {touched.made} made"
        if name in targets:
            ratio = ours.wall_s / cost.wall_s
            in_target = ratio <= targets[name]
            met &= in_target
            line += f"; ratio {ratio:.2f} (target {targets[name]}), {verdict(in_target)}"
        print(line, flush=True)
    return met


def torchx_run(partition: str) -> list[str]:
    return [TORCHX, "run", "-s", "slurm", "-cfg", f"partition={partition}", "utils.sh", "--", "sleep", "600"]


def status_of_one(slurm: Sandbox) -> bool:
    sleeper = [JOBCTL, "submit", "script.yaml", "script=sleep.sh", "recovery.hang_timeout=off", "--json"]
    run_id = json.loads(subprocess.check_output(sleeper))["runs"][0]["id"]
    job_id = subprocess.check_output([sys.executable, "-c", SUBMITIT_SUBMIT, "gpu"], text=True).strip()
    handle = subprocess.check_output(torchx_run("gpu"), text=True, stderr=subprocess.DEVNULL).split()[0]
    time.sleep(10)
    assert slurm.field(handle.rpartition("/")[2], "State") == "RUNNING"
    sides = {
        "jobctl": [JOBCTL, "status", run_id, "--json"],
        "TorchX": [TORCHX, "status", handle],
        "submitit": [sys.executable, "-c", SUBMITIT_STATE, job_id],
    }
    return compare("status --json, of one running run", sides, {"TorchX": 0.5})


def submits() -> bool:
    submit = [JOBCTL, "submit", "demo.yaml", "resources.partition=urgent"]
    bare = [sys.executable, "-c", SUBMITIT_SUBMIT, "urgent"]
    met = compare("submit", {"jobctl": submit, "TorchX": torchx_run("urgent"), "submitit": bare}, {"TorchX": 1})
    one_s = statistics.median(measure(submit).wall_s for _ in range(5))
    sweep = [
        *submit,
        "sweep.seeds=100",
        f"sweep.grid.training.learning_rate={[n / 1000 for n in range(1, 11)]}",
        "--anew",
    ]
    costs = [measure(sweep) for _ in range(3)]
    wall_s = median_cost(costs).wall_s
    copies = len(list(Path("../home/snapshots").glob("code-*")))
    touched = files_touched(sweep)
    in_target = wall_s <= MOST_SUBMITS_A_SWEEP * one_s and copies == 1
    print(
        f"a sweep of 1,000 runs: {wall_s:.1f} s, {wall_s / one_s:.0f} × one submit, {costs[0].peak_mb:.0f} MB, "
        f"{touched.opened} opened, {touched.made} made, {copies} copy of the code; {verdict(in_target)}"
    )
    return met and in_target


def at_scale() -> bool:
    def at(name: str, *args: str) -> list[str]:
        return ["env", f"JOBCTL_HOME={Path('..', name).resolve()}", JOBCTL, *args]

    for name, size in (("many", 10_000), ("few", 10), ("long", 1), ("short", 1)):
        add_runs(Path("..", name), range(size))
    measure(at("many", "status"))  # which makes its index
    met = compare("status", {"10,000 runs": at("many", "status"), "10 runs": at("few", "status")}, {"10 runs": 2})
    line = b"step 1000/9000  loss 1.234  grad_norm 0.5678  learning_rate 1e-05\n"
    for name, size_bytes in (("long", 10**9), ("short", 10**3)):
        with next(Path("..", name).glob("runs/*/attempts/1")).joinpath("rank-0.log").open("wb") as log:
            log.writelines(line for _ in range(size_bytes // len(line)))
    sides = {"1 GB": at("long", "logs", "-n", "50"), "1 KB": at("short", "logs", "-n", "50")}
    return compare("logs -n 50", sides, {"1 KB": 1.2}) and met


@contextlib.contextmanager
def nothing_left_in(slurm: Sandbox) -> Iterator[None]:
    """Partition urgent takes jobs and starts none, so that they use no CPU."""
    before = set(slurm("squeue", "-h", "-o", "%F").split())
    slurm("scontrol", "update", "PartitionName=urgent", "State=DOWN")
    try:
        yield
    finally:
        slurm("scancel", *set(slurm("squeue", "-h", "-o", "%F").split()) - before)
        slurm("scontrol", "update", "PartitionName=urgent", "State=UP")


def main() -> bool:
    compileall.compile_dir(REPOSITORY / "src", quiet=1)  # as pip does, and has done for the others
    if not os.path.exists(TORCHX):
        subprocess.run([sys.executable, "-m", "venv", TORCHX_HOME], check=True)
        subprocess.run([TORCHX_HOME / "bin/pip", "install", "--quiet", "torchx==0.7.0"], check=True)
    with Sandbox.started() as slurm, workplace():
        copy_example_project()
        Path(".gitignore").write_text("submitit-logs\ntiny-model\nslurm-*\n.torchx*\n")
        Path("sleep.sh").write_text("sleep 600\n")
        identity = ["-c", "user.name=benchmark", "-c", "user.email=benchmark@example.invalid"]
        for step in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "start"]):
            subprocess.run(["git", *step], check=True)
        with Path("demo.yaml").open("a") as experiment:
            experiment.write("# an uncommitted change\n")
        with nothing_left_in(slurm):
            met = status_of_one(slurm)
        with nothing_left_in(slurm):
            shutil.rmtree("../home/snapshots")
            met &= submits()
        return at_scale() and met


if __name__ == "__main__":
    sys.exit(not main())
