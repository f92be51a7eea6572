"""One run in full."""

from jobctl.api.locating import Reference, locate
from jobctl.core.reconcile.observe import observe_one
from jobctl.login.report import details
from jobctl.login.report.details import RunDetails


def show(run: Reference | None = None, *, cluster: str | None = None) -> RunDetails:
    """All that is known of a run: its attempts, checkpoints, scores and hours."""
    return details.describe(observe_one(locate(run, cluster)))
