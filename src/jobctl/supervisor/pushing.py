"""push_to_hub, by whichever job first sees the run's model. What fails here waits for `jobctl publish`."""

import subprocess
import sys

from jobctl.core.backends import ranks
from jobctl.core.reconcile import publication
from jobctl.core.state.run_state import RunState
from jobctl.core.store import claims
from jobctl.supervisor import staging
from jobctl.supervisor.context import JobContext

_PATIENCE_S = 1800  # the GPUs are idle meanwhile


def push_if_due(context: JobContext, run_state: RunState) -> None:
    target = run_state.facts.spec.publishing
    if not target or not run_state.model_dir or context.spec.site.offline:
        return
    is_first_job_to_see_it = claims.take(context.run, f"publish-{run_state.facts.launch}")
    if not is_first_job_to_see_it:
        return
    stage = staging.stage_for(context, context.rank_variables, with_project=False)
    command = stage.command("publish", *publication.arguments(run_state, target))
    env = {name: value for name, value in stage.env.items() if not name.endswith("HF_HUB_OFFLINE")}
    context.say(f"pushing the model to {target['repository']}")
    if stage.needs_srun:
        process = ranks.start_beside(context.clock.nodes[0], command, env, sys.stderr)
    else:
        process = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL)
    try:
        process.communicate(timeout=_PATIENCE_S)
    except subprocess.TimeoutExpired:
        process.kill()
    if process.wait() != 0:
        context.say("warning: the model was not pushed; `jobctl publish` tries again")
