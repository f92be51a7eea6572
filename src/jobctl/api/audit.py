"""Where the GPU-hours of any SLURM jobs went. This writes nothing, and needs no profile, home or run."""

import os
import re
import time
from datetime import datetime
from pathlib import Path

from jobctl.api.locating import homes_to_search
from jobctl.core.backends import clusters, history
from jobctl.core.backends.commands import CommandFailed, CommandMissing
from jobctl.core.backends.queries import NoAccounting
from jobctl.core.errors import SchedulerError, refuse, suggest
from jobctl.core.store.run import current_user
from jobctl.login.accounting import audit as audits
from jobctl.login.accounting import periods
from jobctl.login.accounting.audit import Audit
from jobctl.login.accounting.verdicts import Judge

_DEFAULT_SPAN_S = 30 * 86400


def audit(
    *,
    user: str | None = None,
    account: str | None = None,
    since: str | datetime | None = None,
    until: str | datetime | None = None,
    by: str = "cause",
    logs: bool = True,
    cluster: str | None = None,
) -> Audit:
    """Your own jobs, or those of `user` or `account`: each a name, or several with commas between them.

    `since` and `until` are as in `usage`, but the period is 30 days unless `since` is given.
    """
    groupings = [*audits.GROUPINGS, audits.BY_JOB]
    if by not in groupings:
        raise refuse(f"an audit cannot be grouped by {by!r}", suggest(by, groupings))
    if user is None and account is None:
        user = current_user()
    selection = history.Selection(_names(user, "--user"), _names(account, "--account"))
    start, end = periods.between(since, until)
    if start is None:
        start = (end or int(time.time())) - _DEFAULT_SPAN_S
    judge = Judge(homes_to_search(cluster), reads_logs=logs)
    try:
        with clusters.on(_slurm_cluster(cluster)):
            allocations = history.allocations(selection, start, end, in_detail=True)
            return audits.audit(allocations, selection, periods.Period(start, end), by, judge)
    except CommandMissing as error:
        raise SchedulerError(f"{error}\n  run `jobctl audit` on a login node of your cluster") from None
    except NoAccounting:
        cause = "this cluster keeps no records of its jobs, so there is nothing to audit"
        raise SchedulerError(f"{cause}\n  `jobctl usage` counts the runs of jobctl by their own clock") from None
    except CommandFailed as error:
        raise SchedulerError(f"sacct failed: {error}\n  check the names given, or try again later") from None


def _names(text: str | None, option: str) -> tuple[str, ...]:
    if text is None:
        return ()
    names = tuple(text.split(","))
    if not all(re.fullmatch(r"\S+", name) for name in names):
        raise refuse(f"{option} cannot be {text!r}", "give a name, or several with commas between them")
    return names


def _slurm_cluster(cluster: str | None) -> str | None:
    """The one that the profile, if there is one, sends its jobs to."""
    name = cluster or os.environ.get("JOBCTL_CLUSTER")
    if not name:
        return os.environ.get("SLURM_CLUSTERS")
    from jobctl.login.config.load import load_profile  # pydantic is slow to import
    from jobctl.login.jobspec import site

    return site.cluster_named(load_profile(name, Path.cwd()))
