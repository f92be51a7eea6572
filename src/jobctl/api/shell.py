"""Opening a shell in a job that runs."""

from collections.abc import Sequence

from jobctl.api.locating import Reference, locate_own
from jobctl.core.errors import refuse, suggest
from jobctl.core.reconcile.observe import observe_one
from jobctl.core.state.job_state import RUNNING
from jobctl.login.submit import attended


def shell(
    run: Reference | None = None, command: Sequence[str] = (), *, node: str | None = None, cluster: str | None = None
) -> int:
    """A shell, or `command`, in the environment of the run's job. Returns its exit code."""
    run_state = observe_one(locate_own(run, cluster))
    running = [job for job in run_state.live_jobs if job.phase == RUNNING and job.job.clocks]
    if not running:
        cause = f"{run_state.facts.run.id} has no job running; it is {run_state.training.state}"
        raise refuse(cause, "`jobctl debug FILE` starts one")
    training = [live for live in running if live.job.submission.step is None]
    job = (training or running)[0]
    if node and node not in job.job.clocks[-1].nodes:
        raise refuse(f"job {job.job_id} is not on {node}", suggest(node, job.job.clocks[-1].nodes))
    return attended.shell(run_state.facts.run, job, node, list(command))
