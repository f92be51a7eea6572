"""How often jobs on this site lose work to a fault. Each user's supervisors add a line for each attempt."""

import json
from dataclasses import dataclass
from pathlib import Path

from jobctl.core.debug_log import passing_over
from jobctl.core.store import files
from jobctl.core.store.run import Run

_PREFIX = "faults-"
_RECENT_BYTES = 1 << 16  # of each user's file: some 700 attempts
_MOST_USERS = 50
_FAULTLESS_NODE_S = 24 * 3600  # added to what was seen, so that one early fault does not set the rate


@dataclass(frozen=True)
class Exposure:
    """One attempt."""

    place: str  # the cluster and the partition
    node_s: float
    lost_work: bool


def record(run: Run, exposure: Exposure) -> None:
    with passing_over(OSError):  # the history only tunes an interval
        _folder(run).mkdir(exist_ok=True)
        files.append_event(_folder(run) / f"{_PREFIX}{run.identity.user}.jsonl", vars(exposure))


def time_between_faults_s(run: Run, place: str, nodes: int) -> float | None:
    """For a job on this many nodes. None where no fault has been seen."""
    here = [exposure for exposure in _recent(run) if exposure.place == place]
    faults = sum(exposure.lost_work for exposure in here)
    if not faults:
        return None
    node_s = _FAULTLESS_NODE_S + sum(exposure.node_s for exposure in here)
    return node_s / faults / nodes


def _recent(run: Run) -> list[Exposure]:
    exposures = []
    for path in sorted(_folder(run).glob(f"{_PREFIX}*.jsonl"))[:_MOST_USERS]:
        with passing_over(OSError):  # a colleague's may be private
            for line in files.read_tail(path, _RECENT_BYTES).splitlines():
                with passing_over(ValueError, TypeError):  # a line may be cut, or written over from another node
                    exposures.append(files.build(Exposure, json.loads(line)))
    return exposures


def _folder(run: Run) -> Path:
    return run.home / "cache"
