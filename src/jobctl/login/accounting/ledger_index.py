"""HOME/cache/usage-USER.json: the entries of runs whose jobs have all been accounted. It may be deleted.

Whatever changes a run's cost or outcome renames a file into its jobs/ or launches/. So an entry is good for as long
as those two folders are unchanged, which takes two `stat` calls and opens nothing.
"""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import jobctl
from jobctl.core.debug_log import passing_over
from jobctl.core.state.waste import Loss
from jobctl.core.store import files
from jobctl.core.store.run import current_user
from jobctl.login.accounting.ledger import Charge, Entry, Price

_VERSION = [2, jobctl.__version__]  # raise it with any change in what an entry holds, or in how it is derived
_TICK_S = 3  # a second change within one tick of the file system's clock could leave the same stamp
_LISTINGS_CACHED_S = 90  # NFS can hide a job's last files for a minute

Stamp = list[int]


class Indexed(NamedTuple):
    stamp: Stamp
    expires_at: float | None  # of one that was read soon after a change, and is to be read once more
    entry: Entry

    def holds(self, stamp: Stamp, now: float) -> bool:
        return stamp == self.stamp and (self.expires_at is None or now < self.expires_at)


def stamp_of(run_dir: str) -> Stamp:
    jobs, launches = os.stat(f"{run_dir}/jobs"), os.stat(f"{run_dir}/launches")
    # A copy or a restore can keep a folder's mtime, but not its ctime.
    return [max(jobs.st_mtime_ns, launches.st_mtime_ns), jobs.st_ctime_ns, launches.st_ctime_ns]


def indexed(entry: Entry, stamp: Stamp, stamped_at: float) -> Indexed | None:
    """None if the run changed too lately. The stamp must be taken before the record is read."""
    changed_at = stamp[0] / 1e9
    if stamped_at < changed_at + _TICK_S:
        return None
    sure_at = changed_at + _LISTINGS_CACHED_S
    return Indexed(stamp, sure_at if stamped_at < sure_at else None, entry)


def read(home: Path) -> dict[str, Indexed]:
    """By the run's folder. Someone who cannot write an index starts from the newest of their colleagues'."""
    for path in _candidates(home):
        with passing_over(OSError, ValueError, TypeError, KeyError, AttributeError):
            stored = json.loads(path.read_bytes())
            if stored["version"] == _VERSION:
                runs = stored["runs"]
                return {name: _decode(*runs.pop(name)) for name in list(runs)}
    return {}


def write(home: Path, index: dict[str, Indexed]) -> None:
    with passing_over(OSError):  # a read-only home, or a full disk
        files.write_text(_own(home), json.dumps({"version": _VERSION, "runs": index}, separators=(",", ":")))


def _own(home: Path) -> Path:
    """One for each user, since they may see different runs, and may not replace each other's files."""
    return home / "cache" / f"usage-{current_user()}.json"


def _candidates(home: Path) -> list[Path]:
    own, modified_at = _own(home), {}
    if os.access(own.parent, os.W_OK):
        return [own]
    with passing_over(OSError):
        modified_at = {path: path.stat().st_mtime for path in own.parent.glob("usage-*.json")}
    return sorted(modified_at, key=lambda path: -modified_at[path])


def _decode(stamp: Stamp, expires_at: float | None, entry: list[Any]) -> Indexed:
    entry[-1] = [_decode_charge(charge) for charge in entry[-1]]
    return Indexed(stamp, expires_at, Entry._make(entry))


def _decode_charge(charge: list[Any]) -> Charge:
    price, losses = charge[-2:]
    charge[-2:] = price and Price._make(price), [Loss._make(loss) for loss in losses]
    return Charge._make(charge)
