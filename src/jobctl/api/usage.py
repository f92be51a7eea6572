"""What runs have cost. This stores final accounting and an index, and changes nothing else."""

from datetime import datetime
from pathlib import Path

from jobctl.api.locating import homes_to_search
from jobctl.core.errors import refuse, suggest
from jobctl.login.accounting import ledger, ledger_reading, periods
from jobctl.login.accounting import usage as usages
from jobctl.login.accounting.usage import PriceList, Usage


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
    prices = _prices(cluster) if cluster else PriceList()
    return usages.summarise(ledger_reading.read(homes_to_search(cluster)), by, period, prices)


def _prices(cluster: str) -> PriceList:
    from jobctl.login.config.load import load_profile  # pydantic is slow to import

    profile = load_profile(cluster, Path.cwd())
    stated = {name: gpu_type.price for name, gpu_type in profile.gpu_types.items() if gpu_type.price}
    by_gpu_type = {name: ledger.price_from(price.for_spec()) for name, price in stated.items()}
    return PriceList(ledger.price_from(profile.price.for_spec() if profile.price else None), by_gpu_type)
