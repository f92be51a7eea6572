"""The energy that GPUs have used: from their own counters where a rank has read them, and else estimated."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NamedTuple

# The most that each may draw, from NVIDIA's data sheets: of the SXM kind, and of the PCIe kind.
_WATTS = {
    "v100": (300, 250), "a100": (400, 250), "h100": (700, 350), "h200": (700, 600), "b200": (1000, 1000),
    "a40": (300, 300), "l40s": (350, 350), "l40": (300, 300), "a10": (150, 150), "l4": (72, 72), "t4": (70, 70),
}  # fmt: skip
_USUAL_LOAD = 0.75  # of that
_JOULES_A_KWH = 3.6e6


class Use(NamedTuple):
    """One allocation's."""

    measured_kwh: float = 0.0
    estimated_kwh: float = 0.0
    unknown_gpu_s: float = 0.0  # on GPUs whose power is not known
    grams_per_kwh: float | None = None  # of CO₂e

    def times(self, share: float) -> Use:
        return Use(
            self.measured_kwh * share, self.estimated_kwh * share, self.unknown_gpu_s * share, self.grams_per_kwh
        )


@dataclass(frozen=True)
class Energy:
    """That of the GPUs alone, without their nodes and the cooling."""

    kwh: float
    estimated_kwh: float  # the part of it that was not measured
    gpu_hours_left_out: float
    co2e_kg: float | None  # None unless all of it has a grid's intensity

    def __str__(self) -> str:
        text = f"{self.kwh:,.3g} kWh" if self.kwh < 100 else f"{self.kwh:,.0f} kWh"
        if self.estimated_kwh == self.kwh:
            text += ", estimated"
        elif self.estimated_kwh:
            text += f", {self.estimated_kwh / self.kwh:.0%} of it estimated"
        if self.co2e_kg is not None:
            text += f"; {self.co2e_kg:,.3g} kg CO₂e" if self.co2e_kg < 100 else f"; {self.co2e_kg:,.0f} kg CO₂e"
        if self.gpu_hours_left_out:
            text += f"; without {self.gpu_hours_left_out:,.2f} GPU-hours on GPUs of unknown power"
        return text


def use_of(gpu_s: float, gpu_name: str, measured_j: float, measured_gpu_s: float, grams_per_kwh: float | None) -> Use:
    """`gpu_s` is all the time that the GPUs were held, and `measured_gpu_s` the part that the counters cover."""
    measured_kwh = measured_j / _JOULES_A_KWH
    other_gpu_s = max(0, gpu_s - measured_gpu_s)
    watts = _most_watts(gpu_name)
    if watts is None:
        return Use(measured_kwh, 0, other_gpu_s, grams_per_kwh)
    return Use(measured_kwh, other_gpu_s * watts * _USUAL_LOAD / _JOULES_A_KWH, 0, grams_per_kwh)


def _most_watts(gpu_name: str) -> int | None:
    name = gpu_name.lower()
    if re.search(r"\dg\.\d+gb", name):  # a slice of a GPU
        return None
    for word in re.split(r"[^a-z0-9]+", name):
        if word in _WATTS:
            sxm_watts, pcie_watts = _WATTS[word]
            return pcie_watts if "pcie" in name else sxm_watts
    return None


class Tally:
    """Uses while they are summed."""

    def __init__(self) -> None:
        self._kwh = 0.0
        self._estimated_kwh = 0.0
        self._unknown_gpu_s = 0.0
        self._grams = 0.0
        self._lacks_intensity = False

    def add(self, use: Use) -> None:
        kwh = use.measured_kwh + use.estimated_kwh
        self._kwh += kwh
        self._estimated_kwh += use.estimated_kwh
        self._unknown_gpu_s += use.unknown_gpu_s
        if use.grams_per_kwh is not None:
            self._grams += kwh * use.grams_per_kwh
        elif kwh:
            self._lacks_intensity = True

    def total(self) -> Energy | None:
        """None where nothing is known."""
        if not self._kwh:
            return None
        co2e_kg = None if self._lacks_intensity else self._grams / 1000
        return Energy(self._kwh, self._estimated_kwh, self._unknown_gpu_s / 3600, co2e_kg)
