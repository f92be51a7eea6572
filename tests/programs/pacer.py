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
            time.sleep(1)
        return on_step_end(self, args, state, control, **kwargs)

    flow.on_step_end = paced


if "STEPS_LOG" in os.environ:
    threading.Thread(target=pace, daemon=True).start()
