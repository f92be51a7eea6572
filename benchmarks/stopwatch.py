"""A callback for throughput.py. It times all of jobctl's own hooks, step by step."""

import json
import os
import time
from pathlib import Path

from transformers import TrainerCallback

from jobctl.ranks.worker.callback import JobctlCallback
from jobctl.ranks.worker.meter import Meter

spent_s = [0.0]


def timed(owner: type, name: str) -> None:
    hook = getattr(owner, name)

    def wrapper(*args, **kwargs):
        began = time.perf_counter()
        hook(*args, **kwargs)
        spent_s[-1] += time.perf_counter() - began

    setattr(owner, name, wrapper)


timed(Meter, "count")
for event in ("on_step_end", "on_log", "on_epoch_end"):
    timed(JobctlCallback, event)


class Stopwatch(TrainerCallback):
    def on_step_begin(self, *_, **__):
        spent_s.append(0.0)

    def on_train_end(self, *_, **__):
        Path(f"spent-{os.environ['RANK']}.json").write_text(json.dumps(spent_s))
