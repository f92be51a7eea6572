"""Durations, sizes and moments, as users and SLURM write them."""

import functools
import math
import re
import time

_SECONDS_IN = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_PART = r"(\d+(?:\.\d+)?)\s*(d(?:ays?)?|h(?:ours?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*"


@functools.lru_cache
def parse_duration_s(text: str) -> float:
    """Reads 90s, 1h30m, and every form of SLURM's --time, where a bare number is minutes."""
    if re.fullmatch(f"(?:{_PART})+", text):
        return sum(float(count) * _SECONDS_IN[unit[0]] for count, unit in re.findall(_PART, text))
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", text):
        raise ValueError(f"{text!r} is not a duration")
    days, _, clock = text.rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    scales = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(part * scale for part, scale in zip(parts, scales, strict=False))


def slurm_time(duration_s: float) -> str:
    minutes, seconds = divmod(math.ceil(duration_s), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    return (f"{days}-" if days else "") + f"{hours:02}:{minutes:02}:{seconds:02}"


def short_duration(duration_s: float) -> str:
    """The two largest units: 45s, 3m20s, 5h, 2d04h."""
    whole = round(duration_s)
    for large, small in ("dh", "hm", "ms"):
        count, rest = divmod(whole, _SECONDS_IN[large])
        if count:
            rest //= _SECONDS_IN[small]
            return f"{count}{large}" + (f"{rest:02}{small}" if rest else "")
    return f"{whole}s"


def short_size(size_bytes: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size_bytes >= scale:
            return f"{size_bytes / scale:.1f} {unit}"
    return f"{size_bytes:.0f} B"


def iso_time(moment: float | None) -> str | None:
    return None if moment is None else time.strftime("%Y-%m-%dT%H:%M:%S+00:00", time.gmtime(moment))


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
