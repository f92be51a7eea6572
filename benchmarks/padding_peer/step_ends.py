"""A callback that notes when each step ends, for jobctl and for the script alike."""

import json
import os
import time
from pathlib import Path

from transformers import TrainerCallback


class StepEnds(TrainerCallback):
    def __init__(self):
        self.ends = []

    def on_step_end(self, *_, **__):
        self.ends.append(time.perf_counter())

    def on_train_end(self, args, state, *_, **__):
        if state.is_world_process_zero:
            Path(os.environ["STEP_ENDS"]).write_text(json.dumps(self.ends))
