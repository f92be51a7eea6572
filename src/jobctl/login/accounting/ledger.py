"""One run, reduced to what accounting needs of it. These are tuples, since an index holds many thousands."""

import re
from typing import NamedTuple

from jobctl.core.state import waste
from jobctl.core.state.run_state import RunState
from jobctl.core.state.waste import Loss
from jobctl.core.store import spec
from jobctl.core.store.files import Json
from jobctl.core.store.jobs import Allocation, Job
from jobctl.core.store.spec import Shape


class Price(NamedTuple):
    per_gpu_hour: float | None
    per_billing_hour: float | None
    currency: str


class Charge(NamedTuple):
    """One allocation."""

    started_at: float
    ended_at: float  # or now; more than `elapsed_s` later if the job was suspended
    elapsed_s: float
    gpus: int
    billing_units: float | None
    is_training: bool
    is_local: bool
    by_clock: bool
    account: str
    partition: str
    gpu_type: str  # as SLURM names it, or else as it was asked for
    gpu_type_asked: str
    price: Price | None  # as recorded with the launch
    losses: list[Loss]


class Entry(NamedTuple):
    id: str
    name: str
    user: str
    group: str
    group_name: str | None
    outcome: str
    charges: list[Charge]


def price_from(stated: Json | None) -> Price | None:
    price = stated and Price(stated.get("per_gpu_hour"), stated.get("per_billing_hour"), stated.get("currency") or "")
    return price if price and (price.per_gpu_hour is not None or price.per_billing_hour is not None) else None


def entry_of(run_state: RunState) -> Entry:
    run, losses = run_state.require_whole().facts.run, waste.losses(run_state)
    specs = {(run_state.facts.launch, 0): run_state.facts.spec}
    charges = []
    for key, job in run_state.job_states.items():
        own = job.job.submission
        if (own.launch, own.amendment) not in specs:
            specs[own.launch, own.amendment] = spec.read(run, own.launch, own.amendment)
        shape = specs[own.launch, own.amendment].shape(evaluating=own.step is not None)
        charges += [
            _charge(job.job, shape, each, lost) for each, lost in zip(job.allocations, losses[key], strict=True)
        ]
    identity, origin = run.identity, run.identity.origin
    group, outcome = origin.get("group") or "", run_state.training.state
    return Entry(identity.id, identity.name, identity.user, group, origin.get("group_name"), outcome, charges)


def _charge(job: Job, shape: Shape, allocation: Allocation, losses: list[Loss]) -> Charge:
    started_at = allocation.started_at or 0
    types = sorted(re.findall(r"(?:^|,)gres/gpu:([^=,]+)=", allocation.tres))
    return Charge(
        started_at=started_at,
        ended_at=max(started_at + allocation.elapsed_s, allocation.ended_at or 0),
        elapsed_s=allocation.elapsed_s,
        gpus=allocation.gpus,
        billing_units=_billing_units(job, allocation),
        is_training=job.submission.step is None,
        is_local=job.submission.backend == "local",
        by_clock=allocation.source == "clock",
        account=allocation.account,
        partition=allocation.partition,
        gpu_type="+".join(types) or shape.gpu_type or "",
        gpu_type_asked=shape.gpu_type or "",
        price=price_from(shape.price),
        losses=losses,
    )


def _billing_units(job: Job, allocation: Allocation) -> float | None:
    """Where SLURM does not account GPUs, the clock counts those, but SLURM's row still has the billing."""
    row, scale = allocation, 1.0
    if allocation.source == "clock" and allocation.elapsed_s and job.accounting:
        middle = (allocation.started_at or 0) + allocation.elapsed_s / 2
        rows = [each for each in job.accounting.rows if each.started_at is not None]
        row = next((each for each in rows if (each.started_at or 0) <= middle <= (each.ended_at or 0)), row)
        scale = row.elapsed_s / allocation.elapsed_s
    stated = re.search(r"(?:^|,)billing=(\d+)(?:,|$)", row.tres)
    return int(stated[1]) * scale if stated else None
