"""The cheapest change with which a run that has run out of GPU memory would fit."""

import shlex

from jobctl.core.debug_log import passing_over
from jobctl.core.errors import JobctlError
from jobctl.core.store.facts import Facts
from jobctl.login.estimate import NoEstimate
from jobctl.login.estimate import run as estimating
from jobctl.login.submit import reload


def advice(facts: Facts) -> str | None:
    """None where there is no estimate, or it finds nothing that fits."""
    if not facts.spec.trains or not facts.attempts:
        return None
    last = facts.attempts[-1]
    with passing_over(JobctlError, NoEstimate, OSError):  # its model or its data may be gone
        loaded = reload.load_again(facts, [], None)
        prepared = reload.prepare_again(facts, loaded, set(), new_code=False, check=False)
        inspection = prepared.inspection
        if inspection.model_config is None:
            return None
        lookups = estimating.Lookups(prepared.home, inspection.hub, inspection.tracer)
        failed = estimating.FailedWith(last.micro_batch, last.recomputes)
        remedy = estimating.remedy_after(failed, prepared.loaded, prepared.spec, inspection.model_config, lookups)
        if remedy:
            return f"by the estimate, the cheapest way to fit is to submit it with: {shlex.join(remedy.overrides)}"
    return None
