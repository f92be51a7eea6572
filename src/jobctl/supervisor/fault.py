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
    failed = [rank.number for rank in reports.failures]
    order = [*reports.failures, *(rank for rank in reports.ranks if rank.number not in failed)]
    own_log = log_dir / attempts.SUPERVISOR_LOG
    clues = [clue for rank in order if (clue := _clue_of(rank, log_dir, failed=rank.number in failed))]
    from_slurm = first_cause.in_tail(own_log)
    clue = first_cause.choose([*filter(None, [from_slurm]), *clues])
    if (clue is None or clue.cause != "disk_full") and (full := _full_disk(log_dir, storage)):
        return diagnose("disk_full", evidence=[full])  # the message could not be written
    if clue and CAUSES[clue.cause].kind is not Kind.ECHO:
        return first_cause.as_diagnosis(clue)
    # An echo is no cause while some rank went without one.
    echoing = {each.rank for each in clues}
    if wordless := next((rank for rank in reports.failures if rank.number not in echoing), None):
        return _by_exit_code(wordless, log_dir)
    started_on = {rank.node for rank in reports.ranks if rank.node}
    if not started_on:
        return _why_none_started(first_cause.last_lines(own_log))
    absent = [node for node in nodes if node not in started_on]
    if len(absent) == 1 and not reports.failures:
        evidence = first_cause.last_lines(own_log)
        return diagnose("node_failure", f"no rank could start on {absent[0]}", evidence=evidence, node=absent[0])
    if vanished := next((rank for rank in reports.ranks if rank.code is None and rank.node), None):
        evidence = first_cause.last_lines(own_log)
        return diagnose("unknown", "it was killed", evidence=evidence, rank=vanished.number, node=vanished.node)
    if clue:
        return first_cause.as_diagnosis(clue)
    return diagnose("unknown", "the ranks ended before the work was done", evidence=first_cause.last_lines(own_log))


def _why_none_started(evidence: list[str]) -> Diagnosis:
    said = "\n".join(evidence)
    if submitting.is_silence(said):
        return diagnose("network", "srun could not reach SLURM's controller", evidence=evidence)
    # A controller that has just been restarted may start a job before it knows the nodes' GPUs.
    if "Invalid generic resource" in said and not os.environ.get("SLURM_JOB_GPUS"):
        return diagnose("no_gpus", evidence=evidence)
    advice = "check the profile's python and resources.srun, and that the nodes see the run's folder"
    return diagnose("config_mismatch", "the ranks could not be started", advice=advice, evidence=evidence)


def _clue_of(rank: Rank, log_dir: Path, *, failed: bool) -> Clue | None:
    """What a rank printed counts only if it died of it, since a program may log an error and go on."""
    log = attempts.rank_log(log_dir, rank.number)
    clue = first_cause.in_tail(log)
    if clue is None:
        return None
    if not failed or _signal_of(rank) == signal.SIGKILL:
        last_words = first_cause.last_lines(log, 8)
        if clue.evidence[-1][:500] not in last_words or (failed and clue.cause == "user_code"):
            return None
    return dataclasses.replace(clue, rank=rank.number, node=rank.node, position=0)


def _signal_of(rank: Rank) -> int | None:
    code = rank.code or 0
    return -code if code < 0 else _SHELL_SIGNALS.get(code)


def _by_exit_code(rank: Rank, log_dir: Path) -> Diagnosis:
    evidence = first_cause.last_lines(attempts.rank_log(log_dir, rank.number))
    under_launcher = _LAUNCHERS_REPORT.search(files.read_tail(attempts.rank_log(log_dir, rank.number), 1 << 14))
    if (number := int(under_launcher[1]) if under_launcher else _signal_of(rank)) is None:
        summary = f"the program exited with code {rank.code}"
        return diagnose("user_code", summary, evidence=evidence, rank=rank.number, node=rank.node)
    advice = "if nobody killed it, the kernel did for want of memory: raise resources.memory"
    return diagnose(
        "unknown",
        f"it was killed by signal {number} ({signal.strsignal(number)})",
        advice=advice if number == signal.SIGKILL else "the stack in its log shows which library crashed",
        evidence=evidence,
        rank=rank.number,
        node=rank.node,
    )


def _full_disk(*folders: Path) -> str | None:
    """By writing, since free space says nothing of a quota."""
    for folder in folders:
        probe = files.aside(folder / "probe")
        try:
            files.write_bytes(probe, os.urandom(1 << 16), durable=True)
            probe.unlink()
        except OSError as error:
            if files.is_disk_full(error):
                return f"{folder}: {error.strerror}"
    return None
