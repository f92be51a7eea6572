"""What pushing a run's model to the hub takes."""

import json

from jobctl.core.state.view import View
from jobctl.core.store import checkpoints
from jobctl.core.store.files import Json


def arguments(view: View, target: Json) -> list[str]:
    """For the `publish` role."""
    run = view.facts.run
    assert view.model_dir is not None
    wish = target | {"message": f"{run.identity.name}, jobctl run {run.id}"}
    return [str(checkpoints.openable(view.model_dir)), json.dumps(wish), str(run.publication(view.facts.launch))]
