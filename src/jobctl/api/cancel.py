"""Ending a run."""

from jobctl.api.locating import Reference, locate_own
from jobctl.core.reconcile import cancelling, news
from jobctl.core.reconcile.observe import observe_one
from jobctl.core.reconcile.outstanding import reconcile
from jobctl.login.report import details
from jobctl.login.report.details import RunDetails


def cancel(run: Reference, *, cluster: str | None = None) -> RunDetails:
    """Ends training and its evaluations, for good. A run that has settled is left as it is."""
    located = locate_own(run, cluster)
    run_state = observe_one(located)
    if run_state.settled and not run_state.training.awaits_first_job:  # which a `submit` may be about to queue
        return details.describe(run_state)
    cancelling.cancel([run_state])
    run_state = reconcile(located)  # for the runs that follow it, and what its job left behind
    news.tell_if_sweep_has_ended(run_state)
    return details.describe(run_state)
