"""A project's own sitecustomize, for programs that cannot be edited: it logs each step, and can slow them down."""

import os
import sys
import threading
import time


def pace():
    while not hasattr(sys.modules.get("transformers.trainer_callback"), "PrinterCallback"):
        time.sleep(0.1)
    flow = sys.modules["transformers.trainer_callback"].DefaultFlowCallback
    on_step_end = flow.on_step_end

    def paced(self, args, state, control, **kwargs):
        if state.is_world_process_zero:
            with open(os.environ["STEPS_LOG"], "a") as file:
                print(state.global_step, args.world_size, file=file)
        if os.path.exists(os.environ["STEPS_LOG"] + ".slow"):
            time.sleep(2)
        return on_step_end(self, args, state, control, **kwargs)

    flow.on_step_end = paced


def spare_deepspeed_its_compiler():
    """On CPUs it would compile an optional kernel at each start, which takes minutes."""
    while "deepspeed.ops" not in sys.modules:
        time.sleep(0.05)
    # Not read first: DeepSpeed fills it on first use, and would race this thread.
    sys.modules["deepspeed.ops"].__compatible_ops__ = {"deepspeed_shm_comm": False}


if "JOBCTL_DEEPSPEED_CONFIG" in os.environ:
    threading.Thread(target=spare_deepspeed_its_compiler, daemon=True).start()
if "STEPS_LOG" in os.environ:
    threading.Thread(target=pace, daemon=True).start()
