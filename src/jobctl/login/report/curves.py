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


def of(facts: Facts) -> dict[str, list[Point]]:
    """Steps that a later attempt did again count once, as it did them. NaN and infinity are left out."""
    kept: list[Event] = []
    for attempt in facts.attempts:
        for index, event in enumerate(_events(facts.run.attempt_dir(attempt.number))):
            redone_from = event["step"] if index else min(event["step"], (attempt.resumed_from_step or 0) + 1)
            while kept and kept[-1]["step"] >= redone_from:
                kept.pop()
            kept.append(event)
    found: dict[str, list[Point]] = {}
    for event in kept:
        for name, value in event.items():
            if name != "step" and value is not None and math.isfinite(value):
                found.setdefault(name, []).append(Point(event["step"], value))
    return found


class Losses:
    """Each run's thinned loss curve, read again only once its files have grown. It keeps nothing else of them."""

    def __init__(self, most_points: int) -> None:
        self._most_points = most_points
        self._known: dict[Path, tuple[int, list[Point]]] = {}

    def of(self, facts: Facts) -> list[Point]:
        sources = (_source(facts.run.attempt_dir(attempt.number)) for attempt in facts.attempts)
        size = sum(path.stat().st_size for path in sources if path)
        known = self._known.get(facts.run.dir)
        if known is None or size > known[0] * _VISIBLE_GROWTH:
            known = self._known[facts.run.dir] = size, thinned(of(facts).get("loss", []), self._most_points)
        return known[1]


def _source(folder: Path) -> Path | None:
    return next(
        (path for path in (folder / curves.CURVES, attempts.rank_log(folder, 0)) if os.access(path, os.R_OK)), None
    )


def _events(folder: Path) -> Iterator[Event]:
    if path := _source(folder):
        yield from curves.read(path) if path.name == curves.CURVES else _from_log(path)


def thinned(points: list[Point], most: int) -> list[Point]:
    """The mean over each of `most` equal stretches of steps, at the stretch's last step."""
    if len(points) <= most:
        return points
    first, span = points[0].step, points[-1].step - points[0].step + 1
    stretches: dict[int, list[Point]] = {}
    for point in points:
        stretches.setdefault((point.step - first) * most // span, []).append(point)
    return [Point(each[-1].step, sum(point.value / len(each) for point in each)) for each in stretches.values()]


def _from_log(path: Path) -> Iterator[Event]:
    """For a script that has not joined: lines like `step 10/90  loss 4.7  grad_norm 2.7`."""
    for line in curves.sampled_lines(path):
        if found := _LOGGED_STEP.match(line):
            event: Event = {}
            for name, value in _LOGGED_VALUE.findall(found[2]):
                with passing_over(ValueError):
                    event.setdefault(name.decode(), float(value.rstrip(b",")))
            if "loss" in event:
                yield event | {"step": int(found[1])}
