"""One run, reduced to what accounting needs of it. These are tuples, since an index holds many thousands.

They are also all that is kept of a deleted run, so a new field needs a default.
"""

import functools
import re
from typing import Any, NamedTuple

from jobctl.core.backends.queries import gpu_type_in
from jobctl.core.debug_log import passing_over
from jobctl.core.state import training, waste
from jobctl.core.state.energy import Use
from jobctl.core.state.hours import Trace
from jobctl.core.state.job_state import JobState
from jobctl.core.state.run_state import RunState
from jobctl.core.state.waste import Loss
from jobctl.core.store import attempts, files, jobs, spec, tags
from jobctl.core.store import spec as specs
from jobctl.core.store.jobs import Allocation, Job
from jobctl.core.store.run import Run
from jobctl.core.store.spec import Shape
from jobctl.login.report import energy

_LOG_TAIL_BYTES = 16_000


class Price(NamedTuple):
    per_gpu_hour: float | None
    per_billing_hour: float | None
    currency: str


class Charge(NamedTuple):
    """One allocation."""

    started_at: float
    ended_at: float  # or now
    elapsed_s: float
    gpus: int
    billing_units: float | None
    is_training: bool
    is_charged: bool
    by_clock: bool
    job_id: str | None
    is_whole_job: bool  # and not a step in the user's own
    account: str
    partition: str
    gpu_type: str  # as SLURM names it, or else as it was asked for
    gpu_type_asked: str
    price: Price | None  # as recorded with the launch
    losses: list[Loss]
    energy: Use


class Entry(NamedTuple):
    """One run."""

    id: str
    name: str
    user: str
    group: str
    group_name: str | None
    outcome: str
    tags: list[str]
    charges: list[Charge]

    @property
    def has_ended(self) -> bool:
        return training.is_ending(self.outcome)

    @property
    def elapsed_s(self) -> float:
        return sum(charge.elapsed_s for charge in self.charges)


def entry_from_json(stored: list[Any]) -> Entry:
    *about_run, charges = stored
    return Entry._make([*about_run, [_charge_from_json(charge) for charge in charges]])


def _charge_from_json(stored: list[Any]) -> Charge:
    *about_allocation, price, losses, use = stored
    if price is not None:
        price = Price._make(price)
    return Charge._make([*about_allocation, price, [Loss._make(loss) for loss in losses], Use._make(use)])


def price_from(stated: specs.Price | None) -> Price | None:
    """None unless a profile's `price` states an amount."""
    if not stated:
        return None
    price = Price(stated.get("per_gpu_hour"), stated.get("per_billing_hour"), stated.get("currency") or "")
    if price.per_gpu_hour is None and price.per_billing_hour is None:
        return None
    return price


def entry_of(run_state: RunState) -> Entry:
    facts = run_state.require_whole().facts
    run = facts.run
    evidence = _read_evidence(run_state)
    specs = {(facts.launch, 0): facts.spec}  # by launch and amendment
    charges = []
    for job in run_state.job_states.values():
        launch = job.job.submission.launch
        amendment = job.job.submission.amendment
        if (launch, amendment) not in specs:
            specs[launch, amendment] = spec.read(run, launch, amendment)
        shape = specs[launch, amendment].shape(evaluating=not job.job.is_training)
        if job.job.submission.prepares:
            shape = specs[launch, amendment].prepare or shape
        for allocation in job.allocations:
            losses = waste.losses(run_state, job, allocation, evidence)
            charges.append(_charge(job, shape, allocation, losses, energy.of_allocation(run_state, job, allocation)))
    return Entry(
        id=run.id,
        name=run.identity.name,
        user=run.identity.user,
        group=run.group_id or "",
        group_name=run.identity.origin.get("group_name"),
        outcome=run_state.training.state,
        tags=tags.read(run).applied_to(facts.launch_record),
        charges=charges,
    )


def _read_evidence(run_state: RunState) -> waste.Evidence:
    run = run_state.facts.run
    traces = []
    for attempt in run_state.facts.attempts:
        timeline = attempts.read_timeline(run, attempt.number)
        traces.append(Trace(attempt, timeline, attempts.read_progress(run, attempt.number)))
    return waste.Evidence(traces, _failed_launches(run_state), functools.partial(_cause_in_log, run))


def _failed_launches(run_state: RunState) -> range:
    """A run that completed, was resumed and then failed has still given its first result."""
    if run_state.training.state != "failed":
        return range(0)
    facts = run_state.facts
    completed = [launch for launch in range(1, facts.launch) if attempts.has_completed(facts.run, launch)]
    return range(max(completed, default=0) + 1, facts.launch + 1)


def _cause_in_log(run: Run, job_key: str) -> str | None:
    with passing_over(PermissionError):
        tail = files.read_tail(jobs.log_path(run, job_key), _LOG_TAIL_BYTES).decode(errors="replace")
        causes: list[str] = re.findall(r"jobctl: error \[(\w+)\]", tail)
        if causes:
            return causes[-1]
    return None


def _charge(job: JobState, shape: Shape, allocation: Allocation, losses: list[Loss], use: Use) -> Charge:
    started_at = allocation.started_at or 0
    return Charge(
        started_at=started_at,
        ended_at=started_at + allocation.elapsed_s,
        elapsed_s=allocation.elapsed_s,
        gpus=allocation.gpus,
        billing_units=_billing_units(job.job, allocation),
        is_training=job.job.is_training,
        is_charged=job.backend.is_charged,
        by_clock=allocation.source == "clock",
        job_id=job.job_id,
        is_whole_job=job.backend.is_own_job,
        account=allocation.account,
        partition=allocation.partition,
        gpu_type=gpu_type_in(allocation.tres) or shape.gpu_type or "",
        gpu_type_asked=shape.gpu_type or "",
        price=price_from(shape.price),
        losses=losses,
        energy=use,
    )


def _billing_units(job: Job, allocation: Allocation) -> float | None:
    """Where SLURM does not account GPUs, the clock counts those, but SLURM's row still has the billing."""
    row = allocation
    scale = 1.0
    if allocation.source == "clock" and allocation.elapsed_s:
        row = _slurms_row_for(job, allocation) or allocation
        scale = row.elapsed_s / allocation.elapsed_s
    stated = re.search(r"(?:^|,)billing=(\d+)(?:,|$)", row.tres)
    if stated is None:
        return None
    return int(stated[1]) * scale


def _slurms_row_for(job: Job, by_clock: Allocation) -> Allocation | None:
    if job.accounting is None:
        return None
    middle = (by_clock.started_at or 0) + by_clock.elapsed_s / 2
    for row in job.accounting.rows:
        if row.started_at is not None and row.started_at <= middle <= (row.ended_at or 0):
            return row
    return None
