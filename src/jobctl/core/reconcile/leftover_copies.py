"""Copies of the project whose job ended before it could deliver what it had written."""

from jobctl.core.project import copies
from jobctl.core.state.job_state import RUNNING
from jobctl.core.state.run_state import RunState


def find(run_state: RunState) -> list[str]:
    """The owners of the copies that no job uses any more."""
    if run_state.outage:
        return []
    # A copy of any other owner is newer than this state.
    known_owners = set(run_state.job_states)
    for launch in range(1, run_state.facts.launch + 1):
        known_owners.add(copies.owner_of_launch(launch))
    idle_owners = known_owners - _owners_at_work(run_state)
    return [owner for owner in copies.owners(run_state.facts.run) if owner in idle_owners]


def _owners_at_work(run_state: RunState) -> set[str]:
    owners = set()
    if not run_state.has_ended:
        owners.add(copies.owner_of_launch(run_state.facts.launch))
    for job_state in run_state.live_jobs:
        if not job_state.job.is_training:
            owners.add(job_state.job.key)
        elif job_state.phase == RUNNING:
            owners.add(copies.owner_of_launch(job_state.job.submission.launch))
    return owners


def deliver(run_state: RunState) -> None:
    for owner in find(run_state):
        from jobctl.core.project import delivery  # which loads zipfile, and is seldom needed

        delivery.deliver(run_state.facts.run, owner)
