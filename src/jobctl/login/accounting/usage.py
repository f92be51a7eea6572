"""GPU-hours over many runs: by row and period, with what they cost and what was wasted."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from jobctl.core.state import waste
from jobctl.core.units import iso_time
from jobctl.login.accounting.ledger import Charge, Entry, Price
from jobctl.login.accounting.ledger_reading import Ledger, Unread
from jobctl.login.report.status import GpuHours

# A row's key and name, from a run, one of its allocations, and the moment from which that is counted.
GROUPINGS: dict[str, Callable[[Entry, Charge, float], tuple[str, str | None]]] = {
    "run": lambda entry, _, __: (entry.id, entry.name),
    "name": lambda entry, _, __: (entry.name, None),
    "sweep": lambda entry, _, __: (entry.group, entry.group_name),
    "user": lambda entry, _, __: (entry.user, None),
    "account": lambda _, charge, __: (charge.account, None),
    "partition": lambda _, charge, __: (charge.partition, None),
    "gpu_type": lambda _, charge, __: (charge.gpu_type, None),
    "outcome": lambda entry, _, __: (entry.outcome, None),
    "month": lambda _, __, moment: (time.strftime("%Y-%m", time.localtime(moment)), None),
}


@dataclass(frozen=True)
class Waste:
    """GPU-hours. The five kinds add up to the total, and so do the causes."""

    total: float
    redone: float
    stalls: float
    false_starts: float
    failed_runs: float
    failed_evaluations: float
    causes: list["WasteCause"]  # the largest first


@dataclass(frozen=True)
class WasteCause:
    kind: str
    cause: str
    gpu_hours: float


@dataclass(frozen=True)
class Totals:
    runs: int
    gpu_hours: GpuHours
    source: str
    billing_hours: float | None  # SLURM's billing units × hours
    cost: dict[str, float]  # by currency
    gpu_hours_without_billing: float
    gpu_hours_without_price: float
    wasted: Waste


@dataclass(frozen=True)
class UsageRow(Totals):
    key: str  # the run's id, the user's name and so on
    name: str | None  # of the run or the sweep, when grouped by those


@dataclass(frozen=True)
class Usage(Totals):
    by: str
    since: str | None
    until: str | None
    stale: bool
    unread: list[Unread]
    rows: list[UsageRow]


@dataclass(frozen=True)
class PriceList:
    """A profile's prices, for the launches that recorded none."""

    default: Price | None = None
    by_gpu_type: dict[str, Price | None] = field(default_factory=dict)

    def of(self, charge: Charge) -> Price | None:
        if charge.is_local:  # no centre bills for it
            return None
        listed = self.by_gpu_type
        return charge.price or listed.get(charge.gpu_type_asked) or listed.get(charge.gpu_type) or self.default


def of(ledger: Ledger, by: str, since: float | None, until: float | None, prices: PriceList) -> Usage:
    """The period includes `since`, and ends just before `until`."""
    whole, row_of = _Tally(), GROUPINGS[by]
    tallies: dict[str, _Tally] = defaultdict(_Tally)
    names = {}
    for _, entry in sorted(ledger.entries.items()):  # so that the index cannot change a sum's last digit
        for charge in entry.charges:
            price = prices.of(charge)
            for moment, begin, end in _pieces(charge, since, until, monthly=by == "month"):
                key, name = row_of(entry, charge, moment)
                names[key] = name
                tallies[key].add(entry, charge, price, begin, end)
                whole.add(entry, charge, price, begin, end)
    rows = [UsageRow(**vars(tallies.pop(key).totals()), key=key, name=names[key]) for key in sorted(tallies)]
    return Usage(
        **vars(whole.totals()),
        by=by,
        since=iso_time(since),
        until=iso_time(until),
        stale=ledger.stale,
        unread=ledger.unread,
        rows=rows,
    )


def spent(ledger: Ledger, *, account: str | None, since: float | None) -> float:
    """The GPU-hours of everyone's SLURM jobs, running ones included. SLURM ignores the case of an account."""
    return sum(
        charge.gpus * charge.elapsed_s * (end - begin) / 3600
        for entry in ledger.entries.values()
        for charge in entry.charges
        if not charge.is_local and (account is None or charge.account.lower() == account.lower())
        for _, begin, end in _pieces(charge, since, None, monthly=False)
    )


def _pieces(
    charge: Charge, since: float | None, until: float | None, *, monthly: bool
) -> Iterator[tuple[float, float, float]]:
    """What lies in the period: the moment at which each piece begins, and its edges as shares of the allocation."""
    started_at, span_s = charge.started_at, charge.ended_at - charge.started_at
    since, until = -math.inf if since is None else since, math.inf if until is None else until
    if not span_s and since <= started_at < until:
        yield started_at, 0.0, 1.0
    begin, last = max(started_at, since), min(charge.ended_at, until)
    while begin < last:
        end = min(last, _end_of_month(*time.localtime(begin)[:2])) if monthly else last
        yield begin, (begin - started_at) / span_s, (end - started_at) / span_s
        begin = end


def _end_of_month(year: int, month: int) -> float:
    """In local time, as sreport has it."""
    return time.mktime((year + month // 12, month % 12 + 1, 1, 0, 0, 0, 0, 0, -1))


class _Tally:
    def __init__(self) -> None:
        self.runs = 0
        self.last_entry: Entry | None = None  # a run's allocations come together
        self.train = self.eval = self.without_billing = self.without_price = 0.0
        self.billing_hours: float | None = None
        self.by_clock = self.by_slurm = False
        self.cost: dict[str, float] = {}
        self.wasted: dict[tuple[str, str], float] = {}

    def add(self, entry: Entry, charge: Charge, price: Price | None, begin: float, end: float) -> None:
        elapsed_s = charge.elapsed_s * (end - begin)
        gpu_hours = charge.gpus * elapsed_s / 3600
        billing_hours = None if charge.billing_units is None else charge.billing_units * elapsed_s / 3600
        self.runs += entry is not self.last_entry
        self.last_entry = entry
        self.by_clock |= charge.by_clock
        self.by_slurm |= not charge.by_clock
        if charge.is_training:
            self.train += gpu_hours
        else:
            self.eval += gpu_hours
        if billing_hours is None:
            self.without_billing += gpu_hours
        else:
            self.billing_hours = (self.billing_hours or 0.0) + billing_hours
        if price is None or (price.per_billing_hour and billing_hours is None):
            self.without_price += gpu_hours
        else:
            amount = gpu_hours * (price.per_gpu_hour or 0) + (billing_hours or 0) * (price.per_billing_hour or 0)
            self.cost[price.currency] = self.cost.get(price.currency, 0.0) + amount
        for loss in charge.losses:
            share = min(end, loss.end) - max(begin, loss.begin)
            if share > 0 and gpu_hours:
                reason = loss.kind, loss.cause
                self.wasted[reason] = self.wasted.get(reason, 0.0) + charge.gpus * charge.elapsed_s * share / 3600

    def totals(self) -> Totals:
        kinds = dict.fromkeys(waste.KINDS, 0.0)
        for (kind, _), gpu_hours in self.wasted.items():
            kinds[kind] += gpu_hours
        causes = [WasteCause(*reason, gpu_hours) for reason, gpu_hours in self.wasted.items()]
        return Totals(
            runs=self.runs,
            gpu_hours=GpuHours(self.train + self.eval, self.train, self.eval),
            source="slurm" if not self.by_clock else "mixed" if self.by_slurm else "clock",
            billing_hours=self.billing_hours,
            cost=self.cost,
            gpu_hours_without_billing=self.without_billing,
            gpu_hours_without_price=self.without_price,
            wasted=Waste(sum(kinds.values()), **kinds, causes=sorted(causes, key=lambda each: -each.gpu_hours)),
        )
