"""Why the ranks of one start failed."""

import dataclasses
import os
import signal
import time
from pathlib import Path

from jobctl.core.backends import step_memory, submitting
from jobctl.core.backends.step_memory import StepMemory
from jobctl.core.debug_log import passing_over
from jobctl.core.diagnosis import first_cause, signals
from jobctl.core.diagnosis.causes import CAUSES, Kind, diagnose
from jobctl.core.diagnosis.clues import Clue
from jobctl.core.errors import SchedulerError
from jobctl.core.store import attempts, files
from jobctl.core.store.attempts import Diagnosis
from jobctl.core.units import short_size
from jobctl.supervisor.context import JobContext
from jobctl.supervisor.rank_reports import Rank, RankReports

# Exit codes above 128 are a shell's report of a signal.
_SHELL_SIGNALS = {128 + number: number for number in (signal.SIGKILL, signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT)}
_SRUN_DID_NOT_START = ("slurm_refused", "slurm_busy")  # `_why_none_started` knows more of these
_NEARLY_FULL = 0.9  # of the memory limit. SLURM samples the peak, and so misses the last of a rise
_ACCOUNTING_PATIENCE_S = 5


def explain(context: JobContext, reports: RankReports, log_dir: Path, nodes: list[str], storage: Path) -> Diagnosis:
    """The first cause in the logs, or else whatever the way that the ranks ended shows."""
    supervisor_log = log_dir / attempts.SUPERVISOR_LOG
    rank_clues = _rank_clues(reports, log_dir)
    clues = list(rank_clues)
    slurm_clue = first_cause.in_tail(supervisor_log, but=_SRUN_DID_NOT_START)
    if slurm_clue:
        clues.insert(0, slurm_clue)
    clue = first_cause.choose(clues)

    if clue is None or clue.cause != "disk_full":
        full_disk = _full_disk(log_dir, storage)
        if full_disk:  # the message could not be written
            return diagnose("disk_full", evidence=[full_disk])
    if clue and CAUSES[clue.cause].kind is not Kind.ECHO:
        return first_cause.as_diagnosis(clue)

    culprit = _rank_behind_echoes(reports, rank_clues, log_dir)
    if culprit:
        return _by_exit_code(context, culprit, log_dir)

    last_lines = first_cause.last_lines(supervisor_log)
    missing = _explain_missing_ranks(context, reports, nodes, last_lines)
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


def _rank_behind_echoes(reports: RankReports, clues: list[Clue], log_dir: Path) -> Rank | None:
    """The first rank that failed of something other than an echo."""
    causes = {clue.rank: clue.cause for clue in clues}
    for rank in reports.failures:
        if rank.number not in causes:
            return rank
        # A killed process breaks the connections of those that share its log: loader workers, or a launcher's ranks.
        is_first = rank is reports.failures[0]  # srun kills the later ones itself
        if is_first and causes[rank.number] == "network" and _died_suddenly(rank, log_dir):
            return rank
    return None


def _died_suddenly(rank: Rank, log_dir: Path) -> bool:
    signal_number = _fatal_signal(rank, log_dir)
    return signal_number is not None and signal_number not in signals.MAY_FOLLOW_A_FAILURE


def _explain_missing_ranks(
    context: JobContext, reports: RankReports, nodes: list[str], evidence: list[str]
) -> Diagnosis | None:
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
            killed = diagnose("unknown", "it was killed", evidence=evidence, rank=rank.number, node=rank.node)
            return _checked_for_memory(context, killed)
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


def _fatal_signal(rank: Rank, log_dir: Path) -> int | None:
    """The signal that killed the rank's program, or a process that it had launched."""
    return _signal_of(rank) or first_cause.signal_in_tail(attempts.rank_log(log_dir, rank.number))


def _by_exit_code(context: JobContext, rank: Rank, log_dir: Path) -> Diagnosis:
    evidence = first_cause.last_lines(attempts.rank_log(log_dir, rank.number))
    signal_number = _fatal_signal(rank, log_dir)
    if signal_number is None:
        summary = f"the program exited with code {rank.code}"
        return diagnose("user_code", summary, evidence=evidence, rank=rank.number, node=rank.node)

    summary = f"it was killed by signal {signal_number} ({signal.strsignal(signal_number)})"
    advice = _advice_on(signal_number)
    killed = diagnose("unknown", summary, advice=advice, evidence=evidence, rank=rank.number, node=rank.node)
    if signal_number == signal.SIGKILL:
        return _checked_for_memory(context, killed)
    return killed


def _advice_on(signal_number: int) -> str:
    if signal_number == signal.SIGKILL:
        return "if nobody killed it, the kernel did for want of memory: raise resources.memory"
    meaning = signals.MEANINGS.get(signal_number)
    if meaning is None:
        return "find out who sent it"
    return f"{meaning.explanation}; {meaning.advice}"


def _checked_for_memory(context: JobContext, killed: Diagnosis) -> Diagnosis:
    """The kernel kills without a word, so only SLURM's state and peak memory can tell that it was for memory."""
    if context.allocation is None:
        return killed
    with passing_over(SchedulerError):
        proof = _proof_of_full_memory(_last_step_once_ended(context.allocation.job_id))
        if proof is None and context.runs_batch_script:
            proof = _proof_of_full_memory(step_memory.of_batch_script(context.allocation.job_id))
        if proof:
            evidence = [*killed.evidence, f"{killed.summary}, and {proof}"]
            return diagnose("host_oom", evidence=evidence, rank=killed.rank, node=killed.node)
    return killed


def _last_step_once_ended(job_id: str) -> StepMemory | None:
    """sacct hears of a step's end some moments after srun does."""
    deadline = time.monotonic() + _ACCOUNTING_PATIENCE_S
    while True:
        step = step_memory.of_last_step(job_id)
        if step is None or step.state != "RUNNING" or time.monotonic() > deadline:
            return step
        time.sleep(0.5)


def _proof_of_full_memory(step: StepMemory | None) -> str | None:
    if step is None or step.state == "COMPLETED":
        return None
    if step.state == "OUT_OF_MEMORY":
        return f"SLURM says that step {step.id} ran out of memory"
    if step.limit_bytes and step.peak_bytes >= _NEARLY_FULL * step.limit_bytes:
        return f"step {step.id} had used {short_size(step.peak_bytes)} of its {short_size(step.limit_bytes)} on a node"
    return None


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
