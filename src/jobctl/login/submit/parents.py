"""The other run's checkpoint that an experiment names, as `start_from: RUN[@…]` or `model.name: run:RUN[@…]`."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from jobctl.core.errors import InputError, Problem
from jobctl.core.store import checkpoints, homes
from jobctl.login.config.document import KeyPath
from jobctl.login.config.findings import dotted
from jobctl.login.config.inputs import RUN_PREFIX
from jobctl.login.config.load import LoadedExperiment

if TYPE_CHECKING:
    from jobctl.core.state.run_state import RunState


@dataclass(frozen=True)
class NamedCheckpoint:
    key: KeyPath
    run_state: "RunState"
    which: str  # best | latest | a step
    step: int

    @property
    def folder(self) -> Path:
        return checkpoints.path(self.run_state.facts.run, self.step)


def locate(loaded: LoadedExperiment, home: Path) -> NamedCheckpoint | None:
    """None if the experiment names no other run."""
    experiment = loaded.experiment
    with_optimizer = experiment.start_from is not None
    reference = experiment.start_from or experiment.model.name or ""
    if not (with_optimizer or reference.startswith(RUN_PREFIX)):
        return None
    from jobctl.core.reconcile import pipelines  # most submissions can do without
    from jobctl.core.reconcile.observe import observe_one

    key = ("start_from",) if with_optimizer else ("model", "name")
    name, at, which = reference.removeprefix(RUN_PREFIX).rpartition("@")
    if not at:
        name, which = which, "latest"
    try:
        run_state = observe_one(homes.find([home, *homes.known_homes()], name))
    except InputError as error:
        raise problem(loaded, key, error.problems[0].cause, error.problems[0].remedy) from None
    step, steps = pipelines.step_named(run_state, which, with_optimizer=with_optimizer)
    if step is None:
        what = "checkpoint with an optimizer" if with_optimizer else "checkpoint"
        raise problem(
            loaded, key, f"{run_state.facts.run.id} has no {what} at {which}", f"it has steps: {steps or 'none'}"
        )
    return NamedCheckpoint(key, run_state, which, step)


def problem(loaded: LoadedExperiment, key: KeyPath, cause: str, remedy: str) -> InputError:
    return InputError(Problem(loaded.findings.where(key), f"{dotted(key)}: {cause}", remedy))
