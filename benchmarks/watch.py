"""The memory that `watch` takes over 1,000 long runs, against its memory over 10."""

import json
import os
import sys
from pathlib import Path

from harness import JOBCTL, measure, verdict, workplace
from usage import add_runs

SIZES = (10, 1_000)
MOST_MB = 200
POINTS = 11_000  # the curves of ten million steps


def main() -> bool:
    with workplace() as project:
        home = Path(os.environ["JOBCTL_HOME"])
        curves = project / "curves.jsonl"
        events = (
            {"loss": 1 / step, "grad_norm": 0.5, "learning_rate": 1e-5, "step": step} for step in range(1, POINTS)
        )
        curves.write_text("".join(json.dumps(event) + "\n" for event in events))
        add_runs(home, range(max(SIZES)))
        names = sorted(os.listdir(home / "runs"))
        for name in names:
            os.link(curves, home / "runs" / name / "attempts/1/curves.jsonl")
        met = True
        for form in ("--once", "--json"):
            few, many = (measure([JOBCTL, "watch", form, *names[:size]]) for size in SIZES)
            met &= many.peak_mb < MOST_MB
            ratio = f"{many.peak_mb / few.peak_mb:.1f} × its memory over {SIZES[0]}"
            print(
                f"watch {form}: {many.peak_mb:.0f} MB, {ratio}, {many.wall_s:.0f} s; {verdict(many.peak_mb < MOST_MB)}"
            )
    return met


if __name__ == "__main__":
    sys.exit(not main())
