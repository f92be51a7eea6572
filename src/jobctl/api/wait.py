"""Keeping up with a run while it goes on."""

import dataclasses
import itertools
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterator

from jobctl.api.locating import Reference, locate
from jobctl.core.errors import JobctlError
from jobctl.core.reconcile.observe import observe, observe_one
from jobctl.core.reconcile.outstanding import reconcile
from jobctl.core.state.job_state import OVER
from jobctl.core.state.run_state import RunState
from jobctl.core.store import facts
from jobctl.core.store.run import Run
from jobctl.login.report import details
from jobctl.login.report import status as statuses
from jobctl.login.report.details import RunDetails
from jobctl.login.report.status import RunStatus

_TICK_S, _PATIENT_TICK_S, _EAGER_FOR_S = 0.5, 2.0, 120
_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 60.0
_READ_EACH_TICK = 32  # runs, in turn, so that a large sweep is no burden on a shared file system
_PAUSE_FOR_EACH_RUN_S = 0.25  # among many runs, one has always just changed
_ACCOUNTING_PAUSES_S = (0.5, 1, 2, 3)


def wait(
    run: Reference | None = None,
    *,
    timeout_s: float | None = None,
    on_update: Callable[[RunStatus], None] | None = None,
    cluster: str | None = None,
) -> RunDetails:
    """Returns once training and its evaluations have ended, however they ended."""
    found, began = locate(run, cluster), time.monotonic()
    for run_state in follow(found, reconcile):
        if on_update:
            on_update(statuses.of(run_state))
        if run_state.settled:
            break
        if timeout_s is not None and time.monotonic() - began > timeout_s:
            raise JobctlError(
                f"{found.id} has not settled after {timeout_s:g} s; training is {run_state.training.state}"
            )
    return details.of(with_final_accounting(run_state))


def follow(run: Run, look: Callable[[Run], RunState]) -> Iterator[RunState]:
    return (run_state for (run_state,) in follow_all([look(run)], lambda runs: list(map(look, runs))))


def follow_all(
    first: list[RunState], look: Callable[[list[Run]], list[RunState]] = observe
) -> Iterator[list[RunState]]:
    """Keeps reading the runs' files. SLURM is asked, once for all, when they change, and else ever more rarely."""
    run_states = {run_state.facts.run.dir: run_state for run_state in first}
    turns = deque(run_states)
    pause_s, changed = _SHORTEST_PAUSE_S, False
    began = looked_at = time.monotonic()
    while True:
        yield list(run_states.values())
        eager = time.monotonic() - began < _EAGER_FOR_S
        time.sleep(_TICK_S if eager else _PATIENT_TICK_S)
        turns = deque(key for key in turns if not run_states[key].settled)
        for key in itertools.islice(turns, _READ_EACH_TICK):
            known, current = run_states[key].facts, facts.read(run_states[key].facts.run)
            changed |= _milestones(current) != _milestones(known)
            known = dataclasses.replace(known, progress=current.progress, attempts=current.attempts)
            run_states[key] = dataclasses.replace(run_states[key], facts=known)
        turns.rotate(-_READ_EACH_TICK)
        crowd_s = min(_PAUSE_FOR_EACH_RUN_S * len(turns), _LONGEST_PAUSE_S)
        least_s = max([crowd_s, *(run_states[key].facts.spec.site.poll_interval_s or 0 for key in turns)])
        if time.monotonic() - looked_at >= max(least_s, 0 if changed else pause_s):
            pause_s = _SHORTEST_PAUSE_S if changed else min(1.3 * pause_s, _LONGEST_PAUSE_S)
            run_states |= {
                run_state.facts.run.dir: run_state for run_state in look([run_states[key].facts.run for key in turns])
            }
            looked_at, changed = time.monotonic(), False


def with_final_accounting(run_state: RunState) -> RunState:
    """sacct is a moment behind squeue, and several seconds for a very short job."""
    for pause_s in _ACCOUNTING_PAUSES_S if shutil.which("sacct") else ():
        if run_state.staleness or all(
            each.job.is_final or each.phase != OVER for each in run_state.job_states.values()
        ):
            break
        time.sleep(pause_s)
        run_state = observe_one(run_state.facts.run)
    return run_state


def _milestones(known: facts.Facts) -> object:
    stays = [(job.key, [stay.ended for stay in job.stays]) for job in known.jobs]
    return stays, known.outcome, known.evaluations, known.requests, [each.step for each in known.checkpoints]
