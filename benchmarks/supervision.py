"""What the supervisor costs: before a rank's first line, and beside 512 ranks."""

import os
import shutil
import statistics
import sys
import time
from pathlib import Path

from harness import Sandbox, verdict, workplace

import jobctl

ROUNDS = 20
RANKS = 512
WATCHED_S = 60
MOST_CORE = 0.01
MOST_MB = 40
BEGIN = "date +%s.%N > ../began"
FIRST_LINE = "import time; print(time.time(), file=open('../first', 'w'))"
BY_HAND = f"#!/bin/bash\n#SBATCH --gres=gpu:1 --output=/dev/null\n{BEGIN}\nsrun {sys.executable} first.py\n"
# In place of srun: each rank beats as often as a rank starter lets it at this size, a new step every time.
SIMULATED = f"""#!{sys.executable}
import itertools, json, os, time
from jobctl.core.store import protocol
from jobctl.ranks.starter.main import BEATS_PER_S
def say(rank, sign, **more):
    os.write(1, (protocol.PREFIX + json.dumps({{"rank": rank, "sign": sign, **more}}) + "\\n").encode())
open("{{folder}}/supervisor", "w").write(str(os.getppid()))
for rank in range({RANKS}):
    say(rank, protocol.STARTED, node=f"node{{rank // 8}}", gpu=str(rank % 8))
for count in itertools.count():
    beat = protocol.Beat("training", count // {RANKS}, count, True)
    say(count % {RANKS}, protocol.BEAT, beat=vars(beat), output_bytes=count)
    time.sleep(1 / BEATS_PER_S)
"""


def first_line(slurm: Sandbox) -> None:
    Path("first.py").write_text(FIRST_LINE)
    Path("by-hand.sbatch").write_text(BY_HAND)
    Path("site.yaml").write_text(f"device: cpu\nsetup: ['{BEGIN}']")
    Path("exp.yaml").write_text("script: first.py\ncluster: ./site.yaml")
    submitters = {
        "jobctl": lambda: jobctl.submit("exp.yaml")[0].job_id,
        "script": lambda: slurm("sbatch", "--parsable", "by-hand.sbatch"),
    }
    seconds: dict[str, list[float]] = {name: [] for name in submitters}
    for _ in range(ROUNDS):
        for name, submit in submitters.items():
            slurm.await_end(submit())
            seconds[name].append(float(Path("../first").read_text()) - float(Path("../began").read_text()))
    ours_s = statistics.median(seconds["jobctl"])
    theirs_s = statistics.median(seconds["script"])
    print(f"first line: jobctl {ours_s:.3f} s, script {theirs_s:.3f} s, {ours_s - theirs_s:.3f} s more")


def cpu_s(pid: str) -> float:
    return sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


def peak_memory_mb(pid: str) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    peak_kib = int(status.partition("VmHWM:")[2].split()[0])
    return peak_kib * 1024 / 1e6


def many_ranks() -> bool:
    folder = Path("../bin").resolve()
    folder.mkdir()
    (folder / "srun").write_text(SIMULATED.replace("{folder}", str(folder)))
    (folder / "srun").chmod(0o755)
    Path("site.yaml").write_text("device: cpu\ngpu_request: none")
    # No test node has so many CPUs, and the simulation needs none.
    (folder / "sbatch").write_text(f'#!/bin/sh\nexec {shutil.which("sbatch")} --ntasks-per-node=1 "$@"\n')
    (folder / "sbatch").chmod(0o755)
    os.environ["PATH"] = f"{folder}:{os.environ['PATH']}"
    (run,) = jobctl.submit("exp.yaml", [f"resources.gpus_per_node={RANKS}"], check=False)
    try:
        while not (folder / "supervisor").exists():
            time.sleep(1)
        time.sleep(10)
        pid = (folder / "supervisor").read_text()
        before_s = cpu_s(pid)
        time.sleep(WATCHED_S)
        share = (cpu_s(pid) - before_s) / WATCHED_S
        peak_mb = peak_memory_mb(pid)
        assert len(jobctl.show(run.id).attempts[0].ranks) == RANKS
    finally:
        jobctl.cancel(run.id)
        jobctl.wait(run.id)
    met = share < MOST_CORE and peak_mb < MOST_MB
    print(f"beside {RANKS} ranks: {share:.2%} of a core, {peak_mb:.0f} MB; {verdict(met)}")
    return met


def main() -> bool:
    with Sandbox.started() as slurm, workplace():
        os.environ.pop("JOBCTL_CLUSTER")
        first_line(slurm)
        return many_ranks()


if __name__ == "__main__":
    sys.exit(not main())
