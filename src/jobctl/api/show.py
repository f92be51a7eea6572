"""One run in full."""

from typing import TYPE_CHECKING

from jobctl.api.locating import Reference, locate
from jobctl.core.reconcile.observe import observe_one

if TYPE_CHECKING:
    from jobctl.login.report.details import RunDetails


def show(run: Reference | None = None, *, cluster: str | None = None) -> "RunDetails":
    from jobctl.login.report import details

    return details.of(observe_one(locate(run, cluster)))
