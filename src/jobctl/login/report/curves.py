"""A run's training curves: one for each logged name, across all attempts."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jobctl.core.debug_log import passing_over
from jobctl.core.store import attempts, curves
from jobctl.core.store.facts import Facts

_LOGGED_STEP = re.compile(rb"step (\d+)(?:/\d+)? +(.*\bloss .*)")
_LOGGED_VALUE = re.compile(rb"([A-Za-z]\S*) +(\S+)")
_VISIBLE_GROWTH = 1.002  # less than this moves no curve by a dot

Event = dict[str, Any]


class Point(NamedTuple):
    step: int
    value: float


def read_all(facts: Facts) -> dict[str, list[Point]]:
    """The run's curves by name. NaN and infinity are left out."""
    by_name: dict[str, list[Point]] = {}
    for event in _final_events(facts):
        for name, value in event.items():
            if name != "step" and value is not None and math.isfinite(value):
                by_name.setdefault(name, []).append(Point(event["step"], value))
    return by_name


def thinned(points: list[Point], most: int) -> list[Point]:
    """The mean over each of `most` equal stretches of steps, at the stretch's last step."""
    if len(points) <= most:
        return points
    first_step = points[0].step
    steps = points[-1].step - first_step + 1
    stretches: dict[int, list[Point]] = {}
    for point in points:
        stretches.setdefault((point.step - first_step) * most // steps, []).append(point)
    means = []
    for stretch in stretches.values():
        mean = sum(point.value / len(stretch) for point in stretch)
        means.append(Point(stretch[-1].step, mean))
    return means


class _CachedCurve(NamedTuple):
    size_bytes: int  # of the files that it was read from
    points: list[Point]


class Losses:
    """Each run's thinned loss curve, read again only once its files have grown. It keeps nothing else of them."""

    def __init__(self, most_points: int) -> None:
        self._most_points = most_points
        self._cache: dict[Path, _CachedCurve] = {}

    def curve(self, facts: Facts) -> list[Point]:
        sources = (_source(facts.run.attempt_dir(attempt.number)) for attempt in facts.attempts)
        size_bytes = sum(path.stat().st_size for path in sources if path)
        cached = self._cache.get(facts.run.dir)
        if cached is None or size_bytes > cached.size_bytes * _VISIBLE_GROWTH:
            cached = _CachedCurve(size_bytes, thinned(read_all(facts).get("loss", []), self._most_points))
            self._cache[facts.run.dir] = cached
        return cached.points


def _final_events(facts: Facts) -> list[Event]:
    """The events of all attempts. Steps that a later attempt did again count once, as it did them."""
    events: list[Event] = []
    for attempt in facts.attempts:
        for index, event in enumerate(_events(facts.run.attempt_dir(attempt.number))):
            first_redone_step = event["step"]
            if index == 0:
                first_redone_step = min(first_redone_step, (attempt.resumed_from_step or 0) + 1)
            while events and events[-1]["step"] >= first_redone_step:
                events.pop()
            events.append(event)
    return events


def _source(folder: Path) -> Path | None:
    """The file that an attempt's curves are read from."""
    for path in (folder / curves.CURVES, attempts.rank_log(folder, 0)):
        if os.access(path, os.R_OK):
            return path
    return None


def _events(folder: Path) -> Iterator[Event]:
    path = _source(folder)
    if path is None:
        return
    if path.name == curves.CURVES:
        yield from curves.read(path)
    else:
        yield from _events_in_log(path)


def _events_in_log(path: Path) -> Iterator[Event]:
    """The events of a script that has not joined, from lines like `step 10/90  loss 4.7  grad_norm 2.7`."""
    for line in curves.sampled_lines(path):
        match = _LOGGED_STEP.match(line)
        if not match:
            continue
        step, values = match.groups()
        event: Event = {}
        for name, value in _LOGGED_VALUE.findall(values):
            with passing_over(ValueError):
                event.setdefault(name.decode(), float(value.rstrip(b",")))
        if "loss" in event:
            yield event | {"step": int(step)}
