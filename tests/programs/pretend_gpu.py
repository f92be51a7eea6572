"""A trainer callback that makes a CPU run out of memory as a GPU would, at PRETEND_GPU_BYTES."""

import math
import os
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import TrainerCallback


class LiveTensors(TorchDispatchMode):
    def __init__(self, capacity_bytes):
        super().__init__()
        self.capacity_bytes = capacity_bytes
        self.peak_bytes = 0
        self.live_bytes = 0
        self.sizes = {}

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if type(tensor) is torch.Tensor:
                self.count(tensor.untyped_storage())
        return result

    def count(self, storage):
        if id(storage) in self.sizes:
            return
        self.sizes[id(storage)] = storage.nbytes()
        self.live_bytes += storage.nbytes()
        weakref.finalize(storage, self.forget, id(storage))
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        if self.live_bytes > self.capacity_bytes:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {storage.nbytes()} bytes")

    def forget(self, key):
        self.live_bytes -= self.sizes.pop(key)


class PretendGpu(TrainerCallback):
    def on_train_begin(self, args, state, control, model, **_):
        self.tensors = LiveTensors(float(os.environ.get("PRETEND_GPU_BYTES", math.inf)))
        for weight in model.parameters():
            self.tensors.count(weight.untyped_storage())
        self.tensors.__enter__()

    def on_train_end(self, *_, **__):
        self.tensors.__exit__(None, None, None)
        print(f"peak of {self.tensors.peak_bytes} bytes")
