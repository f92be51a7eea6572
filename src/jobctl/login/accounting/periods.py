"""A period of a report, and the part of an allocation that lies in it."""

import math
import re
import time
from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from jobctl.core import units
from jobctl.core.errors import refuse

Edge = str | datetime | None


class Piece(NamedTuple):
    """A part of an allocation. `begin` and `end` are shares of its time."""

    begins_at: float
    begin: float
    end: float

    @property
    def share(self) -> float:
        return self.end - self.begin


class Period(NamedTuple):
    """It includes `since`, and ends just before `until`. None leaves that end open."""

    since: float | None = None
    until: float | None = None

    def pieces(self, started_at: float, ended_at: float, *, monthly: bool = False) -> Iterator[Piece]:
        """The part of an allocation that lies in the period. `monthly` cuts it at the end of each month."""
        since, until = self
        if since is None:
            since = -math.inf
        if until is None:
            until = math.inf
        span_s = ended_at - started_at
        if not span_s and since <= started_at < until:
            yield Piece(started_at, 0.0, 1.0)
        begins_at = max(started_at, since)
        last_moment = min(ended_at, until)
        while begins_at < last_moment:
            ends_at = last_moment
            if monthly:
                ends_at = min(last_moment, _end_of_month(begins_at))
            yield Piece(begins_at, (begins_at - started_at) / span_s, (ends_at - started_at) / span_s)
            begins_at = ends_at

    def share_of(self, started_at: float, ended_at: float) -> float:
        return sum(piece.share for piece in self.pieces(started_at, ended_at))


def between(since: Edge, until: Edge) -> Period:
    """Each edge is a month, a date, a date and time, or a span back from now such as "30d"."""
    start = moment_of(since)
    end = moment_of(until)
    if start is not None and end is not None and start >= end:
        raise refuse(
            f"the period from {since} until {until} is empty",
            "it ends where --until begins: for January, give --since 2026-01 --until 2026-02",
        )
    return Period(start, end)


def moment_of(edge: Edge) -> float | None:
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


def month_of(moment: float) -> str:
    return time.strftime("%Y-%m", time.localtime(moment))


def start_of_month(moment: float) -> float:
    date = time.localtime(moment)
    return time.mktime((date.tm_year, date.tm_mon, 1, 0, 0, 0, 0, 0, -1))


def _end_of_month(moment: float) -> float:
    """In local time, as sreport has it."""
    date = time.localtime(moment)
    next_month = date.tm_mon % 12 + 1
    year = date.tm_year + date.tm_mon // 12
    return time.mktime((year, next_month, 1, 0, 0, 0, 0, 0, -1))
