"""Waiting for a run."""

import time
from collections.abc import Callable

from jobctl.api.following import follow, with_final_accounting
from jobctl.api.locating import Reference, locate
from jobctl.core.errors import JobctlError
from jobctl.core.reconcile.outstanding import reconcile
from jobctl.login.report import details
from jobctl.login.report import status as statuses
from jobctl.login.report.details import RunDetails
from jobctl.login.report.status import RunStatus


def wait(
    run: Reference | None = None,
    *,
    timeout_s: float | None = None,
    on_update: Callable[[RunStatus], None] | None = None,
    cluster: str | None = None,
) -> RunDetails:
    """Returns once training and its evaluations have ended, however they ended."""
    located = locate(run, cluster)
    began = time.monotonic()
    for run_state in follow(located, reconcile):
        if on_update:
            on_update(statuses.summarise(run_state))
        if run_state.settled:
            break
        if timeout_s is not None and time.monotonic() - began > timeout_s:
            state = run_state.training.state
            raise JobctlError(f"{located.id} has not settled after {timeout_s:g} s; training is {state}")
    return details.describe(with_final_accounting(run_state))
