"""What is left of a project's grant, after all the jobs on its account."""

import time
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, NamedTuple

from jobctl.core import units
from jobctl.login.accounting import outside
from jobctl.login.accounting.ledger import Charge
from jobctl.login.accounting.ledger_reading import Ledger
from jobctl.login.accounting.outside import Records
from jobctl.login.accounting.periods import Period

if TYPE_CHECKING:
    from jobctl.login.config.profile_schema import Profile

_DAY_S = 86400
_PACE_OVER_S = 30 * _DAY_S
_FURTHEST_DAYS = 3650


class Terms(NamedTuple):
    """A grant, as a profile states it."""

    gpu_hours: float
    since: float | None
    account: str | None  # None stands for any

    def others_count_from(self, ledger: Ledger) -> float:
        """The moment from which the jobs outside jobctl count."""
        if self.since is None:
            return outside.default_start(ledger)
        return self.since


@dataclass(frozen=True)
class Balance:
    """A grant as it stands now. Running jobs count up to now."""

    gpu_hours: float
    since: str | None
    account: str | None
    spent_gpu_hours: float
    outside_gpu_hours: float | None  # the part of that outside jobctl. None if sacct did not answer
    left_gpu_hours: float  # below 0 once it is overdrawn
    gpu_hours_per_day: float  # over the last 30 days
    runs_out_at: str | None  # at that pace. None if it has run out, or lasts ten years


def terms_in(profile: "Profile") -> Terms | None:
    stated = profile.grant
    if not (stated and stated.gpu_hours):
        return None
    since = None
    if stated.since:
        since = datetime.fromisoformat(stated.since).timestamp()
    return Terms(stated.gpu_hours, since, stated.account or profile.resources.account)


def balance(terms: Terms, ledger: Ledger, records: Records | None) -> Balance:
    now = time.time()
    began_at = terms.others_count_from(ledger)
    recently = Period(max(began_at, now - _PACE_OVER_S))
    spent = spent_by_runs(ledger, terms.account, Period(terms.since))
    spent_recently = spent_by_runs(ledger, terms.account, recently)
    outside_gpu_hours = None
    if records:
        outside_gpu_hours = outside.beyond(ledger, records, Period(began_at)).gpu_hours
        spent += outside_gpu_hours
        spent_recently += outside.beyond(ledger, records, recently).gpu_hours
    days = max(_DAY_S, min(now - began_at, _PACE_OVER_S)) / _DAY_S
    per_day = spent_recently / days
    left = terms.gpu_hours - spent
    runs_out_at = None
    if 0 < left < per_day * _FURTHEST_DAYS:
        runs_out_at = now + left / per_day * _DAY_S
    return Balance(
        gpu_hours=terms.gpu_hours,
        since=units.iso_time(terms.since),
        account=terms.account,
        spent_gpu_hours=spent,
        outside_gpu_hours=outside_gpu_hours,
        left_gpu_hours=left,
        gpu_hours_per_day=per_day,
        runs_out_at=units.iso_time(runs_out_at),
    )


def spent_by_runs(ledger: Ledger, account: str | None, period: Period) -> float:
    """The GPU-hours of everyone's SLURM jobs in the ledger, running ones included."""
    gpu_hours = 0.0
    for entry in ledger.entries.values():
        for charge in entry.charges:
            if _is_charged_to(account, charge):
                share = period.share_of(charge.started_at, charge.ended_at)
                gpu_hours += units.gpu_hours(charge.gpus, charge.elapsed_s * share)
    return gpu_hours


def _is_charged_to(account: str | None, charge: Charge) -> bool:
    """SLURM ignores the case of an account."""
    if not charge.is_charged:
        return False
    return account is None or charge.account.lower() == account.lower()
