"""The other run's checkpoint that an experiment names, as `start_from: RUN[@…]` or `model.name: run:RUN[@…]`."""

from pathlib import Path
from typing import NamedTuple

from jobctl.core.errors import InputError
from jobctl.core.reconcile import pipelines
from jobctl.core.reconcile.observe import observe_one
from jobctl.core.state.run_state import RunState
from jobctl.core.store import checkpoints, homes
from jobctl.login.config.findings import dotted
from jobctl.login.config.load import LoadedExperiment


class NamedCheckpoint(NamedTuple):
    run_state: RunState
    which: str  # best | latest | a step
    step: int

    @property
    def folder(self) -> Path:
        return checkpoints.path(self.run_state.facts.run, self.step)


def locate(loaded: LoadedExperiment, home: Path) -> NamedCheckpoint | None:
    """None if the experiment names no other run."""
    parent = loaded.experiment.parent
    if parent is None:
        return None
    try:
        run_state = observe_one(homes.find([home, *homes.known_homes()], parent.run))
    except InputError as error:
        raise refusal(loaded, error.problems[0].cause, error.problems[0].remedy) from None
    with_optimizer = loaded.experiment.start_from is not None
    step, steps = pipelines.step_named(run_state, parent.which, with_optimizer=with_optimizer)
    if step is None:
        what = "checkpoint with an optimizer" if with_optimizer else "checkpoint"
        cause = f"{run_state.facts.run.id} has no {what} at {parent.which}"
        raise refusal(loaded, cause, f"it has steps: {steps or 'none'}")
    return NamedCheckpoint(run_state, parent.which, step)


def refusal(loaded: LoadedExperiment, cause: str, remedy: str) -> InputError:
    """At the key that names the parent."""
    key = ("model", "name") if loaded.experiment.start_from is None else ("start_from",)
    return loaded.findings.error_at(key, f"{dotted(key)}: {cause}", remedy)
