"""The ranks' usage: memory, tokens a second, and how busy their GPUs are."""

import contextlib
import dataclasses
import resource
import statistics
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from jobctl.core.debug_log import passing_over
from jobctl.core.store import attempts, files
from jobctl.ranks.session.context import RankContext
from jobctl.ranks.worker import compat, waiting
from jobctl.ranks.worker.energy_counter import EnergyCounter

# Dense 16-bit TFLOPS, from NVIDIA's data sheets. The first name that fits counts.
_PEAK_TFLOPS = {
    "B200": 2250, "H200": 989, "H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "A100": 312, "A800": 312,
    "L40S": 362, "L40": 181, "A40": 150, "A10G": 70, "A10": 125, "L4": 121, "V100": 125, "T4": 65,
}  # fmt: skip
_GIB = 2**30
_SAMPLE_EVERY_S = 2


def flops_utilisation(gpu_name: str, gpus: int, weights: int, trained: int, tokens_per_s: float) -> float | None:
    """The share of the GPUs' peak that the model uses, leaving out attention and recomputation."""
    peak_tflops = _peak_tflops(gpu_name)
    if peak_tflops is None:
        return None
    operations_a_token = 4 * weights + 2 * trained
    return operations_a_token * tokens_per_s / (gpus * peak_tflops * 1e12)


def _peak_tflops(gpu_name: str) -> int | None:
    # With spaces around it, so that only whole words match.
    words = f" {gpu_name.replace('-', ' ')} ".replace(" GH200 ", " H200 ")
    for name, tflops in _PEAK_TFLOPS.items():
        if f" {name} " in words:
            return tflops
    return None


class _RankUsage(NamedTuple):
    """One rank's figures, which travel as a row of a tensor."""

    tokens: float
    positions: float
    peak_host_bytes: float
    start_reserved_bytes: float
    peak_reserved_bytes: float
    gpu_utilisation: float
    energy_j: float
    energy_s: float


class Meter:
    def __init__(self, context: RankContext, model: Any, device: Any, *, has_sharded_weights: bool) -> None:
        """Make it before the optimizer's first step, so that what is reserved by then is the model's."""
        self.is_unpadded = False  # the model computes none of the padding that the batches have
        self._context = context
        self._device = device
        self._on_gpu = device.type == "cuda"
        self._weights = sum(compat.parameter_count(weight) for weight in model.parameters())
        self._trained_weights = sum(
            compat.parameter_count(weight) for weight in model.parameters() if weight.requires_grad
        )
        self._tokens: Any = 0
        self._positions = 0  # with the padding
        self._positions_before_step = 0
        self._data_wait_s = 0.0  # in this step
        self._forward_clock = waiting.ForwardClock(model, device, has_sharded_weights=has_sharded_weights)
        self._waits = waiting.Waits(context, device)
        self.hooks = self._forward_clock.hooks
        self._training_s = 0.0
        self._since = time.monotonic()
        self._start_reserved_bytes = 0
        self._utilisations: list[float] = []
        self._energy = EnergyCounter(device)
        if self._on_gpu:
            self._start_reserved_bytes = torch.cuda.memory_reserved(device)
            threading.Thread(target=self._sample_utilisation, daemon=True).start()

    def count(self, inputs: Any) -> None:
        """Adds a micro-batch's tokens. The sum stays on the device, so that the step need not wait for it."""
        masks = []
        if "attention_mask" in inputs:
            masks.append(inputs["attention_mask"])
        if "prompt_mask" in inputs:
            masks += [inputs["prompt_mask"], inputs["completion_mask"]]
        if "decoder_input_ids" in inputs and "labels" in inputs:
            masks.append(inputs["labels"] >= 0)
        if masks and self.is_unpadded:
            real = int(sum(mask.sum() for mask in masks))
            self._tokens = self._tokens + real
            self._positions += real
        elif masks:
            self._tokens = self._tokens + sum(mask.sum() for mask in masks)
            self._positions += sum(mask.numel() for mask in masks)
        elif "input_ids" in inputs:
            self._tokens = self._tokens + inputs["input_ids"].numel()
            self._positions += inputs["input_ids"].numel()

    @contextlib.contextmanager
    def not_counting(self) -> Iterator[None]:
        """A block whose batches are no training."""
        tokens = self._tokens
        positions = self._positions
        yield
        self._tokens = tokens
        self._positions = positions
        self._forward_clock.take_s()

    def timed(self, batches: Iterator[Any]) -> Iterator[Any]:
        """The same batches. The time until each comes is a wait for data."""
        asked_at = time.monotonic()
        for batch in batches:
            self._data_wait_s += time.monotonic() - asked_at
            yield batch
            asked_at = time.monotonic()

    def end_step(self) -> None:
        """Call on every rank."""
        step_s = time.monotonic() - self._since
        self.resume()
        self._training_s += step_s
        positions = self._positions - self._positions_before_step
        self._waits.add(waiting.StepTimes(step_s, self._data_wait_s, self._forward_clock.take_s(), positions))
        self._positions_before_step = self._positions
        self._data_wait_s = 0.0

    def resume(self) -> None:
        """Call after a save or an evaluation, whose time is not training's."""
        self._since = time.monotonic()

    def record(self) -> None:
        """Writes the usage of all ranks. Call on every rank."""
        self._waits.compare()
        rows = waiting.gathered(self._own_usage(), self._context.world_size, self._device)
        if self._context.rank == 0:
            by_rank = [_RankUsage(*row) for row in rows]
            with passing_over(OSError):
                files.write_json(self._context.log_dir / attempts.USAGE, self._total_usage(by_rank))

    def _own_usage(self) -> _RankUsage:
        peak_reserved_bytes = 0
        if self._on_gpu:
            peak_reserved_bytes = torch.cuda.max_memory_reserved(self._device)
        energy_j, energy_s = self._energy.since_start()
        return _RankUsage(
            tokens=int(self._tokens),
            positions=self._positions,
            peak_host_bytes=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
            start_reserved_bytes=self._start_reserved_bytes,
            peak_reserved_bytes=peak_reserved_bytes,
            gpu_utilisation=statistics.fmean(self._utilisations or [0]),
            energy_j=energy_j,
            energy_s=energy_s,
        )

    def _total_usage(self, by_rank: list[_RankUsage]) -> attempts.Usage:
        tokens = int(sum(rank.tokens for rank in by_rank))
        peak_host_gib = max(rank.peak_host_bytes for rank in by_rank) / _GIB
        usage = attempts.Usage(
            tokens,
            self._training_s,
            peak_host_gib,
            positions=int(sum(rank.positions for rank in by_rank)),
            data_wait_s=self._waits.for_data_s,
            straggler_wait_s=self._waits.for_slowest_s,
        )
        if not self._on_gpu:
            return usage

        gpu = torch.cuda.get_device_properties(self._device)
        gpu_utilisation = None
        if self._utilisations:
            gpu_utilisation = statistics.fmean(rank.gpu_utilisation for rank in by_rank)
        tokens_per_s = tokens / (self._training_s or 1)
        return dataclasses.replace(
            usage,
            gpu_energy_j=sum(rank.energy_j for rank in by_rank),
            gpu_energy_s=sum(rank.energy_s for rank in by_rank),
            gpu_name=gpu.name,
            gpu_memory_gib=gpu.total_memory / _GIB,
            start_reserved_gib=max(rank.start_reserved_bytes for rank in by_rank) / _GIB,
            peak_reserved_gib=max(rank.peak_reserved_bytes for rank in by_rank) / _GIB,
            gpu_utilisation=gpu_utilisation,
            model_flops_utilisation=flops_utilisation(
                gpu.name, len(by_rank), self._weights, self._trained_weights, tokens_per_s
            ),
        )

    def _sample_utilisation(self) -> None:
        with passing_over(Exception):  # without nvidia-ml-py, or under MIG, there is no figure
            while True:
                time.sleep(_SAMPLE_EVERY_S)
                if self._context.journal.beat.phase == attempts.TRAINING:
                    self._utilisations.append(torch.cuda.utilization(self._device) / 100)
