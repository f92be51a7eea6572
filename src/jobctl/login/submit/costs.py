"""What a run that is about to be submitted will cost: in GPU-hours, in money, and of the grant."""

from dataclasses import dataclass

from jobctl.core import units
from jobctl.core.backends.backend import backend_of
from jobctl.login.submit.prepare import PreparedRun


@dataclass(frozen=True)
class Cost:
    gpu_hours: float
    basis: str  # estimate | budget | time_limit
    price: float | None  # None unless the profile prices the GPU-hour, and that alone
    currency: str | None
    grant_left_gpu_hours: float | None  # before this run
    grant_share: float | None  # of what is left. None if nothing is


def cost_of(prepared: PreparedRun, grant_left_gpu_hours: float | None) -> Cost | None:
    """None for a run that SLURM does not charge, or of whose length nothing is known."""
    known = _gpu_hours_and_basis(prepared)
    if known is None or not backend_of(prepared.spec).is_charged:
        return None
    gpu_hours, basis = known
    price = None
    currency = None
    stated = prepared.spec.train.price
    # SLURM names a job's billing units only once it has taken the job.
    if stated and stated.get("per_gpu_hour") and not stated.get("per_billing_hour"):
        price = gpu_hours * (stated["per_gpu_hour"] or 0)
        currency = stated.get("currency")
    share = None
    if grant_left_gpu_hours is not None and grant_left_gpu_hours > 0:
        share = gpu_hours / grant_left_gpu_hours
    return Cost(gpu_hours, basis, price, currency, grant_left_gpu_hours, share)


def _gpu_hours_and_basis(prepared: PreparedRun) -> tuple[float, str] | None:
    spec = prepared.spec
    budget = spec.budget_gpu_hours
    if prepared.estimate and prepared.estimate.gpu_hours:
        expected = prepared.estimate.gpu_hours.expected
        if budget is None or expected <= budget:
            return expected, "estimate"
    if budget is not None:
        return budget, "budget"
    try:
        time_limit_s = units.parse_duration_s(str(spec.train.sbatch.get("time")))
    except ValueError:  # there is none, or it is unlimited
        return None
    if not time_limit_s:
        return None
    return units.gpu_hours(spec.train.charged_gpus, time_limit_s), "time_limit"
