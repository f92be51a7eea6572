"""A run's budget against its estimate."""

from jobctl.core.state import budget
from jobctl.core.store.spec import JobSpec
from jobctl.login.config.findings import Findings
from jobctl.login.estimate.run import Estimate


def check(findings: Findings, spec: JobSpec, estimate: Estimate | None, *, force: bool) -> None:
    allowed = spec.budget_gpu_hours
    if allowed is None:
        return
    if estimate and estimate.gpu_hours and estimate.gpu_hours.expected > allowed:
        cost = estimate.gpu_hours
        cause = f"the run needs {cost.low:.3g} to {cost.high:.3g} GPU-hours, and its budget is {allowed:.3g}"
        if cost.low > allowed and not force:
            remedy = "raise it, shorten the run, or add --force to stop at the budget"
            findings.add(("budget", "gpu_hours"), cause, remedy)
        else:
            findings.notes.append(cause)
    if spec.evaluating and spec.evaluating.in_own_job:
        held = budget.at_its_limit_gpu_hours(spec.eval)
        if held > allowed / 2:
            note = f"a waiting evaluation holds {held:.3g} GPU-hours of the budget; lower evaluation.resources.time"
            findings.notes.append(note)
