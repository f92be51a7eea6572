"""Choosing the first cause among all that went wrong after it."""

import dataclasses
import io
from pathlib import Path

from jobctl.core.diagnosis.causes import CAUSES, Kind, diagnose
from jobctl.core.diagnosis.scan import Clue, scan
from jobctl.core.store import files
from jobctl.core.store.attempts import Diagnosis

_TAIL_BYTES = 1 << 17
_AFTERMATH_BYTES = 1 << 15  # an exception further than this past SLURM's notice is a later job's


def of_log(path: Path) -> Diagnosis:
    with path.open("rb") as log:
        findings = scan(log)
    clue = choose(findings.clues)
    if clue is None:
        return diagnose("unknown", evidence=last_lines(path))
    node = clue.node or (None if clue.rank is None else findings.nodes.get(clue.rank))
    if node is None and clue.cause == "node_failure":
        node = next((other.node for other in findings.clues if other.cause == clue.cause and other.node), None)
    return as_diagnosis(dataclasses.replace(clue, node=node))


def in_tail(path: Path) -> Clue | None:
    """For the log of one rank, which ends with its failure. An exception before the last one was handled."""
    clues = scan(io.BytesIO(files.read_tail(path, _TAIL_BYTES))).clues
    return choose(clues[::-1] if all(clue.cause == "user_code" for clue in clues) else clues)


def slurms_notices(path: Path) -> list[Clue]:
    """What SLURM wrote on ending a step. A node that failed may be back before `sinfo` can be asked."""
    clues = scan(io.BytesIO(files.read_tail(path, _TAIL_BYTES))).clues
    return [clue for clue in clues if CAUSES[clue.cause].kind is Kind.ENDING and clue.stated is None]


def choose(clues: list[Clue]) -> Clue | None:
    """`clues` are in the order in which they happened, as far as that is known."""

    def first(kind: Kind, *, but: str = "") -> Clue | None:
        return next((clue for clue in clues if CAUSES[clue.cause].kind is kind and clue.cause != but), None)

    root, ending = first(Kind.ROOT, but="user_code"), first(Kind.ENDING)
    exceptions = [clue for clue in clues if clue.cause == "user_code"]
    if ending:
        exceptions = [clue for clue in exceptions if not 0 < clue.position - ending.position < _AFTERMATH_BYTES]
    exception = next(iter(exceptions), None)
    if root and exception:
        # On one rank, a plain exception is usually a link in the chain that leads to the telling one.
        elsewhere = None not in (root.rank, exception.rank) and root.rank != exception.rank
        return exception if elsewhere and clues.index(exception) < clues.index(root) else root
    if root or exception:
        return root or exception
    timeout = first(Kind.ECHO, but="network")
    if ending and ending.cause == "time_limit" and timeout and timeout.position < ending.position:
        return timeout  # the job hung from then until its limit
    return ending or timeout or first(Kind.ECHO)


def as_diagnosis(clue: Clue) -> Diagnosis:
    summary = clue.stated
    if summary is None and clue.cause in ("user_code", "missing_module"):
        summary = clue.evidence[-1].partition("]: ")[2] or clue.evidence[-1]
    evidence = [line[:500] for line in clue.evidence]
    return diagnose(clue.cause, summary and summary[:300], evidence=evidence, rank=clue.rank, node=clue.node)


def last_lines(path: Path, count: int = 5) -> list[str]:
    lines = files.read_tail(path, 1 << 13).decode(errors="replace").splitlines()
    return [line[:500] for line in lines if line.strip()][-count:]
