"""What pushing a run's model to the hub takes."""

import json

from jobctl.core.state.run_state import RunState
from jobctl.core.store import checkpoints
from jobctl.core.store.spec import Publishing


def arguments(run_state: RunState, target: Publishing) -> list[str]:
    """The arguments of the worker's `publish` role."""
    run = run_state.facts.run
    assert run_state.model_dir is not None
    push = target | {"message": f"{run.identity.name}, jobctl run {run.id}"}
    return [
        str(checkpoints.openable(run_state.model_dir)),
        json.dumps(push),
        str(run.publication(run_state.facts.launch)),
    ]
