"""Durations, sizes, moments and GPU-hours, as users and SLURM write them."""

from __future__ import annotations

import functools
import math
import re
import time

_SECONDS_IN = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_PART = r"(\d+(?:\.\d+)?)\s*(d(?:ays?)?|h(?:ours?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*"


def gpu_hours(gpus: int, duration_s: float) -> float:
    return gpus * duration_s / 3600


@functools.lru_cache
def parse_duration_s(text: str) -> float:
    """Reads 90s, 1h30m, and every form of SLURM's --time, where a bare number is minutes."""
    if re.fullmatch(f"(?:{_PART})+", text):
        return sum(float(count) * _SECONDS_IN[unit[0]] for count, unit in re.findall(_PART, text))
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", text):
        raise ValueError(f"{text!r} is not a duration")
    days, _, clock = text.rpartition("-")
    parts = clock.split(":")
    begins_with_hours = bool(days) or len(parts) == 3
    units = "hms" if begins_with_hours else "ms"
    duration_s = int(days or 0) * _SECONDS_IN["d"]
    for part, unit in zip(parts, units):
        duration_s += int(part) * _SECONDS_IN[unit]
    return duration_s


def slurm_time(duration_s: float) -> str:
    minutes, seconds = divmod(math.ceil(duration_s), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    clock = f"{hours:02}:{minutes:02}:{seconds:02}"
    if days:
        return f"{days}-{clock}"
    return clock


def short_duration(duration_s: float) -> str:
    """A duration in its two largest units: 45s, 3m20s, 5h, 2d04h."""
    whole_s = round(duration_s)
    for large_unit, small_unit in (("d", "h"), ("h", "m"), ("m", "s")):
        large_count, rest_s = divmod(whole_s, _SECONDS_IN[large_unit])
        small_count = rest_s // _SECONDS_IN[small_unit]
        if large_count and small_count:
            return f"{large_count}{large_unit}{small_count:02}{small_unit}"
        if large_count:
            return f"{large_count}{large_unit}"
    return f"{whole_s}s"


def short_size(size_bytes: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size_bytes >= scale:
            return f"{size_bytes / scale:.1f} {unit}"
    return f"{size_bytes:.0f} B"


def iso_time(moment: float | None) -> str | None:
    if moment is None:
        return None
    return time.strftime("%Y-%m-%dT%H:%M:%S+00:00", time.gmtime(moment))


def counted(count: int, noun: str) -> str:
    if count == 1:
        return f"{count} {noun}"
    return f"{count} {noun}s"
