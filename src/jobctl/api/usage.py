"""What runs have cost. This stores final accounting and two caches, and changes nothing else."""

import os
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from jobctl.api.locating import homes_to_search
from jobctl.core.debug_log import passing_over
from jobctl.core.errors import InputError, SchedulerError, refuse, suggest
from jobctl.login.accounting import grant, ledger, ledger_reading, outside, periods
from jobctl.login.accounting import usage as usages
from jobctl.login.accounting.ledger_reading import Ledger
from jobctl.login.accounting.periods import Period
from jobctl.login.accounting.usage import PriceList, Usage

if TYPE_CHECKING:
    from jobctl.login.config.profile_schema import Profile


def usage(
    *,
    by: str = "run",
    since: str | datetime | None = None,
    until: str | datetime | None = None,
    cluster: str | None = None,
) -> Usage:
    """Everyone's runs, from `since` up to `until`: each a month, a date, a date and time, or a span such as "30d".

    A month or a date means its first moment. The profile `cluster` prices the launches that recorded no price.
    """
    if by not in usages.GROUPINGS:
        raise refuse(f"usage cannot be grouped by {by!r}", suggest(by, usages.GROUPINGS))
    period = periods.between(since, until)
    if cluster:
        profile: Profile | None = _load_profile(cluster)
    else:
        profile = _usual_profile()
    prices = PriceList()
    if cluster and profile:
        prices = _prices(profile)
    searched = homes_to_search(cluster)
    entries = ledger_reading.read(searched)
    return _with_other_jobs(usages.summarise(entries, by, period, prices), entries, period, profile, searched[0])


def _with_other_jobs(of_runs: Usage, entries: Ledger, period: Period, profile: "Profile | None", home: Path) -> Usage:
    """Adds the hours outside jobctl, and the grant."""
    terms = None
    slurm_cluster = os.environ.get("SLURM_CLUSTERS")
    if profile:
        terms = grant.terms_in(profile)
        slurm_cluster = profile.clusters or slurm_cluster
    uses_slurm = any(charge.is_charged for entry in entries.entries.values() for charge in entry.charges)
    if not (terms or uses_slurm):
        return of_runs
    if terms:
        selection = outside.selection_for(entries, terms.account)
        usual_start = terms.others_count_from(entries)
    else:
        selection = outside.selection_for(entries, None)
        usual_start = outside.default_start(entries)
    start = period.since
    if start is None:
        start = usual_start
    records = None
    try:
        records = outside.read(home, slurm_cluster, selection, min(start, usual_start), max_age_s=0)
        whole = replace(of_runs, outside=outside.beyond(entries, records, Period(start, period.until)))
    except SchedulerError as error:
        whole = replace(of_runs, no_outside=str(error).splitlines()[-1])
    if terms is None:
        return whole
    return replace(whole, grant=grant.balance(terms, entries, records))


def _load_profile(cluster: str) -> "Profile":
    from jobctl.login.config.load import load_profile  # pydantic is slow to import

    return load_profile(cluster, Path.cwd())


def _usual_profile() -> "Profile | None":
    """The one in JOBCTL_CLUSTER, or else the only one in reach, if it states a grant or names a cluster."""
    from jobctl.login.config import profiles  # PyYAML is slow to import

    with passing_over(InputError):  # the other commands say what is wrong with it
        name = os.environ.get("JOBCTL_CLUSTER") or profiles.only_one(Path.cwd())
        if name and profiles.keys_of(name) & {"grant", "clusters"}:
            return _load_profile(name)
    return None


def _prices(profile: "Profile") -> PriceList:
    stated = {name: gpu_type.price for name, gpu_type in profile.gpu_types.items() if gpu_type.price}
    by_gpu_type = {name: ledger.price_from(price.for_spec()) for name, price in stated.items()}
    return PriceList(ledger.price_from(profile.price.for_spec() if profile.price else None), by_gpu_type)
