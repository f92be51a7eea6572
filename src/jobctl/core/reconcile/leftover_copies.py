"""Copies of the project whose job ended before it could deliver what it had written."""

from jobctl.core.project import copies
from jobctl.core.state.standing import RUNNING
from jobctl.core.state.view import View


def find(view: View) -> list[str]:
    """Their owners."""
    owners = [] if view.outage else copies.owners(view.facts.run)
    in_use = set() if view.has_ended else {copies.owner_of_launch(view.facts.launch)}
    for job in view.live_jobs:
        if job.job.submission.step is not None:
            in_use.add(job.job.key)
        elif job.phase == RUNNING:
            in_use.add(copies.owner_of_launch(job.job.submission.launch))
    known = {*view.standings, *map(copies.owner_of_launch, range(1, view.facts.launch + 1))}  # else it is newer
    return [owner for owner in owners if owner in known - in_use]


def deliver(view: View) -> None:
    for owner in find(view):
        from jobctl.core.project import delivery

        delivery.deliver(view.facts.run, owner)
