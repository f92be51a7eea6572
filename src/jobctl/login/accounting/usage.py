"""GPU-hours over many runs: by row and period, with what they cost and what was wasted."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from jobctl.core import units
from jobctl.core.state import energy, waste
from jobctl.core.state.energy import Energy
from jobctl.core.units import iso_time
from jobctl.login.accounting.grant import Balance
from jobctl.login.accounting.ledger import Charge, Entry, Price
from jobctl.login.accounting.ledger_reading import Ledger, Unread
from jobctl.login.accounting.outside import Outside
from jobctl.login.accounting.periods import Period, Piece, month_of
from jobctl.login.report.status import GpuHours

# A row's key and name, from a run, one of its allocations, and the moment from which that is counted.
_ROW_OF: dict[str, Callable[[Entry, Charge, float], tuple[str, str | None]]] = {
    "run": lambda entry, _, __: (entry.id, entry.name),
    "name": lambda entry, _, __: (entry.name, None),
    "sweep": lambda entry, _, __: (entry.group, entry.group_name),
    "user": lambda entry, _, __: (entry.user, None),
    "account": lambda _, charge, __: (charge.account, None),
    "partition": lambda _, charge, __: (charge.partition, None),
    "gpu_type": lambda _, charge, __: (charge.gpu_type, None),
    "outcome": lambda entry, _, __: (entry.outcome, None),
    "month": lambda _, __, moment: (month_of(moment), None),
}
BY_TAG = "tag"  # which puts a run in any number of rows
GROUPINGS = (*_ROW_OF, BY_TAG)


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
    """The GPU-hours that one cause wasted."""

    kind: str
    cause: str
    gpu_hours: float


@dataclass(frozen=True)
class Totals:
    """The sums over some allocations."""

    runs: int
    gpu_hours: GpuHours
    source: str
    billing_hours: float | None  # SLURM's billing units × hours
    cost: dict[str, float]  # by currency
    gpu_hours_without_billing: float
    gpu_hours_without_price: float
    wasted: Waste
    energy: Energy | None


@dataclass(frozen=True)
class UsageRow(Totals):
    """The sums for one run, user, month or other key."""

    key: str  # the run's id, the user's name and so on
    name: str | None  # of the run or the sweep, when grouped by those


@dataclass(frozen=True)
class Usage(Totals):
    """The sums over a period, in all and by row."""

    by: str
    since: str | None
    until: str | None
    stale: bool
    unread: list[Unread]
    rows: list[UsageRow]
    outside: Outside | None = None
    no_outside: str | None = None  # why sacct could not tell
    grant: Balance | None = None


@dataclass(frozen=True)
class PriceList:
    """A profile's prices, for the launches that recorded none."""

    default: Price | None = None
    by_gpu_type: dict[str, Price | None] = field(default_factory=dict)

    def price_of(self, charge: Charge) -> Price | None:
        if not charge.is_charged:
            return None
        listed = self.by_gpu_type.get(charge.gpu_type_asked) or self.by_gpu_type.get(charge.gpu_type)
        return charge.price or listed or self.default


def summarise(ledger: Ledger, by: str, period: Period, prices: PriceList) -> Usage:
    whole = _Tally()
    tallies: dict[str, _Tally] = defaultdict(_Tally)
    names = {}
    for _, entry in sorted(ledger.entries.items()):  # so that the index cannot change a sum's last digit
        for charge in entry.charges:
            price = prices.price_of(charge)
            for piece in period.pieces(charge.started_at, charge.ended_at, monthly=by == "month"):
                for key, name in _rows_of(by, entry, charge, piece):
                    names[key] = name
                    tallies[key].add(entry, charge, price, piece)
                whole.add(entry, charge, price, piece)
    rows = [UsageRow(**vars(tallies.pop(key).totals()), key=key, name=names[key]) for key in sorted(tallies)]
    return Usage(
        **vars(whole.totals()),
        by=by,
        since=iso_time(period.since),
        until=iso_time(period.until),
        stale=ledger.stale,
        unread=ledger.unread,
        rows=rows,
    )


def _rows_of(by: str, entry: Entry, charge: Charge, piece: Piece) -> list[tuple[str, str | None]]:
    if by == BY_TAG:
        return [(tag, None) for tag in entry.tags or [""]]
    return [_ROW_OF[by](entry, charge, piece.begins_at)]


class _Tally:
    """Totals while they are summed."""

    def __init__(self) -> None:
        self.runs = 0
        self.last_entry: Entry | None = None  # a run's allocations come together
        self.train_gpu_hours = 0.0
        self.eval_gpu_hours = 0.0
        self.gpu_hours_without_billing = 0.0
        self.gpu_hours_without_price = 0.0
        self.billing_hours: float | None = None
        self.has_clock_rows = False
        self.has_slurm_rows = False
        self.cost: dict[str, float] = {}
        self.energy = energy.Tally()
        self.wasted_gpu_hours: dict[tuple[str, str], float] = {}  # by kind and cause

    def add(self, entry: Entry, charge: Charge, price: Price | None, piece: Piece) -> None:
        if entry is not self.last_entry:
            self.runs += 1
            self.last_entry = entry
        if charge.by_clock:
            self.has_clock_rows = True
        else:
            self.has_slurm_rows = True
        elapsed_s = charge.elapsed_s * piece.share
        gpu_hours = units.gpu_hours(charge.gpus, elapsed_s)
        if charge.is_training:
            self.train_gpu_hours += gpu_hours
        else:
            self.eval_gpu_hours += gpu_hours
        if charge.billing_units is None:
            billing_hours = None
            self.gpu_hours_without_billing += gpu_hours
        else:
            billing_hours = charge.billing_units * elapsed_s / 3600
            self.billing_hours = (self.billing_hours or 0.0) + billing_hours
        self._add_cost(price, gpu_hours, billing_hours)
        if gpu_hours:
            self._add_waste(charge, piece)
            self.energy.add(charge.energy.times(piece.share))

    def _add_cost(self, price: Price | None, gpu_hours: float, billing_hours: float | None) -> None:
        if price is None or (price.per_billing_hour and billing_hours is None):
            self.gpu_hours_without_price += gpu_hours
            return
        for_gpus = gpu_hours * (price.per_gpu_hour or 0)
        for_billing = (billing_hours or 0) * (price.per_billing_hour or 0)
        self.cost[price.currency] = self.cost.get(price.currency, 0.0) + (for_gpus + for_billing)

    def _add_waste(self, charge: Charge, piece: Piece) -> None:
        for loss in charge.losses:
            share = min(piece.end, loss.end) - max(piece.begin, loss.begin)
            if share > 0:
                so_far = self.wasted_gpu_hours.get((loss.kind, loss.cause), 0.0)
                lost = units.gpu_hours(charge.gpus, charge.elapsed_s * share)
                self.wasted_gpu_hours[loss.kind, loss.cause] = so_far + lost

    def totals(self) -> Totals:
        return Totals(
            runs=self.runs,
            gpu_hours=GpuHours(self.train_gpu_hours + self.eval_gpu_hours, self.train_gpu_hours, self.eval_gpu_hours),
            source=self._source(),
            billing_hours=self.billing_hours,
            cost=self.cost,
            gpu_hours_without_billing=self.gpu_hours_without_billing,
            gpu_hours_without_price=self.gpu_hours_without_price,
            wasted=self._waste(),
            energy=self.energy.total(),
        )

    def _source(self) -> str:
        if not self.has_clock_rows:
            return "slurm"
        if self.has_slurm_rows:
            return "mixed"
        return "clock"

    def _waste(self) -> Waste:
        by_kind = dict.fromkeys(waste.KINDS, 0.0)
        causes = []
        for (kind, cause), gpu_hours in self.wasted_gpu_hours.items():
            by_kind[kind] += gpu_hours
            causes.append(WasteCause(kind, cause, gpu_hours))
        causes.sort(key=lambda cause: cause.gpu_hours, reverse=True)
        return Waste(sum(by_kind.values()), **by_kind, causes=causes)
