"""attempts/<n>/curves.jsonl: what training logged, as lines of {step, loss, …}."""

from __future__ import annotations

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jobctl.core.debug_log import passing_over

CURVES = "curves.jsonl"
_RESOLUTION = 1000  # a line covers a thousandth of the steps so far, so ten million steps take about 11,000 lines
_SAMPLES = 256
_SAMPLE_BYTES = 4096


class Recorder:
    def __init__(self, attempt_dir: Path, step: int) -> None:
        self._path = attempt_dir / CURVES
        self._step = step
        self._closed_step = step
        self._window: dict[str, list[float]] = defaultdict(list)
        self._lines: list[str] = []

    def add(self, step: int, values: Mapping[str, float]) -> None:
        self._step = step
        for name, value in values.items():
            self._window[name].append(value)
        if abs(step - self._closed_step) >= step // _RESOLUTION:
            self.close_window()

    def close_window(self) -> None:
        """Makes a line of the means since the last line."""
        if not self._window:
            return
        line = {name: _rounded_mean(values) for name, values in self._window.items()}
        self._lines.append(json.dumps(line | {"step": self._step}) + "\n")
        self._window.clear()
        self._closed_step = self._step

    def flush(self) -> None:
        lines = self._lines
        self._lines = []
        if lines:
            with passing_over(OSError), self._path.open("a") as file:  # a full disk must not stop training
                file.write("".join(lines))


def _rounded_mean(values: list[float]) -> float | None:
    """None stands for NaN or infinity, which JSON lacks."""
    mean = sum(values) / len(values)
    if not math.isfinite(mean):
        return None
    return float(f"{mean:.6g}")


def read(path: Path) -> Iterator[dict[str, Any]]:
    for line in sampled_lines(path):
        with passing_over(ValueError):  # torn by a full disk
            event = json.loads(line)
            if isinstance(event, dict) and "step" in event:
                yield event


def sampled_lines(path: Path) -> Iterator[bytes]:
    """The whole lines of a file up to 1 MiB. Of a larger one, those in evenly spaced blocks, both ends included."""
    with path.open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        if size <= _SAMPLES * _SAMPLE_BYTES:
            yield from file.read(size).split(b"\n")[:-1]
            return
        for index in range(_SAMPLES):
            offset = index * (size - _SAMPLE_BYTES) // (_SAMPLES - 1)
            lines = os.pread(file.fileno(), _SAMPLE_BYTES, offset).split(b"\n")[:-1]
            if index > 0:
                lines = lines[1:]  # the block begins within a line
            yield from lines
