"""The GPU-hours that SLURM has charged and that no run in the ledger accounts for.

sacct's rows are cached in HOME/cache/sacct-USER-DIGEST.json, so that it is asked only about the time since.
"""

import json
import pwd
import time
import zlib
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from jobctl.core import units
from jobctl.core.backends import clusters, history, queries
from jobctl.core.backends.history import Selection
from jobctl.core.debug_log import passing_over
from jobctl.core.errors import SchedulerError
from jobctl.core.store import files
from jobctl.core.store.run import current_user
from jobctl.login.accounting.ledger import Charge
from jobctl.login.accounting.ledger_reading import Ledger
from jobctl.login.accounting.periods import Period, start_of_month

_LATE_RECORDS_S = 86400  # after an outage, the controller hands its records to the database late
_CLOCK_SKEW_S = 300


class Held(NamedTuple):
    """The GPUs that one allocation held."""

    job_id: str
    started_at: int
    until: int
    gpus: int
    has_ended: bool


@dataclass(frozen=True)
class Records:
    """What sacct has said of the time from `since` on."""

    selection: Selection
    since: float
    asked_at: float
    rows: list[Held]
    is_stale: bool = False  # it did not answer this time


@dataclass(frozen=True)
class Outside:
    """The jobs of some users, or on an account, that are not among the runs."""

    gpu_hours: float
    jobs: int
    users: list[str]
    accounts: list[str]
    since: str | None
    stale: bool


def selection_for(ledger: Ledger, account: str | None) -> Selection:
    """Without an account, the jobs of the people whose runs are counted."""
    if account:
        return Selection(accounts=(account.lower(),))
    users = {entry.user for entry in ledger.entries.values() if any(charge.is_charged for charge in entry.charges)}
    known = sorted(filter(_has_login, users)) or [current_user()]
    return Selection(users=tuple(known))


def _has_login(user: str) -> bool:
    """sacct refuses the whole query for one name that it does not know, as of someone who has left."""
    with passing_over(KeyError):
        pwd.getpwnam(user)
        return True
    return False


def default_start(ledger: Ledger) -> float:
    """The month of the first run. sacct's whole history would be a heavy query."""
    starts = [charge.started_at for charge in _charged(ledger) if charge.started_at]
    return start_of_month(min(starts, default=time.time()))


def read(home: Path, cluster: str | None, selection: Selection, since: float, *, max_age_s: float) -> Records:
    """Raises SchedulerError only if sacct does not answer and nothing is cached."""
    digest = zlib.crc32(json.dumps([cluster or clusters.default(), selection]).encode())
    path = home / "cache" / f"sacct-{current_user()}-{digest:08x}.json"
    cached = _read_cache(path, selection)
    if cached and cached.since > since:
        cached = None
    if cached and 0 <= time.time() - cached.asked_at < max_age_s:
        return cached
    try:
        with clusters.on(cluster):
            records = _brought_up_to_date(cached or Records(selection, since, since, []))
    except SchedulerError:
        if cached is None:
            raise
        return replace(cached, is_stale=True)
    with passing_over(OSError):  # sacct may show this user more than it shows the others
        files.write_text(path, json.dumps([records.since, records.asked_at, records.rows]), mode=0o600)
    return records


def beyond(ledger: Ledger, records: Records, period: Period) -> Outside:
    charges_by_job: dict[str | None, list[Charge]] = defaultdict(list)
    for charge in _charged(ledger):
        charges_by_job[charge.job_id].append(charge)
    gpu_hours = 0.0
    job_ids = set()
    for row in records.rows:
        unaccounted = _unaccounted_gpu_hours(row, charges_by_job.get(row.job_id, []), period)
        if unaccounted > 0:
            gpu_hours += unaccounted
            job_ids.add(row.job_id)
    users, accounts = records.selection
    return Outside(gpu_hours, len(job_ids), list(users), list(accounts), units.iso_time(period.since), records.is_stale)


def _unaccounted_gpu_hours(row: Held, same_id: list[Charge], period: Period) -> float:
    """Under `jobctl run`, a run takes only a part of the user's own job."""
    gpu_hours = units.gpu_hours(row.gpus, row.until - row.started_at) * period.share_of(row.started_at, row.until)
    for charge in same_id:
        is_meanwhile = row.started_at - _CLOCK_SKEW_S <= charge.started_at <= row.until + _CLOCK_SKEW_S
        if not is_meanwhile:  # ids are reused
            continue
        if charge.is_whole_job:
            return 0.0
        if row.started_at <= charge.started_at <= row.until:
            share = period.share_of(charge.started_at, charge.ended_at)
            gpu_hours -= units.gpu_hours(charge.gpus, charge.elapsed_s) * share
    return gpu_hours


def _charged(ledger: Ledger) -> list[Charge]:
    return [charge for entry in ledger.entries.values() for charge in entry.charges if charge.is_charged]


def _brought_up_to_date(known: Records) -> Records:
    asked_at = time.time()
    start = max(known.since, known.asked_at - _LATE_RECORDS_S)
    rows = {(row.job_id, row.started_at): row for row in known.rows if row.has_ended}
    for allocation in history.allocations(known.selection, start, None, in_detail=False):
        gpus = queries.gpus_in(allocation.tres)
        if gpus:
            has_ended = allocation.ended_at is not None
            row = Held(allocation.job_id, allocation.started_at, allocation.held_until, gpus, has_ended)
            rows[row.job_id, row.started_at] = row
    return replace(known, asked_at=asked_at, rows=list(rows.values()))


def _read_cache(path: Path, selection: Selection) -> Records | None:
    with passing_over(OSError, *files.MISREAD):
        since, asked_at, rows = files.read_json(path)
        return Records(selection, float(since), float(asked_at), [Held._make(row) for row in rows])
    return None
