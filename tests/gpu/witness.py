"""Callbacks that the GPU checks put into their runs."""

import json
import os
import signal

import torch
from transformers import TrainerCallback

from jobctl.ranks.starter import probe


class Witness(TrainerCallback):
    """Prints what really ran, since the libraries fall back on something else without a word."""

    def on_train_begin(self, args, state, control, model, **_):
        self.seen = {}
        layer = next(module for name, module in model.named_modules() if name.endswith("mlp.up_proj"))
        layer.register_forward_hook(self.note_output)

    def note_output(self, module, inputs, output):
        self.seen.setdefault("device", output.device.type)
        if torch.is_grad_enabled():  # GRPO generates in the weights' own type
            self.seen["dtype"] = str(output.dtype).removeprefix("torch.")

    def on_train_end(self, args, state, control, model, optimizer, **_):
        weight = next(weight for name, weight in model.named_parameters() if "mlp.up_proj" in name)
        self.seen["weights"] = "ZeRO-3" if hasattr(weight, "ds_id") else type(weight).__name__
        self.seen["weights_on"] = weight.device.type
        self.seen["optimizers"] = []
        while optimizer is not None:
            self.seen["optimizers"].append(type(optimizer).__name__)
            optimizer = vars(optimizer).get("optimizer")
        self.seen["losses"] = [log["loss"] for log in state.log_history if "loss" in log]
        probe.run_loss_kernel(args.device.type)
        print("witness:", json.dumps(self.seen))


class KillFirstAttempt(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 6 and os.environ["JOBCTL_ATTEMPT"] == "1":
            os.kill(os.getpid(), signal.SIGKILL)


class RunOutOfMemory(TrainerCallback):
    """Asks for more than the card has, in one piece, so that the runs beside it lose nothing."""

    def on_step_begin(self, args, state, control, **_):
        if args.device.type == "cpu":
            raise torch.OutOfMemoryError("CUDA out of memory. This is a rehearsal.")
        torch.empty(2 * torch.cuda.mem_get_info()[1], dtype=torch.uint8, device=args.device)
