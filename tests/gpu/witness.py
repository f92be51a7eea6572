"""Callbacks that the GPU checks put into their runs."""

import json
import os
import signal

import torch
from accelerate.utils import send_to_device
from transformers import TrainerCallback
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from jobctl.ranks.starter import probe
from jobctl.ranks.worker.batching import flat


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


class FlatWitness(Witness):
    """Also sets the gradients of a flat batch against those of the same rows padded, which the probe does not."""

    def on_train_end(self, args, state, control, model, **more):
        rows = [{"input_ids": list(range(2, 2 + length))} for length in (70, 5, 33)]
        padded = self.gradient(model, DataCollatorForLanguageModeling(0)(rows), args)
        batch = flat.collate(rows)
        kernel = flat.kernels_to_try(model, args)[0]
        with flat.attending([model], kernel, flat.lengths_in(batch), args.device):
            error = (self.gradient(model, batch, args) - padded).norm() / padded.norm()
        self.seen["flat_gradient_error"] = float(error)
        super().on_train_end(args, state, control, model, **more)

    def gradient(self, model, batch, args):
        with torch.autocast(args.device.type, torch.bfloat16):
            loss = model(**send_to_device(batch, args.device), use_cache=False).loss
        return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(model.parameters()))])


def run_out_of_memory(device):
    """Asks for more than the card has, in one piece, so that the runs beside it lose nothing."""
    if device.type == "cpu":
        raise torch.OutOfMemoryError("CUDA out of memory. This is a rehearsal.")
    torch.empty(2 * torch.cuda.mem_get_info()[1], dtype=torch.uint8, device=device)


class RunOutOfMemory(TrainerCallback):
    """Outside any batch, where a smaller one would not help."""

    def on_step_begin(self, args, state, control, **_):
        run_out_of_memory(args.device)


class RoomForHalf(TrainerCallback):
    """In a micro-batch of more than four of the example's rows, which have 19 tokens each."""

    def on_train_begin(self, args, state, control, model, **_):
        model.get_input_embeddings().register_forward_pre_hook(self.refuse_large)

    def refuse_large(self, module, inputs):
        if inputs[0].numel() > 4 * 19:
            run_out_of_memory(inputs[0].device)
