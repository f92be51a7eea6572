"""Why a run failed or waits."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from jobctl.api.locating import Reference, locate
from jobctl.core.reconcile.observe import observe, observe_one
from jobctl.core.store import groups

if TYPE_CHECKING:
    from jobctl.login.report.why import Explanation


def why(run_or_log: Reference | None = None, *, cluster: str | None = None) -> "Explanation":
    from jobctl.core.diagnosis import first_cause
    from jobctl.login.report import why as explanations

    if run_or_log is not None and os.path.isfile(run_or_log):
        return explanations.of_diagnosis(first_cause.of_log(Path(run_or_log)))
    run_state = observe_one(locate(run_or_log, cluster))
    group = groups.of(run_state.facts.run) if run_state.training.awaits_first_job else None
    is_stalled = group is not None and not any(each.live_jobs for each in observe(group.runs()))
    return explanations.of(run_state, is_stalled=is_stalled)
