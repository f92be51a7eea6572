"""A run's budget against its estimate."""

from jobctl.core.state import budget
from jobctl.core.store.files import Json
from jobctl.core.store.spec import JobSpec
from jobctl.login.config.findings import Findings


def check(findings: Findings, spec: JobSpec, estimate: Json | None, *, force: bool) -> None:
    if (allowed := spec.budget_gpu_hours) is None:
        return
    cost = estimate["gpu_hours"] if estimate else None
    if cost and cost["expected"] > allowed:
        cause = f"the run needs {cost['low']:.3g} to {cost['high']:.3g} GPU-hours, and its budget is {allowed:.3g}"
        if cost["low"] > allowed and not force:
            findings.add(
                ("budget", "gpu_hours"), cause, "raise it, shorten the run, or add --force to stop at the budget"
            )
        else:
            findings.notes.append(cause)
    held = budget.at_its_limit_gpu_hours(spec.eval) if spec.evaluating and spec.evaluating.in_own_job else 0
    if held > allowed / 2:
        findings.notes.append(
            f"a waiting evaluation holds {held:.3g} GPU-hours of the budget; lower evaluation.resources.time"
        )
