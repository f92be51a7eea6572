"""Copies of the project whose job ended before it could deliver what it had written."""

from jobctl.core.project import copies
from jobctl.core.state.job_state import RUNNING
from jobctl.core.state.run_state import RunState


def find(run_state: RunState) -> list[str]:
    """Their owners."""
    owners = [] if run_state.outage else copies.owners(run_state.facts.run)
    in_use = set() if run_state.has_ended else {copies.owner_of_launch(run_state.facts.launch)}
    for job in run_state.live_jobs:
        if job.job.submission.step is not None:
            in_use.add(job.job.key)
        elif job.phase == RUNNING:
            in_use.add(copies.owner_of_launch(job.job.submission.launch))
    known = {
        *run_state.job_states,
        *map(copies.owner_of_launch, range(1, run_state.facts.launch + 1)),
    }  # else it is newer
    return [owner for owner in owners if owner in known - in_use]


def deliver(run_state: RunState) -> None:
    for owner in find(run_state):
        from jobctl.core.project import delivery

        delivery.deliver(run_state.facts.run, owner)
