"""What the ranks use: memory, tokens a second, and how busy their GPUs are."""

import resource
import statistics
import threading
import time
from typing import Any

import torch

from jobctl.core.debug_log import passing_over
from jobctl.core.store import attempts, files
from jobctl.ranks.session.context import RankContext

# Dense 16-bit TFLOPS, from NVIDIA's data sheets. The first name that fits counts.
_PEAK_TFLOPS = {
    "B200": 2250, "H200": 989, "H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "A100": 312, "A800": 312,
    "L40S": 362, "L40": 181, "A40": 150, "A10G": 70, "A10": 125, "L4": 121, "V100": 125, "T4": 65,
}  # fmt: skip
_GIB = 2**30
_SAMPLE_EVERY_S = 2


def flops_utilisation(gpu_name: str, gpus: int, weights: int, trained: int, tokens_per_s: float) -> float | None:
    """Each weight costs 4 operations a token, and 2 more if it is trained. Attention and recomputation are left out."""
    words = f" {gpu_name.replace('-', ' ')} ".replace(" GH200 ", " H200 ")
    peak = next((tflops for name, tflops in _PEAK_TFLOPS.items() if f" {name} " in words), None)
    return (4 * weights + 2 * trained) * tokens_per_s / (gpus * peak * 1e12) if peak else None


class Meter:
    def __init__(self, context: RankContext, model: Any, device: Any) -> None:
        """Make it before the optimizer's first step, so that what is reserved by then is the model's."""
        self.context, self.device, self.on_gpu = context, device, device.type == "cuda"
        sizes = [(_size(weight), weight.requires_grad) for weight in model.parameters()]
        self._weights, self._trained = sum(size for size, _ in sizes), sum(size for size, trains in sizes if trains)
        self._start_reserved = torch.cuda.memory_reserved(device) if self.on_gpu else 0
        self._tokens: Any = 0
        self._training_s, self._since = 0.0, time.monotonic()
        self._busy: list[float] = []
        if self.on_gpu:
            threading.Thread(target=self._sample_utilisation, daemon=True).start()

    def count(self, inputs: Any) -> None:
        """On the device, so that the step need not wait for it."""
        masks = [inputs[name] for name in ("attention_mask", "prompt_mask") if name in inputs]
        masks += [inputs["completion_mask"]] if "prompt_mask" in inputs else []
        masks += [inputs["labels"] >= 0] if "decoder_input_ids" in inputs and "labels" in inputs else []
        self._tokens += (
            sum(mask.sum() for mask in masks) if masks else inputs["input_ids"].numel() if "input_ids" in inputs else 0
        )

    def end_step(self) -> None:
        self._training_s += time.monotonic() - self._since
        self.resume()

    def resume(self) -> None:
        """After a save or an evaluation, whose time is not training's."""
        self._since = time.monotonic()

    def record(self) -> None:
        """Call on every rank."""
        peak_reserved = torch.cuda.max_memory_reserved(self.device) if self.on_gpu else 0
        host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        busy = statistics.fmean(self._busy or [0])
        own = torch.tensor(
            [[int(self._tokens), host, self._start_reserved, peak_reserved, busy]],
            dtype=torch.float64,
            device=self.device,
        )
        everyone = [own.clone() for _ in range(self.context.world_size)]
        if torch.distributed.is_initialized():
            torch.distributed.all_gather(everyone, own)
        if self.context.rank == 0:
            with passing_over(OSError):
                files.write_json(self.context.log_dir / attempts.USAGE, self._usage(*torch.cat(everyone).T.tolist()))

    def _usage(
        self, tokens: list[float], host: list[float], start: list[float], peak: list[float], busy: list[float]
    ) -> attempts.Usage:
        shared = int(sum(tokens)), self._training_s, max(host) / _GIB
        if not self.on_gpu:
            return attempts.Usage(*shared)
        gpu, tokens_per_s = torch.cuda.get_device_properties(self.device), sum(tokens) / (self._training_s or 1)
        return attempts.Usage(
            *shared,
            gpu_name=gpu.name,
            gpu_memory_gib=gpu.total_memory / _GIB,
            start_reserved_gib=max(start) / _GIB,
            peak_reserved_gib=max(peak) / _GIB,
            gpu_utilisation=statistics.fmean(busy) if self._busy else None,
            model_flops_utilisation=flops_utilisation(
                gpu.name, len(tokens), self._weights, self._trained, tokens_per_s
            ),
        )

    def _sample_utilisation(self) -> None:
        with passing_over(Exception):  # without nvidia-ml-py, or under MIG, there is no figure
            while True:
                time.sleep(_SAMPLE_EVERY_S)
                if self.context.journal.beat.phase == attempts.TRAINING:
                    self._busy.append(torch.cuda.utilization(self.device) / 100)


def _size(weight: Any) -> int:
    """ZeRO-3 keeps only a shard in the tensor, and bitsandbytes two weights in a byte."""
    return int(
        getattr(weight, "ds_numel", None) or weight.numel() * (2 if type(weight).__name__ == "Params4bit" else 1)
    )
