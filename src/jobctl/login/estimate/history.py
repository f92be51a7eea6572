"""Correcting an estimate by what earlier runs on the same cluster measured."""

import math
from pathlib import Path
from typing import Any, NamedTuple

from jobctl.core.debug_log import passing_over
from jobctl.core.errors import InputError
from jobctl.core.store import attempts, files, homes
from jobctl.core.store.index import Index, Table
from jobctl.core.store.run import Run
from jobctl.login.estimate.memory import CONTEXT_GIB

_RUNS_LOOKED_AT = 30
_RUNS_REMEMBERED = 200
_RUNS_PER_CORRECTION = 10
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
    """What one finished run measured."""

    basis: Basis
    step_s: float | None = None
    startup_s: float | None = None
    reserved_gib: float | None = None
    out_of_memory: bool = False
    gpu_name: str | None = None
    gpu_gib: float | None = None


class Correction(NamedTuple):
    """How far earlier runs were from the formulas."""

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
        if gpu_gib and formula_gib <= gpu_gib:
            return min(formula_gib + added_gib, gpu_gib)
        return formula_gib + added_gib


def _decode(stored: list[Any] | None) -> Observation | None:
    if stored is None:
        return None
    basis, *measured = stored
    return Observation(Basis(*basis), *measured)


# None stands for a run that has ended and tells nothing. A first launch that has ended never changes.
_OBSERVATIONS = Table("estimates", "1", _decode, is_pooled=True)


def observations(home: Path, place: str) -> list[Observation]:
    """Newest first. A run that has ended is read once; the index then outlasts the few that are looked at."""
    try:
        newest_ids = set(homes.run_ids(home)[-_RUNS_LOOKED_AT:])
    except OSError:
        return []
    index = Index(_OBSERVATIONS, home)
    by_id = {}
    for run_id in newest_ids.union(index.run_ids()):
        if index.holds(run_id):
            by_id[run_id] = index.value(run_id)
            continue
        with passing_over(OSError, InputError, *files.MISREAD):  # a colleague's, or of another release
            run = Run.unopened(homes.run_dir(home, run_id))
            outcome = attempts.read_outcome(run, 1)
            if outcome:
                by_id[run_id] = _observe(run, outcome)
                index.put(run_id, by_id[run_id])
    useful_ids = [run_id for run_id in sorted(by_id, reverse=True) if by_id[run_id] or run_id in newest_ids]
    remembered_ids = useful_ids[:_RUNS_REMEMBERED]
    for run_id in by_id.keys() - remembered_ids:
        index.forget(run_id)
    index.save()
    remembered = [by_id[run_id] for run_id in remembered_ids]
    return [observation for observation in remembered if observation and observation.basis.place == place]


def correction(seen: list[Observation], basis: Basis) -> Correction | None:
    """By runs of the same model and method, else in speed alone by models of a similar size."""
    same = [run for run in seen if _is_same_kind(run.basis, basis)][:_RUNS_PER_CORRECTION]
    timed_same = [run for run in same if run.step_s]
    timed_similar = [run for run in seen if run.step_s and _has_similar_size(run.basis, basis)]
    timed = timed_same or timed_similar[:_RUNS_PER_CORRECTION]
    weighed = [run for run in same if run.reserved_gib]
    too_large = _too_large(same, weighed)
    if not (timed or weighed or too_large):
        return None
    step_factors = [run.step_s / run.basis.step_s for run in timed if run.step_s]
    step_factor = None
    if step_factors:
        step_factor = _median(step_factors)
    spread = None
    if timed_same and step_factor:
        spread = (min(step_factors) / step_factor / _LEAST_SPREAD, max(step_factors) / step_factor * _LEAST_SPREAD)
    added_s = [run.startup_s - run.basis.startup_s for run in timed if run.startup_s]
    added_gib = [run.reserved_gib + CONTEXT_GIB - run.basis.gpu_memory_gib for run in weighed if run.reserved_gib]
    return Correction(
        runs=len({id(run) for run in (*timed, *weighed, *too_large)}),  # two runs may have measured the same
        step_factor=step_factor,
        spread=spread,
        startup_added_s=_median(added_s or [0]),
        memory_added_gib=_median(added_gib or [0]),
        too_much_gib=min((run.basis.gpu_memory_gib for run in too_large), default=None),
    )


def _is_same_kind(earlier: Basis, basis: Basis) -> bool:
    return earlier.method == basis.method and earlier.parameters == basis.parameters


def _has_similar_size(earlier: Basis, basis: Basis) -> bool:
    return 1 / _SIMILAR_SIZE <= earlier.parameters / basis.parameters <= _SIMILAR_SIZE


def _too_large(runs: list[Observation], weighed: list[Observation]) -> list[Observation]:
    """The runs that went out of memory for their size.

    An error that another run with as much got past had another cause, such as a GPU that was not empty.
    """
    most_that_fitted_gib = max((run.basis.gpu_memory_gib for run in weighed), default=-math.inf)
    return [run for run in runs if run.out_of_memory and run.basis.gpu_memory_gib > most_that_fitted_gib]


def _observe(run: Run, outcome: attempts.Outcome) -> Observation | None:
    """What the first launch measured, since a resume may change what was estimated."""
    stored_basis = files.read_mapping(run.estimate_file).get("basis")
    if not stored_basis:
        return None
    basis = Basis(**stored_basis)
    if outcome.diagnosis and outcome.diagnosis.cause == "gpu_oom":
        return Observation(basis, out_of_memory=True)
    if outcome.state not in ("completed", "stopped"):
        return None
    for attempt in reversed(attempts.read_all(run)):
        if attempt.launch != 1:
            continue
        if attempt.micro_batch or attempt.recomputes:  # it did not train as it was estimated
            return None
        observation = _observe_attempt(run, attempt, basis)
        if observation:
            return observation
    return None


def _observe_attempt(run: Run, attempt: attempts.Attempt, basis: Basis) -> Observation | None:
    usage = attempts.read_usage(run, attempt.number)
    progress = attempts.read_progress(run, attempt.number)
    if usage is None or progress is None:
        return None
    step_s = None
    steps = progress.step - (attempt.resumed_from_step or 0)
    if steps > 0:
        step_s = usage.training_s / steps
    startup_s = None
    timeline = attempts.read_timeline(run, attempt.number)
    if timeline:
        startup_s = timeline[0]["at"] - attempt.started_at
    return Observation(
        basis,
        step_s=step_s,
        startup_s=startup_s,
        reserved_gib=usage.peak_reserved_gib,
        gpu_name=usage.gpu_name,
        gpu_gib=usage.gpu_memory_gib,
    )


def _median(values: list[float]) -> float:
    """Importing statistics would take longer than the estimate."""
    ordered = sorted(values)
    return (ordered[len(ordered) // 2] + ordered[(len(ordered) - 1) // 2]) / 2
