"""Choosing the first cause among all that went wrong after it."""

import dataclasses
import io
from pathlib import Path

from jobctl.core.diagnosis import lines, signals
from jobctl.core.diagnosis.causes import CAUSES, Kind, advice_for_any_job, diagnose
from jobctl.core.diagnosis.clues import Clue, Trust
from jobctl.core.diagnosis.scan import Findings, scan
from jobctl.core.diagnosis.signals import Exit
from jobctl.core.diagnosis.signs.sign import QUOTE
from jobctl.core.store import files
from jobctl.core.store.attempts import Diagnosis

_TAIL_BYTES = 1 << 17
_LAST_WORDS_BYTES = 1 << 14  # a launcher's report of its ranks fits in this
_AFTERMATH_BYTES = 1 << 15  # an exception further than this past SLURM's notice is a later job's
_NEARBY_BYTES = 1 << 18  # a failed assert on a GPU prints a line for each thread
_CHAIN_BYTES = 1 << 13  # from an exception to the one that was raised in handling it
_EXPLAINED_BY = {"gpu_assignment": "cuda_mismatch", "cuda_error": "cuda_mismatch", "network": "locked_memory"}


def diagnose_log(path: Path) -> Diagnosis:
    """For any job's log, so the advice names nothing of jobctl's."""
    with path.open("rb") as log:
        findings = scan(log)
    clue = _best_clue(findings.clues)
    death = signals.first_fatal(findings.exits)
    if death and (clue is None or _tells_more(death, clue)):
        return _diagnose_death(death, findings)
    if clue is None:
        return _diagnose_silence(path, findings)
    clue = dataclasses.replace(clue, node=_node_of(clue, findings))
    if clue.stated:  # the log of a run after all
        return as_diagnosis(clue)
    return dataclasses.replace(as_diagnosis(clue), advice=_advice_for_any_job(clue))


def _best_clue(clues: list[Clue]) -> Clue | None:
    """A clue that is not sure counts where the sure ones are only echoes, or to sharpen a vague one."""
    errors = [clue for clue in clues if clue.trust is not Trust.OFTEN_HARMLESS]
    warnings = [clue for clue in clues if clue.trust is Trust.OFTEN_HARMLESS]
    best = choose([clue for clue in errors if clue.trust is Trust.SURE])
    if best is None or _is_echo(best):
        best = choose([clue for clue in errors if clue.match]) or choose(errors)
    if best is None:
        return choose(warnings)
    related = (best.cause, _EXPLAINED_BY.get(best.cause))
    return _sharpened(best, [clue for clue in clues if clue.cause in related and clue.cause != "user_code"])


def _tells_more(death: Exit, clue: Clue) -> bool:
    """Whether the signal is nearer to the first cause than the message is."""
    if clue.trust is Trust.OFTEN_HARMLESS:
        return True
    came_just_before = 0 <= clue.position - death.position < _AFTERMATH_BYTES
    is_plain_exception = clue.cause == "user_code" and clue.match is None
    if is_plain_exception and clue.position == death.position:  # it reports the signal
        return True
    if death.signal in signals.MAY_FOLLOW_A_FAILURE:
        return False
    if clue.cause == "network":  # the other ranks lose their connections before the launcher reports the death
        return True
    return came_just_before and (is_plain_exception or _is_echo(clue))


def _diagnose_death(death: Exit, findings: Findings) -> Diagnosis:
    assert death.signal is not None
    meaning = signals.MEANINGS[death.signal]
    rank = lines.rank_of(death.line)
    node = None
    if rank is not None:
        node = findings.nodes.get(rank)
    summary = signals.summary(death.signal)
    return diagnose(meaning.cause, summary, advice=meaning.advice, evidence=[death.line[:500]], rank=rank, node=node)


def _diagnose_silence(path: Path, findings: Findings) -> Diagnosis:
    summary = "this log shows no cause that jobctl knows"
    advice = advice_for_any_job("unknown")
    if findings.exits:
        summary = "a process failed, and this log has only the report of its exit"
        advice = "its own error comes before that report, or is in another node's log or the job's --error file"
    return diagnose("unknown", summary, advice=advice, evidence=last_lines(path))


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


def in_tail(path: Path, *, but: tuple[str, ...] = ()) -> Clue | None:
    """For the log of one rank, which ends with its failure. An exception before the last one was handled."""
    clues = [clue for clue in _sure_clues_in_tail(path) if clue.cause not in but]
    if all(clue.cause == "user_code" for clue in clues):
        clues.reverse()
    return choose(clues)


def signal_in_tail(path: Path) -> int | None:
    """The signal that a launcher or a shell says has killed a process of the rank's."""
    findings = scan(io.BytesIO(files.read_tail(path, _LAST_WORDS_BYTES)))
    death = signals.first_fatal(findings.exits)
    if death is None:
        return None
    return death.signal


def slurms_notices(path: Path) -> list[Clue]:
    """What SLURM wrote on ending a step. A node that failed may be back before `sinfo` can be asked."""
    clues = _sure_clues_in_tail(path)
    return [clue for clue in clues if CAUSES[clue.cause].kind is Kind.ENDING and clue.stated is None]


def _sure_clues_in_tail(path: Path) -> list[Clue]:
    """A run is restarted or given up by these, so they hold no guess. Only SLURM can say that a run was cancelled."""
    clues = scan(io.BytesIO(files.read_tail(path, _TAIL_BYTES))).clues
    return [clue for clue in clues if clue.trust is Trust.SURE and clue.cause != "cancelled"]


def choose(clues: list[Clue]) -> Clue | None:
    """The first cause. `clues` are in the order in which they happened, as far as that is known."""
    roots = _of_kind(clues, Kind.ROOT, but="user_code")
    ending = _first(_of_kind(clues, Kind.ENDING))
    exception = _first_exception(clues, ending)
    if roots and exception:
        # On one rank, a plain exception is usually a link in the chain that leads to the telling one.
        root = roots[0]
        is_on_another_rank = None not in (root.rank, exception.rank) and root.rank != exception.rank
        if is_on_another_rank and clues.index(exception) < clues.index(root):
            return exception
    if roots:
        return _sharpened(roots[0], roots)
    if exception:
        return _known_link(exception, clues)

    timeout = _first([clue for clue in clues if clue.cause in ("nccl_timeout", "rendezvous")])
    if ending and ending.cause in ("time_limit", "cancelled") and timeout and timeout.position < ending.position:
        return timeout  # the job hung from then until its end
    if ending or timeout:
        return ending or timeout
    echoes = _of_kind(clues, Kind.ECHO)
    if echoes:
        return _sharpened(echoes[0], echoes)
    return None


def _sharpened(clue: Clue, others: list[Clue]) -> Clue:
    """In place of a vague clue, a precise one of the same failure."""
    if not clue.is_vague:
        return clue
    for other in others:
        if other.match and not other.is_vague and abs(other.position - clue.position) < _NEARBY_BYTES:
            return other
    return clue


def _known_link(exception: Clue, clues: list[Clue]) -> Clue:
    """In place of an exception that is not known, a known one further down its chain."""
    if exception.match:
        return exception
    for clue in clues:
        is_in_chain = clue.rank == exception.rank and 0 < clue.position - exception.position < _CHAIN_BYTES
        if is_in_chain and clue.cause == "user_code" and clue.match and not clue.is_vague:
            return clue
    return exception


def _is_echo(clue: Clue) -> bool:
    return CAUSES[clue.cause].kind is Kind.ECHO


def _of_kind(clues: list[Clue], kind: Kind, *, but: str = "") -> list[Clue]:
    return [clue for clue in clues if CAUSES[clue.cause].kind is kind and clue.cause != but]


def _first(clues: list[Clue]) -> Clue | None:
    return next(iter(clues), None)


def _first_exception(clues: list[Clue], ending: Clue | None) -> Clue | None:
    """The first plain exception that is no effect of SLURM's ending the job."""
    for clue in clues:
        is_aftermath = ending is not None and 0 < clue.position - ending.position < _AFTERMATH_BYTES
        if clue.cause == "user_code" and not is_aftermath:
            return clue
    return None


def as_diagnosis(clue: Clue) -> Diagnosis:
    """With the advice for a run of jobctl's."""
    advice = None
    if clue.match:
        advice = clue.match.sign.run_advice or clue.match.sign.advice
    if advice and clue.cause == "user_code":
        advice += "; after a change to the code, `jobctl resume RUN --new-code`"
    evidence = [line[:500] for line in clue.evidence]
    return diagnose(clue.cause, _summary(clue), advice=advice, evidence=evidence, rank=clue.rank, node=clue.node)


def _summary(clue: Clue) -> str:
    if clue.match is None or clue.match.sign.summary == QUOTE:
        return clue.message[:300]
    return clue.match.sign.summary.replace("{gap}", clue.match.gap[:20])


def _advice_for_any_job(clue: Clue) -> str:
    if clue.match and clue.match.sign.advice:
        return clue.match.sign.advice
    return advice_for_any_job(clue.cause)


def last_lines(path: Path, count: int = 5) -> list[str]:
    tail = files.read_tail(path, 1 << 13).decode(errors="replace").splitlines()
    return [line[:500] for line in tail if line.strip()][-count:]
