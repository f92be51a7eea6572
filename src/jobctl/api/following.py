"""Keeping up with runs while they go on, without burdening SLURM or a shared file system."""

import dataclasses
import itertools
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator

from jobctl.core.reconcile.observe import observe, observe_one
from jobctl.core.state.job_state import OVER
from jobctl.core.state.run_state import RunState
from jobctl.core.store import facts
from jobctl.core.store.run import Run

# Between two questions to SLURM.
SHORTEST_PAUSE_S = 1.0
_LONGEST_PAUSE_S = 60.0
_PAUSE_FOR_EACH_RUN_S = 0.25  # among many runs, one has always just changed
# Between two looks at the files.
_EAGER_TICK_S = 0.5
_PATIENT_TICK_S = 2.0
_EAGER_FOR_S = 120
_RUNS_READ_EACH_TICK = 32  # in turn
_ACCOUNTING_PAUSES_S = (0.5, 1, 2, 3)


def follow(run: Run, look: Callable[[Run], RunState]) -> Iterator[RunState]:
    for (run_state,) in follow_all([look(run)], lambda runs: list(map(look, runs))):
        yield run_state


def follow_all(
    first: list[RunState], look: Callable[[list[Run]], list[RunState]] = observe
) -> Iterator[list[RunState]]:
    """Keeps reading the runs' files. SLURM is asked, once for all, when they change, and else ever more rarely."""
    run_states = {run_state.facts.run.dir: run_state for run_state in first}
    in_turn = deque(run_states)
    pause_s = SHORTEST_PAUSE_S
    has_changed = False
    began = looked_at = time.monotonic()
    while True:
        yield list(run_states.values())
        is_eager = time.monotonic() - began < _EAGER_FOR_S
        time.sleep(_EAGER_TICK_S if is_eager else _PATIENT_TICK_S)
        in_turn = deque(key for key in in_turn if not run_states[key].settled)
        for key in itertools.islice(in_turn, _RUNS_READ_EACH_TICK):
            current = facts.read(run_states[key].facts.run)
            has_changed |= _milestones(current) != _milestones(run_states[key].facts)
            run_states[key] = _with_progress(run_states[key], current)
        in_turn.rotate(-_RUNS_READ_EACH_TICK)
        unsettled = [run_states[key] for key in in_turn]
        due_after_s = max(min(_PAUSE_FOR_EACH_RUN_S * len(unsettled), _LONGEST_PAUSE_S), least_pause_s(unsettled))
        if not has_changed:
            due_after_s = max(due_after_s, pause_s)
        if time.monotonic() - looked_at < due_after_s:
            continue
        for run_state in look([run_state.facts.run for run_state in unsettled]):
            run_states[run_state.facts.run.dir] = run_state
        pause_s = next_pause_s(pause_s, has_changed=has_changed)
        looked_at = time.monotonic()
        has_changed = False


def next_pause_s(pause_s: float, *, has_changed: bool) -> float:
    if has_changed:
        return SHORTEST_PAUSE_S
    return min(1.3 * pause_s, _LONGEST_PAUSE_S)


def least_pause_s(run_states: Iterable[RunState]) -> float:
    """What the runs' sites ask for."""
    return max((run_state.facts.spec.site.poll_interval_s or 0 for run_state in run_states), default=0)


def with_final_accounting(run_state: RunState) -> RunState:
    """sacct is a moment behind squeue, and several seconds for a very short job."""
    if not shutil.which("sacct"):
        return run_state
    for pause_s in _ACCOUNTING_PAUSES_S:
        awaits_rows = any(state.phase == OVER and not state.job.is_final for state in run_state.job_states.values())
        if run_state.staleness or not awaits_rows:
            break
        time.sleep(pause_s)
        run_state = observe_one(run_state.facts.run)
    return run_state


def _with_progress(run_state: RunState, current: facts.Facts) -> RunState:
    known = dataclasses.replace(run_state.facts, progress=current.progress, attempts=current.attempts)
    return dataclasses.replace(run_state, facts=known)


def _milestones(known: facts.Facts) -> object:
    """The facts whose change may mean a new state."""
    ends = [(job.key, [clock.ended for clock in job.clocks]) for job in known.jobs]
    steps = [checkpoint.step for checkpoint in known.checkpoints]
    return ends, known.outcome, known.evaluations, known.requests, steps
