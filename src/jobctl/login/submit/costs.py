"""What a run that is about to be submitted will cost: in GPU-hours, in money, and of the grant."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from jobctl.core import units
from jobctl.core.backends.backend import backend_of
from jobctl.core.store.spec import Shape
from jobctl.login.submit.prepare import PreparedRun

if TYPE_CHECKING:
    from jobctl.login.accounting.ledger import Charge


@dataclass(frozen=True)
class Cost:
    gpu_hours: float
    basis: str  # estimate | budget | time_limit
    price: float | None  # None if the profile has none, or it rests on billing units that no job has shown yet
    currency: str | None
    grant_left_gpu_hours: float | None  # before this run
    grant_share: float | None  # of what is left. None if nothing is


def costs_of(runs: list[PreparedRun], grant_left_gpu_hours: list[float | None]) -> list[Cost | None]:
    """None for a run that SLURM does not charge, or of whose length nothing is known."""
    earlier = _billed_allocations(runs)
    return [_cost_of(run, left, earlier) for run, left in zip(runs, grant_left_gpu_hours, strict=True)]


def _cost_of(prepared: PreparedRun, grant_left_gpu_hours: float | None, earlier: "list[Charge]") -> Cost | None:
    known = _gpu_hours_and_basis(prepared)
    if known is None or not backend_of(prepared.spec).is_charged:
        return None
    gpu_hours, basis = known
    price = None
    currency = None
    stated = prepared.spec.train.price
    per_gpu_hour = _price_of_a_gpu_hour(prepared.spec.train, earlier)
    if stated and per_gpu_hour:
        price = gpu_hours * per_gpu_hour
        currency = stated.get("currency")
    share = None
    if grant_left_gpu_hours is not None and grant_left_gpu_hours > 0:
        share = gpu_hours / grant_left_gpu_hours
    return Cost(gpu_hours, basis, price, currency, grant_left_gpu_hours, share)


def _price_of_a_gpu_hour(shape: Shape, earlier: "list[Charge]") -> float | None:
    """SLURM names a job's billing units only once it has taken the job, so they come from the last job like it."""
    if not shape.price:
        return None
    for_the_gpu = shape.price.get("per_gpu_hour") or 0
    per_billing_hour = shape.price.get("per_billing_hour")
    if not per_billing_hour:
        return for_the_gpu
    for charge in earlier:
        is_alike = charge.partition == shape.sbatch.get("partition") and charge.gpu_type_asked == (shape.gpu_type or "")
        if is_alike and charge.billing_units:
            return for_the_gpu + per_billing_hour * charge.billing_units / charge.gpus
    return None


def _billed_allocations(runs: list[PreparedRun]) -> "list[Charge]":
    """The home's training allocations with GPUs, the newest first, if any price needs them."""
    prices = [run.spec.train.price for run in runs]
    if not any(price and price.get("per_billing_hour") for price in prices):
        return []
    from jobctl.login.accounting import ledger_reading  # slow to import

    charges = []
    for entry in ledger_reading.read([runs[0].home]).entries.values():
        charges += [charge for charge in entry.charges if charge.is_training and charge.is_whole_job and charge.gpus]
    return sorted(charges, key=lambda charge: charge.started_at, reverse=True)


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
