"""Acting on jobs that SLURM already has, and asking about their nodes."""

import re
import signal

from jobctl.core.backends.commands import call
from jobctl.core.debug_log import passing_over
from jobctl.core.errors import SchedulerError


def cancel(job_ids: list[str]) -> None:
    if job_ids:
        call(["scancel", *job_ids])


def release(job_id: str) -> None:
    call(["scontrol", "release", job_id])


def requeue(job_id: str, exclude: list[str], memory_mb: int | None = None) -> None:
    """Requeues the job that this process runs in."""
    # SLURM answers with TERM to us and our children, and the children inherit this mask.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        # Without Incomplete, this would revive a job that was cancelled a moment ago.
        call(["scontrol", "requeue", "Incomplete", job_id])
        keep_away(job_id, exclude)
        raise_memory(job_id, memory_mb)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def keep_away(job_id: str, nodes: list[str]) -> None:
    """Sets the excluded nodes of a job that is not running."""
    if nodes:
        with passing_over(SchedulerError):  # better a doubtful node than no job
            call(["scontrol", "update", f"JobId={job_id}", f"ExcNodeList={','.join(nodes)}"])


def raise_memory(job_id: str, memory_mb: int | None) -> None:
    """Sets the memory for each node of a job that is not running."""
    if memory_mb:
        with passing_over(SchedulerError):  # the job finds that it has no more, and gives up
            call(["scontrol", "update", f"JobId={job_id}", f"MinMemoryNode={memory_mb}"])


def least_memory_mb(nodes: list[str]) -> int:
    """The most that a job can have on each of the nodes."""
    sizes_mb = []
    for line in call(["scontrol", "--oneliner", "show", "node", ",".join(nodes)]).splitlines():
        real = re.search(r"\bRealMemory=(\d+)", line)
        reserved = re.search(r"\bMemSpecLimit=(\d+)", line)
        if real:
            sizes_mb.append(int(real[1]) - (int(reserved[1]) if reserved else 0))
    return min(sizes_mb, default=0)


def mail_at_end(job_id: str, address: str | None) -> None:
    """Has SLURM mail to this address when the job ends, however it ends. None turns its mail off."""
    if address:
        settings = [f"MailUser={address}", "MailType=END,FAIL"]
    else:
        settings = ["MailType=NONE"]
    call(["scontrol", "update", f"JobId={job_id}", *settings])


def forbid_requeueing(job_id: str) -> None:
    call(["scontrol", "update", f"JobId={job_id}", "Requeue=0"])


def counts_preemptions() -> bool:
    """From 24.05, SLURM requeues a job that exits in its grace time, and holds it for good the fifth time."""
    version = re.search(r"(\d+)\.(\d+)", call(["scontrol", "--version"]))
    return version is not None and (int(version[1]), int(version[2])) >= (24, 5)


def host_names(node_list: str) -> list[str]:
    if "[" not in node_list:
        return node_list.split(",")
    return call(["scontrol", "show", "hostnames", node_list]).split()


def nodes_down(nodes: list[str]) -> list[str]:
    selection = [f"--nodes={','.join(nodes)}", "--states=down,fail,no_respond"]
    return sorted(set(call(["sinfo", "--noheader", "--all", "--Node", *selection, "--format=%N"]).split()))


def usable_nodes(partition: str | None) -> set[str]:
    argv = ["sinfo", "--noheader", "--Node"]
    if partition:
        argv.append(f"--partition={partition}")
    return set(call([*argv, "--format=%N"]).split())
