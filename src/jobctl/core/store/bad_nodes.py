"""Nodes to keep away from: for a day, in the run that they failed and in the user's other runs."""

import time
from dataclasses import dataclass

from jobctl.core.store import files
from jobctl.core.store.run import Run

_AVOIDED_FOR_S = 86400


@dataclass(frozen=True)
class BadNode:
    node: str
    cause: str
    run_id: str
    at: float


def record(run: Run, node: str, cause: str) -> None:
    fact = BadNode(node, cause, run.id, time.time())
    for folder in (run.dir / "bad-nodes", run.home / "bad-nodes" / run.identity.user):
        files.write_json(folder / f"{node}.json", fact)


def own(run: Run) -> list[BadNode]:
    folder = run.dir / "bad-nodes"
    return [fact for name in files.names_in(folder) if (fact := files.read_as(BadNode, folder / name))]


def to_avoid(run: Run) -> list[BadNode]:
    folder = run.home / "bad-nodes" / run.identity.user
    shared = [fact for name in files.names_in(folder) if (fact := files.read_as(BadNode, folder / name))]
    recent = [fact for fact in [*shared, *own(run)] if time.time() - fact.at < _AVOIDED_FOR_S]
    return list({fact.node: fact for fact in recent}.values())
