"""Opening a shell in a job that runs."""

from collections.abc import Sequence

from jobctl.api.locating import Reference, locate_own
from jobctl.core.errors import refuse, suggest
from jobctl.core.reconcile.observe import observe_one
from jobctl.core.state.standing import RUNNING
from jobctl.login.submit import attended


def shell(
    run: Reference | None = None, command: Sequence[str] = (), *, node: str | None = None, cluster: str | None = None
) -> int:
    """A shell, or `command`, in the environment of the run's job. Returns its exit code."""
    view = observe_one(locate_own(run, cluster))
    running = [job for job in view.live_jobs if job.phase == RUNNING and job.job.stays]
    if not running:
        raise refuse(
            f"{view.facts.run.id} has no job running; it is {view.training.state}", "`jobctl debug FILE` starts one"
        )
    job = min(running, key=lambda each: each.job.submission.step is not None)
    if node and node not in job.job.stays[-1].nodes:
        raise refuse(f"job {job.job_id} is not on {node}", suggest(node, job.job.stays[-1].nodes))
    return attended.shell(view.facts.run, job, node, list(command))
