"""Correcting an estimate by what earlier runs on the same cluster measured."""

import os
from pathlib import Path
from typing import NamedTuple

from jobctl.core.debug_log import passing_over
from jobctl.core.store import attempts, files
from jobctl.core.store.files import Json
from jobctl.login.estimate.memory import CONTEXT_GIB

_NEWEST, _REMEMBERED, _COUNTED = (
    30,
    200,
    10,
)  # runs: that are looked at, that the cache holds, that correct one estimate
_SIMILAR_SIZE = 4  # a toy model's speed says nothing about a large one's
_LEAST_SPREAD = 1.25


class Basis(NamedTuple):
    """Stored with an estimate: what kind of run it was for, and what the formulas alone said."""

    place: str  # profile, partition and GPU type
    method: str
    parameters: int
    gpu_memory_gib: float
    step_s: float
    startup_s: float


class Observation(NamedTuple):
    basis: Basis
    step_s: float | None = None
    startup_s: float | None = None
    reserved_gib: float | None = None
    out_of_memory: bool = False
    gpu_name: str | None = None
    gpu_gib: float | None = None


class Correction(NamedTuple):
    runs: int
    step_factor: float | None
    spread: tuple[float, float] | None  # None: as wide as without a correction
    startup_added_s: float
    memory_added_gib: float
    too_much_gib: float | None  # the formulas' least figure with which a run went out of memory

    def memory_gib(self, formula_gib: float, gpu_gib: float | None) -> float:
        """torch keeps what it has freed while there is room, so a high peak alone never makes a run not fit."""
        added_gib = max(self.memory_added_gib, -formula_gib / 4)
        if gpu_gib and self.too_much_gib is not None and formula_gib >= self.too_much_gib - 0.01:
            return max(formula_gib, gpu_gib + 0.1 + formula_gib - self.too_much_gib)
        return min(formula_gib + added_gib, gpu_gib) if gpu_gib and formula_gib <= gpu_gib else formula_gib + added_gib


def observations(home: Path, place: str) -> list[Observation]:
    """Newest first. A run that has ended is read once; the cache then outlasts the few that are looked at."""
    try:
        newest = sorted(os.listdir(home / "runs"), reverse=True)[:_NEWEST]
    except OSError:
        return []
    path, cached = home / "cache" / "estimates.json", {}
    with passing_over(OSError, TypeError, AttributeError, IndexError):  # it is then made anew
        stored = files.read_json(path) or {}
        cached = {name: each and Observation(Basis(*each[0]), *each[1:]) for name, each in stored.items()}
    known = dict(cached)
    for name in set(newest) - known.keys():
        with passing_over(OSError, TypeError, KeyError):  # a colleague's, or of another release
            if outcome := files.read_json(home / "runs" / name / "launches/1/outcome.json"):
                known[name] = _observed(home / "runs" / name, outcome)
    kept = [(name, known[name]) for name in sorted(known, reverse=True) if known[name] or name in newest][:_REMEMBERED]
    if dict(kept) != cached:
        with passing_over(OSError):
            files.write_json(path, dict(kept))
    return [each for _, each in kept if each and each.basis.place == place]


def correction(seen: list[Observation], basis: Basis) -> Correction | None:
    """By runs of the same model and method, else in speed alone by models of a similar size."""
    same = [each for each in seen if each.basis[1:3] == basis[1:3]][:_COUNTED]
    timed = [each for each in same if each.step_s]
    similar = [
        each
        for each in seen
        if each.step_s and 1 / _SIMILAR_SIZE <= each.basis.parameters / basis.parameters <= _SIMILAR_SIZE
    ]
    used = timed or similar[:_COUNTED]
    weighed = [each for each in same if each.reserved_gib]
    failed = [each for each in same if each.out_of_memory]
    # An error that a later run with as much got past had another cause, such as a GPU that was not empty.
    failed = [one for one in failed if all(each.basis.gpu_memory_gib < one.basis.gpu_memory_gib for each in weighed)]
    if not (used or weighed or failed):
        return None
    factors = [each.step_s / each.basis.step_s for each in used if each.step_s]
    factor = _median(factors) if factors else None
    spread = (
        (min(factors) / factor / _LEAST_SPREAD, max(factors) / factor * _LEAST_SPREAD) if timed and factor else None
    )
    starts = [each.startup_s - each.basis.startup_s for each in used if each.startup_s]
    added = [each.reserved_gib + CONTEXT_GIB - each.basis.gpu_memory_gib for each in weighed if each.reserved_gib]
    return Correction(
        runs=len({id(each) for each in (*used, *weighed, *failed)}),
        step_factor=factor,
        spread=spread,
        startup_added_s=_median(starts or [0]),
        memory_added_gib=_median(added or [0]),
        too_much_gib=min((each.basis.gpu_memory_gib for each in failed), default=None),
    )


def _observed(folder: Path, outcome: Json) -> Observation | None:
    """Of the first launch, since a resume may change what was estimated."""
    stored = (files.read_json(folder / "launches/1/estimate.json") or {}).get("basis")
    if not stored:
        return None
    basis = Basis(**stored)
    if (outcome.get("diagnosis") or {}).get("cause") == "gpu_oom":
        return Observation(basis, out_of_memory=True)
    for number in reversed(
        files.numbers_in(folder / "attempts") if outcome["state"] in ("completed", "stopped") else []
    ):
        attempt = folder / "attempts" / str(number)
        facts, usage, progress = (
            files.read_json(attempt / name) for name in ("attempt.json", attempts.USAGE, attempts.PROGRESS)
        )
        if facts and usage and progress and facts["launch"] == 1:
            steps = progress["step"] - (facts["resumed_from_step"] or 0)
            began = files.read_events(attempt / attempts.TIMELINE)[:1]
            return Observation(
                basis,
                step_s=usage["training_s"] / steps if steps > 0 else None,
                startup_s=began[0]["at"] - facts["started_at"] if began else None,
                reserved_gib=usage.get("peak_reserved_gib"),
                gpu_name=usage.get("gpu_name"),
                gpu_gib=usage.get("gpu_memory_gib"),
            )
    return None


def _median(values: list[float]) -> float:
    """Importing statistics would take longer than the estimate."""
    ordered = sorted(values)
    return (ordered[len(ordered) // 2] + ordered[(len(ordered) - 1) // 2]) / 2
