"""Comparing two runs."""

import time

from jobctl.api.archives import run_or_archive
from jobctl.api.locating import Reference
from jobctl.core.reconcile.observe import observe_one
from jobctl.core.state import run_state
from jobctl.core.state.run_state import RunState
from jobctl.core.store import facts
from jobctl.core.store.export_archive import Source
from jobctl.login.reproduce import differences
from jobctl.login.reproduce.differences import Diff


def diff(a: Reference, b: Reference, *, patch: bool = False, cluster: str | None = None) -> Diff:
    """What differs between two runs or exported archives. `patch` adds the code's changes line by line."""
    with run_or_archive(a, cluster) as first, run_or_archive(b, cluster) as second:
        return differences.between(_state_of(first), _state_of(second), with_patch=patch)


def _state_of(source: Source) -> RunState:
    """This cluster's SLURM knows nothing of an archive's jobs."""
    if source.archive:
        return run_state.derive(facts.read(source.run), {}, time.time(), None, None)
    return observe_one(source.run).require_whole()
