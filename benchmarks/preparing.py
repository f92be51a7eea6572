"""How long data takes to prepare on one core and on two, and how often a sweep of 16 runs tokenizes it."""

import json
import random
import re
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from harness import make_tiny_model, verdict, workplace

import jobctl
from jobctl.core.store import shelf
from jobctl.core.store.run import Run

MEGABYTES = 12
SWEEP_MEGABYTES = 4
RUNS = 16
REPEATS = 2
LOOPS = 100_000_000
WORDS = "the tailor has a yellow boat what colour is baker drum farmer basket white chair"
EXPERIMENT = """
model: {name: tiny-model}
data: {train: ../rows.jsonl, show_samples: 0}
training: {max_steps: 1, max_length: 256}
"""


def write_rows(megabytes: float) -> None:
    chance = random.Random(0)
    words = WORDS.split()
    with Path("../rows.jsonl").open("w") as file:
        while file.tell() < megabytes * 1e6:
            prompt = " ".join(chance.choices(words, k=chance.randint(10, 60)))
            completion = " " + " ".join(chance.choices(words, k=chance.randint(20, 200)))
            file.write(json.dumps({"prompt": prompt, "completion": completion}) + "\n")


def finished(run: jobctl.Submitted) -> Run:
    details = jobctl.wait(run.id)
    if details.state != "completed":
        raise SystemExit(f"{run.id} is {details.state}: {details.reason}")
    return Run.open(Path(run.dir))


def log_of(run: Run) -> str:
    return (run.attempt_dir(1) / "rank-0.log").read_text()


def preparing_s(cpus: int) -> tuple[float, bytes]:
    """The time to hash, read and tokenize the data from nothing, and the examples that come of it."""
    (submitted,) = jobctl.submit("exp.yaml", [f"resources.cpus_per_gpu={cpus}"], local=True)
    run = finished(submitted)
    shutil.rmtree(shelf.shared_folder(run))
    (examples,) = run.data_dir.glob("tokens-*.arrow")
    return sum(map(float, re.findall(r": done in ([\d.]+) s", log_of(run)))), examples.read_bytes()


def machines_own_ratio() -> float:
    """The time of a plain loop on two cores, over that on one. It is well above 0.5 if they are busy or shared."""

    def loop_s(processes: int) -> float:
        command = [sys.executable, "-c", f"for _ in range({LOOPS // processes}): pass"]
        began = time.monotonic()
        for process in [subprocess.Popen(command) for _ in range(processes)]:
            process.wait()
        return time.monotonic() - began

    return loop_s(2) / loop_s(1)


def compare_cores() -> None:
    write_rows(MEGABYTES)
    times_s: dict[int, list[float]] = {1: [], 2: []}
    results = set()
    for _ in range(REPEATS):
        for cpus, its_times_s in times_s.items():
            time_s, examples = preparing_s(cpus)
            its_times_s.append(time_s)
            results.add(examples)
    one_s, two_s = map(statistics.median, times_s.values())
    print(f"{MEGABYTES} MB on one core: {one_s:.1f} s ({MEGABYTES / one_s:.2f} MB/s); on two: {two_s:.1f} s")
    print(f"two cores take {two_s / one_s:.2f} × the time of one; at most 0.6: {verdict(two_s <= 0.6 * one_s)}")
    print(f"a plain loop takes {machines_own_ratio():.2f} × on this machine")
    print(f"the examples are the same, byte for byte: {verdict(len(results) == 1)}")


def count_in_sweep() -> None:
    """All runs start at once. Each job's log says how many of the parts its own processes made."""
    write_rows(SWEEP_MEGABYTES)
    sweep = ["sweep.seeds=4", "sweep.grid={training.learning_rate: [1e-3, 3e-4, 1e-4, 3e-5]}"]
    began = time.monotonic()
    runs = list(map(finished, jobctl.submit("exp.yaml", [*sweep, f"sweep.max_parallel={RUNS}"], local=True)))
    made = 0
    totals = set()
    for run in runs:
        for its_parts, all_parts in re.findall(r"tokenizing .* (\d+) of (\d+) parts? made here", log_of(run)):
            made += int(its_parts)
            totals.add(int(all_parts))
    (total,) = totals
    copies = {path.stat().st_ino for run in runs for path in run.data_dir.glob("tokens-*.arrow")}
    print(f"{len(runs)} runs at once, in {time.monotonic() - began:.0f} s: {made} parts made for {total}")
    is_once = len(runs) == RUNS and made == total and len(copies) == 1
    print(f"tokenized {made / total:.2f} times, into {len(copies)} file on disk; once: {verdict(is_once)}")


def main() -> None:
    with workplace():
        make_tiny_model("tiny-model")
        Path("exp.yaml").write_text(EXPERIMENT)
        compare_cores()
        count_in_sweep()


if __name__ == "__main__":
    main()
