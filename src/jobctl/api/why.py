"""Why a run failed or waits."""

import dataclasses
import os
from pathlib import Path

from jobctl.api.locating import Reference, locate
from jobctl.core.diagnosis import first_cause
from jobctl.core.reconcile.observe import observe, observe_one
from jobctl.core.state.run_state import RunState
from jobctl.core.store import groups
from jobctl.login.report import why as explanations
from jobctl.login.report.why import Explanation


def why(run_or_log: Reference | None = None, *, cluster: str | None = None) -> Explanation:
    """The first cause in a run or in any log file, with its remedy."""
    if run_or_log is not None and os.path.isfile(run_or_log):
        return explanations.explain_diagnosis(first_cause.diagnose_log(Path(run_or_log)))
    run_state = observe_one(locate(run_or_log, cluster))
    explanation = explanations.explain(run_state, is_stalled=_is_stalled(run_state))
    if explanation.cause != "gpu_oom" or run_state.training.state != "failed":
        return explanation
    from jobctl.login.submit import memory_remedy  # which takes the time of a `submit` to import

    return dataclasses.replace(explanation, advice=memory_remedy.advice(run_state.facts) or explanation.advice)


def _is_stalled(run_state: RunState) -> bool:
    """Whether it waits its turn in a group that has no job left to queue it."""
    if not run_state.training.awaits_first_job:
        return False
    group = groups.group_of(run_state.facts.run)
    return group is not None and not any(member.live_jobs for member in observe(group.runs()))
