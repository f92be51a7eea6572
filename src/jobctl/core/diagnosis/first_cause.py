"""Choosing the first cause among all that went wrong after it."""

import dataclasses
import io
from pathlib import Path

from jobctl.core.diagnosis.causes import CAUSES, Kind, diagnose
from jobctl.core.diagnosis.scan import Clue, Findings, scan
from jobctl.core.store import files
from jobctl.core.store.attempts import Diagnosis

_TAIL_BYTES = 1 << 17
_AFTERMATH_BYTES = 1 << 15  # an exception further than this past SLURM's notice is a later job's


def diagnose_log(path: Path) -> Diagnosis:
    with path.open("rb") as log:
        findings = scan(log)
    clue = choose(findings.clues)
    if clue is None:
        return diagnose("unknown", evidence=last_lines(path))
    return as_diagnosis(dataclasses.replace(clue, node=_node_of(clue, findings)))


def _node_of(clue: Clue, findings: Findings) -> str | None:
    if clue.node:
        return clue.node
    if clue.rank is not None and clue.rank in findings.nodes:
        return findings.nodes[clue.rank]
    if clue.cause == "node_failure":
        for other in findings.clues:
            if other.cause == clue.cause and other.node:
                return other.node
    return None


def in_tail(path: Path) -> Clue | None:
    """For the log of one rank, which ends with its failure. An exception before the last one was handled."""
    clues = scan(io.BytesIO(files.read_tail(path, _TAIL_BYTES))).clues
    if all(clue.cause == "user_code" for clue in clues):
        clues.reverse()
    return choose(clues)


def slurms_notices(path: Path) -> list[Clue]:
    """What SLURM wrote on ending a step. A node that failed may be back before `sinfo` can be asked."""
    clues = scan(io.BytesIO(files.read_tail(path, _TAIL_BYTES))).clues
    return [clue for clue in clues if CAUSES[clue.cause].kind is Kind.ENDING and clue.stated is None]


def choose(clues: list[Clue]) -> Clue | None:
    """The first cause. `clues` are in the order in which they happened, as far as that is known."""
    root = _first_of_kind(clues, Kind.ROOT, but="user_code")
    ending = _first_of_kind(clues, Kind.ENDING)
    exception = _first_exception(clues, ending)
    if root and exception:
        # On one rank, a plain exception is usually a link in the chain that leads to the telling one.
        is_on_another_rank = None not in (root.rank, exception.rank) and root.rank != exception.rank
        if is_on_another_rank and clues.index(exception) < clues.index(root):
            return exception
    if root or exception:
        return root or exception
    timeout = _first_of_kind(clues, Kind.ECHO, but="network")
    if ending and ending.cause == "time_limit" and timeout and timeout.position < ending.position:
        return timeout  # the job hung from then until its limit
    return ending or timeout or _first_of_kind(clues, Kind.ECHO)


def _first_of_kind(clues: list[Clue], kind: Kind, *, but: str = "") -> Clue | None:
    for clue in clues:
        if CAUSES[clue.cause].kind is kind and clue.cause != but:
            return clue
    return None


def _first_exception(clues: list[Clue], ending: Clue | None) -> Clue | None:
    """The first plain exception that is no effect of SLURM's ending the job."""
    for clue in clues:
        is_aftermath = ending is not None and 0 < clue.position - ending.position < _AFTERMATH_BYTES
        if clue.cause == "user_code" and not is_aftermath:
            return clue
    return None


def as_diagnosis(clue: Clue) -> Diagnosis:
    summary = clue.stated
    if summary is None and clue.cause in ("user_code", "missing_module"):
        summary = clue.evidence[-1].partition("]: ")[2] or clue.evidence[-1]
    if summary:
        summary = summary[:300]
    evidence = [line[:500] for line in clue.evidence]
    return diagnose(clue.cause, summary, evidence=evidence, rank=clue.rank, node=clue.node)


def last_lines(path: Path, count: int = 5) -> list[str]:
    lines = files.read_tail(path, 1 << 13).decode(errors="replace").splitlines()
    return [line[:500] for line in lines if line.strip()][-count:]
