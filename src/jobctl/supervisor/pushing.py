"""push_to_hub, by whichever job first sees the run's model. What fails here waits for `jobctl publish`."""

import subprocess
import sys

from jobctl.core.backends import ranks
from jobctl.core.reconcile import publication
from jobctl.core.state.view import View
from jobctl.core.store import claims
from jobctl.supervisor import staging
from jobctl.supervisor.post import Post

_PATIENCE_S = 1800  # the GPUs are idle meanwhile


def push_if_due(post: Post, view: View) -> None:
    target = view.facts.spec.publishing
    if not target or not view.model_dir or post.spec.site.offline:
        return
    if not claims.take(post.run, f"publish-{view.facts.launch}"):
        return
    stage = staging.of(post, with_project=False)
    command = stage.command("publish", *publication.arguments(view, target))
    env = {name: value for name, value in stage.env.items() if not name.endswith("HF_HUB_OFFLINE")}
    post.say(f"pushing the model to {target['repository']}")
    if stage.needs_srun:
        process = ranks.start_beside(post.stay.nodes[0], command, env, sys.stderr)
    else:
        process = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL)
    try:
        process.communicate(timeout=_PATIENCE_S)
    except subprocess.TimeoutExpired:
        process.kill()
    if process.wait():
        post.say("warning: the model was not pushed; `jobctl publish` tries again")
