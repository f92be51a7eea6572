"""What runs have cost. This stores final accounting and an index, and changes nothing else."""

import re
import time
from datetime import datetime
from pathlib import Path

from jobctl.api.locating import homes_to_search
from jobctl.core import units
from jobctl.core.errors import refuse, suggest
from jobctl.login.accounting import ledger, ledger_reading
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
    start = _moment(since)
    end = _moment(until)
    if start is not None and end is not None and start >= end:
        raise refuse(
            f"the period from {since} until {until} is empty",
            "it ends where --until begins: for January, give --since 2026-01 --until 2026-02",
        )
    prices = _prices(cluster) if cluster else PriceList()
    return usages.summarise(ledger_reading.read(homes_to_search(cluster)), by, start, end, prices)


def _prices(cluster: str) -> PriceList:
    from jobctl.login.config.load import load_profile  # pydantic is slow to import

    profile = load_profile(cluster, Path.cwd())
    stated = {name: gpu_type.price for name, gpu_type in profile.gpu_types.items() if gpu_type.price}
    by_gpu_type = {name: ledger.price_from(price.for_spec()) for name, price in stated.items()}
    return PriceList(ledger.price_from(profile.price.for_spec() if profile.price else None), by_gpu_type)


def _moment(edge: str | datetime | None) -> float | None:
    if edge is None:
        return None
    try:
        if isinstance(edge, datetime):
            return edge.timestamp()
        if edge[-1:].isalpha() and not edge.endswith("Z"):
            return max(0.0, time.time() - units.parse_duration_s(edge))
        if re.fullmatch(r"\d{4}-\d\d", edge):
            return datetime.fromisoformat(f"{edge}-01").timestamp()
        return datetime.fromisoformat(re.sub("Z$", "+00:00", edge)).timestamp()
    except (ValueError, OverflowError):
        remedy = "write it like 2026-01, 2026-01-31, 2026-01-31T09:00 or 30d"
        raise refuse(f"{edge!r} is not a date or a span of time", remedy) from None
