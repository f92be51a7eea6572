"""The runs of a home, by a digest of their settings, data and code."""

from pathlib import Path

from jobctl.core.store.index import Index, Table
from jobctl.core.store.run import Run

_DIGESTS = Table("digests", "1", str, is_pooled=True)


def add(run: Run, digest: str) -> None:
    _DIGESTS.append(run.home, run.id, digest)


def read(home: Path) -> dict[str, list[str]]:
    """The ids of everybody's runs by their digest, oldest first."""
    index = Index(_DIGESTS, home)
    ids_by_digest: dict[str, list[str]] = {}
    for run_id in index.run_ids():
        if index.holds(run_id):
            ids_by_digest.setdefault(index.value(run_id), []).append(run_id)
    return ids_by_digest
