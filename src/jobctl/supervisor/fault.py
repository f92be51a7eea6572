"""Why the ranks of one start failed."""

import dataclasses
import os
import re
import signal
from pathlib import Path

from jobctl.core.backends import submitting
from jobctl.core.diagnosis import first_cause
from jobctl.core.diagnosis.causes import CAUSES, Kind, diagnose
from jobctl.core.diagnosis.scan import Clue
from jobctl.core.store import attempts, files
from jobctl.core.store.attempts import Diagnosis
from jobctl.supervisor.rank_reports import Rank, RankReports

# Exit codes above 128 are a shell's report of a signal.
_SHELL_SIGNALS = {128 + number: number for number in (signal.SIGKILL, signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT)}
_LAUNCHERS_REPORT = re.compile(rb"Root Cause \(first observed failure\):(?:\n.*){1,5}\n +exitcode *: -(\d+)")


def explain(reports: RankReports, log_dir: Path, nodes: list[str], storage: Path) -> Diagnosis:
    """The first cause in the logs, or else whatever the way that the ranks ended shows."""
    supervisor_log = log_dir / attempts.SUPERVISOR_LOG
    rank_clues = _rank_clues(reports, log_dir)
    clues = list(rank_clues)
    slurm_clue = first_cause.in_tail(supervisor_log)
    if slurm_clue:
        clues.insert(0, slurm_clue)
    clue = first_cause.choose(clues)

    if clue is None or clue.cause != "disk_full":
        full_disk = _full_disk(log_dir, storage)
        if full_disk:  # the message could not be written
            return diagnose("disk_full", evidence=[full_disk])
    if clue and CAUSES[clue.cause].kind is not Kind.ECHO:
        return first_cause.as_diagnosis(clue)

    # An echo is no cause while some rank failed without one.
    echoing_ranks = {rank_clue.rank for rank_clue in rank_clues}
    for rank in reports.failures:
        if rank.number not in echoing_ranks:
            return _by_exit_code(rank, log_dir)

    last_lines = first_cause.last_lines(supervisor_log)
    missing = _explain_missing_ranks(reports, nodes, last_lines)
    if missing:
        return missing
    if clue:
        return first_cause.as_diagnosis(clue)
    return diagnose("unknown", "the ranks ended before the work was done", evidence=last_lines)


def _rank_clues(reports: RankReports, log_dir: Path) -> list[Clue]:
    """The clue in each rank's log. The ranks that failed come first, in the order in which they did."""
    failed = {rank.number for rank in reports.failures}
    others = [rank for rank in reports.ranks if rank.number not in failed]
    clues = []
    for rank in [*reports.failures, *others]:
        clue = _clue_of(rank, log_dir, failed=rank.number in failed)
        if clue:
            clues.append(clue)
    return clues


def _explain_missing_ranks(reports: RankReports, nodes: list[str], evidence: list[str]) -> Diagnosis | None:
    """None if no rank failed to start or vanished."""
    started_on = {rank.node for rank in reports.ranks if rank.node}
    if not started_on:
        return _why_none_started(evidence)
    absent = [node for node in nodes if node not in started_on]
    if len(absent) == 1 and not reports.failures:
        return diagnose("node_failure", f"no rank could start on {absent[0]}", evidence=evidence, node=absent[0])
    for rank in reports.ranks:
        has_vanished = rank.node and rank.code is None
        if has_vanished:
            return diagnose("unknown", "it was killed", evidence=evidence, rank=rank.number, node=rank.node)
    return None


def _why_none_started(evidence: list[str]) -> Diagnosis:
    srun_output = "\n".join(evidence)
    if submitting.is_silence(srun_output):
        return diagnose("network", "srun could not reach SLURM's controller", evidence=evidence)
    # A controller that has just been restarted may start a job before it knows the nodes' GPUs.
    if "Invalid generic resource" in srun_output and not os.environ.get("SLURM_JOB_GPUS"):
        return diagnose("no_gpus", evidence=evidence)
    advice = "check the profile's python and resources.srun, and that the nodes see the run's folder"
    return diagnose("config_mismatch", "the ranks could not be started", advice=advice, evidence=evidence)


def _clue_of(rank: Rank, log_dir: Path, *, failed: bool) -> Clue | None:
    """The error in a rank's log, if the rank died of it. A program may log an error and go on."""
    log = attempts.rank_log(log_dir, rank.number)
    clue = first_cause.in_tail(log)
    if clue is None:
        return None
    exited_by_itself = failed and _signal_of(rank) != signal.SIGKILL
    if not exited_by_itself:
        is_among_last_lines = clue.evidence[-1][:500] in first_cause.last_lines(log, 8)
        if not is_among_last_lines:
            return None
        if failed and clue.cause == "user_code":
            return None
    return dataclasses.replace(clue, rank=rank.number, node=rank.node, position=0)


def _signal_of(rank: Rank) -> int | None:
    code = rank.code or 0
    if code < 0:
        return -code
    return _SHELL_SIGNALS.get(code)


def _by_exit_code(rank: Rank, log_dir: Path) -> Diagnosis:
    log = attempts.rank_log(log_dir, rank.number)
    evidence = first_cause.last_lines(log)
    signal_number = _signal_of(rank)
    launchers_report = _LAUNCHERS_REPORT.search(files.read_tail(log, 1 << 14))
    if launchers_report:
        signal_number = int(launchers_report[1])

    if signal_number is None:
        summary = f"the program exited with code {rank.code}"
        return diagnose("user_code", summary, evidence=evidence, rank=rank.number, node=rank.node)
    summary = f"it was killed by signal {signal_number} ({signal.strsignal(signal_number)})"
    if signal_number == signal.SIGKILL:
        advice = "if nobody killed it, the kernel did for want of memory: raise resources.memory"
    else:
        advice = "the stack in its log shows which library crashed"
    return diagnose("unknown", summary, advice=advice, evidence=evidence, rank=rank.number, node=rank.node)


def _full_disk(*folders: Path) -> str | None:
    """The first folder that is full, with its error. It tries a write, since free space says nothing of a quota."""
    for folder in folders:
        probe = files.aside(folder / "probe")
        try:
            files.write_bytes(probe, os.urandom(1 << 16), durable=True)
            probe.unlink()
        except OSError as error:
            if files.is_disk_full(error):
                return f"{folder}: {error.strerror}"
    return None
