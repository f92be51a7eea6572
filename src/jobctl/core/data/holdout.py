"""Which training records are held out for evaluation."""

import hashlib
import heapq
import json
import math

from jobctl.core.data import Record

HOLDOUT = "holdout"


def lot_of(record: Record, purpose: str) -> float:
    """A number from 0 to 1 that the content alone decides, so that equal records share their fate."""
    digest = hashlib.sha256((purpose + json.dumps(record, sort_keys=True, default=str)).encode()).digest()
    return int.from_bytes(digest[:6], "big") / 2**48


def threshold_among(lots: list[float], wanted: float) -> float:
    """A record is held out if its lot is below this. `wanted` is a number of rows, or a share below 1."""
    if wanted < 1:
        count = math.ceil(wanted * len(lots))
    else:
        count = int(wanted)
    last_held_out = heapq.nsmallest(count, lots)[-1]
    return math.nextafter(last_held_out, 1)
