"""The energy that this rank's GPU has used, by the counter that NVML keeps from Volta on."""

import time
from typing import Any

import torch

from jobctl.core.debug_log import passing_over


class EnergyCounter:
    def __init__(self, device: Any) -> None:
        self._device = device
        self._began_at = time.monotonic()
        self._began_with_j = self._read_j()

    def since_start(self) -> tuple[float, float]:
        """The joules, and the seconds that they cover. Both are 0 where there is no counter."""
        now_j = self._read_j()
        if now_j is None or self._began_with_j is None:
            return 0, 0
        return now_j - self._began_with_j, time.monotonic() - self._began_at

    def _read_j(self) -> float | None:
        if self._device.type != "cuda":
            return None
        with passing_over(Exception):  # without nvidia-ml-py, on an older GPU, or under MIG
            import pynvml

            pynvml.nvmlInit()
            # By its id, since NVML numbers the GPUs without regard to CUDA_VISIBLE_DEVICES.
            gpu = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(self._device).uuid}")
            return float(pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu)) / 1000
        return None
