"""Nodes to keep away from: for a day, in the run that they failed and in the user's other runs."""

import time
from dataclasses import dataclass
from pathlib import Path

from jobctl.core.store import files
from jobctl.core.store.run import Run

_AVOIDED_FOR_S = 86400


@dataclass(frozen=True)
class BadNode:
    """A node that failed a run."""

    node: str
    cause: str
    run_id: str
    at: float


def record(run: Run, node: str, cause: str) -> None:
    bad_node = BadNode(node, cause, run.id, time.time())
    for folder in (_runs_folder(run), _users_folder(run)):
        files.write_json(folder / f"{node}.json", bad_node)


def own(run: Run) -> list[BadNode]:
    """The nodes that have ever failed this run."""
    return _read_all(_runs_folder(run))


def to_avoid(run: Run) -> list[BadNode]:
    by_node = {}
    for bad_node in [*_read_all(_users_folder(run)), *own(run)]:
        if time.time() - bad_node.at < _AVOIDED_FOR_S:
            by_node[bad_node.node] = bad_node
    return list(by_node.values())


def _read_all(folder: Path) -> list[BadNode]:
    return files.read_each_as(BadNode, [folder / name for name in files.names_in(folder)])


def _runs_folder(run: Run) -> Path:
    return run.dir / "bad-nodes"


def _users_folder(run: Run) -> Path:
    return run.home / "bad-nodes" / run.identity.user
