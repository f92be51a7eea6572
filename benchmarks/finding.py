"""The filters of `status` among 10,000 finished runs, of which ten pass, as whole processes."""

import compileall
import json
import os
import subprocess
import sys
from pathlib import Path

from harness import JOBCTL, REPOSITORY, measure, median_cost, verdict, workplace
from usage import add_runs, describe

from jobctl.core.store import files

RUNS = 10_000
PASSING = 10
ROUNDS = 5
MOST_S = 1
FILTERS = (["--tag", "rare"], ["--name", "rare"], ["--state", "cancelled"])


def make_rare(run: Path) -> None:
    """It leaves the times of the folders that the index watches as they were."""
    for name, changes in {"run.json": {"name": "rare"}, "launches/1/outcome.json": {"state": "cancelled"}}.items():
        files.write_json(run / name, files.read_json(run / name) | changes)
    files.write_json(run / "tags.json", {"added": ["rare"]})


def main() -> bool:
    compileall.compile_dir(REPOSITORY / "src", quiet=1)  # as pip does
    met = True
    with workplace():
        home = Path(os.environ["JOBCTL_HOME"])
        add_runs(home, range(RUNS))
        for run in sorted((home / "runs").iterdir())[:: RUNS // PASSING]:
            make_rare(run)
        for options in FILTERS:
            command = [JOBCTL, "status", "--all", *options]
            first = measure(command)
            cost = median_cost([measure(command) for _ in range(ROUNDS)])
            met &= cost.wall_s < MOST_S
            print(f"{' '.join(options)}: {describe(cost)}; the first time {describe(first)}")
            found = json.loads(subprocess.check_output([*command, "--json"]))["runs"]
            if len(found) != PASSING:
                raise SystemExit(f"it found {len(found)} runs")
    print(f"target: under {MOST_S} s with the index; {verdict(met)}")
    return met


if __name__ == "__main__":
    sys.exit(not main())
