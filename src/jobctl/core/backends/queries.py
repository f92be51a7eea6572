"""What squeue and sacct say about jobs."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from jobctl.core.backends.commands import PATIENCE_S, CommandFailed, call
from jobctl.core.store.jobs import Allocation
from jobctl.core.units import parse_duration_s

_WAITING = {"PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT"}
ENDED = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "REVOKED",
    "TIMEOUT",
}
# Free text comes last, where a "|" in it does no harm.
_QUEUE_FIELDS = (
    "JobArrayID State StartTime EndTime TimeUsed RestartCnt PreemptTime Requeue NodeList tres-alloc "
    "UserName Account Partition QOS Name Reason"
)
_ACCOUNTING_FIELDS = "JobID,State,Submit,Start,End,ElapsedRaw,User,Account,Partition,QOS,NodeList,AllocTRES,JobName"


class NoAccounting(CommandFailed):
    """This cluster keeps no records, so asking again will not help."""


@dataclass(frozen=True)
class QueueRow:
    name: str
    allocation: Allocation  # the current one; for a waiting job, started_at is SLURM's forecast
    reason: str = ""
    restarts: int = 0
    preempted: bool = False
    requeueable: bool = False

    @property
    def state(self) -> str:
        return self.allocation.state

    @property
    def is_waiting(self) -> bool:
        return self.state in _WAITING

    @property
    def failed_to_launch(self) -> bool:
        """A node could not start it, so SLURM holds it until somebody releases it."""
        return self.is_waiting and self.reason.replace("_", " ") == "launch failed requeued held"

    @property
    def has_ended(self) -> bool:
        """A state that we do not know counts as running, so a job is never written off by mistake."""
        return self.state in ENDED


def queue_of(users: Iterable[str], *, each_task: bool = False) -> list[QueueRow]:
    """Without `each_task`, the waiting tasks of an array share a row."""
    return _squeue(f"--user={','.join(sorted(set(users)))}", *(["--array"] if each_task else []))


def queue_row(job_id: str, timeout_s: float = PATIENCE_S) -> QueueRow | None:
    return next(iter(_squeue(f"--jobs={job_id}", timeout_s=timeout_s)), None)


def accounted(job_ids: Iterable[str], *, with_steps: bool = False) -> list[tuple[str, Allocation]]:
    """Each row with its job's or step's name, oldest first. -D shows every allocation of a requeued job."""
    return _sacct(f"--jobs={','.join(sorted(set(job_ids)))}", *([] if with_steps else ["--allocations"]))


def find_by_name(name: str, user: str, age_s: float) -> str | None:
    """The id of a job whose submission went unanswered, if SLURM took it."""
    if row := next((row for row in queue_of([user]) if row.name == name), None):
        return row.allocation.job_id
    if age_s < 120:  # squeue would still remember it
        return None
    try:
        rows = _sacct("--allocations", f"--name={name}", f"--starttime=now-{int(age_s) + 600}")
    except NoAccounting:
        return None
    return next((row.job_id for _, row in reversed(rows) if row.started_at), None)


def gpus_in(tres: str) -> int:
    """SLURM may list the same GPUs twice, as gres/gpu=4 and gres/gpu:a100=4, or in only one of the ways."""
    counts = re.findall(r"(?:^|,)gres/gpu(:[^=,]+)?=(\d+)", tres)
    untyped = [int(count) for kind, count in counts if not kind]
    return untyped[0] if untyped else sum(int(count) for _, count in counts)


def _squeue(*selection: str, timeout_s: float = PATIENCE_S) -> list[QueueRow]:
    fields = _QUEUE_FIELDS.split()
    layout = ",".join(f"{name}:|" for name in fields)
    output = call(
        ["squeue", "--noheader", "--all", "--states=all", *selection, f"--Format={layout}"], timeout_s=timeout_s
    )
    lines = [line.removesuffix("|").split("|", len(fields) - 1) for line in output.splitlines()]
    return [_queue_row(dict(zip(fields, line, strict=True))) for line in lines if len(line) == len(fields)]


def _queue_row(row: dict[str, str]) -> QueueRow:
    used = row["TimeUsed"]
    allocation = Allocation(
        job_id=row["JobArrayID"],
        state=row["State"],
        started_at=_moment(row["StartTime"]),
        ended_at=_moment(row["EndTime"]),
        elapsed_s=parse_duration_s(used) if used[:1].isdecimal() else 0,
        gpus=gpus_in(row["tres-alloc"]),
        source="squeue",
        user=row["UserName"],
        account=row["Account"],
        partition=row["Partition"],
        qos=row["QOS"],
        nodes=row["NodeList"],
        tres=row["tres-alloc"],
    )
    preempted = _moment(row["PreemptTime"]) is not None
    return QueueRow(row["Name"], allocation, row["Reason"], int(row["RestartCnt"]), preempted, row["Requeue"] == "1")


def _sacct(*selection: str) -> list[tuple[str, Allocation]]:
    try:
        output = call(["sacct", "--duplicates", "--noheader", "-P", *selection, f"--format={_ACCOUNTING_FIELDS}"])
    except CommandFailed as error:
        if "storage is disabled" in str(error):
            raise NoAccounting(str(error)) from None
        raise
    commas = _ACCOUNTING_FIELDS.count(",")
    lines = [line.split("|", commas) for line in output.splitlines() if line.count("|") >= commas]
    rows = [(line[-1], _accounting_row(job_id, *line[1:-1])) for line in lines for job_id in _tasks(line[0])]
    return sorted(rows, key=lambda named: named[1].submitted_at or 0)


def _tasks(job_id: str) -> list[str]:
    """The tasks of an array that never started share a row, as 9_[2-5,8%2]."""
    array, bracket, tasks = job_id.partition("_[")
    spans = re.findall(r"(\d+)(?:-(\d+)(?::(\d+))?)?", tasks.partition("%")[0])
    numbers = [n for first, last, step in spans for n in range(int(first), int(last or first) + 1, int(step or 1))]
    return [f"{array}_{number}" for number in numbers] if bracket else [job_id]


def _accounting_row(job_id: str, state: str, submit: str, start: str, end: str, elapsed: str, *rest: str) -> Allocation:
    user, account, partition, qos, nodes, tres = rest
    return Allocation(
        job_id=job_id,
        state=state.partition(" ")[0],  # "CANCELLED by 1234"
        started_at=_moment(start),
        ended_at=_moment(end),
        elapsed_s=int(elapsed or 0),
        gpus=gpus_in(tres),
        source="sacct",
        submitted_at=_moment(submit),
        user=user,
        account=account,
        partition=partition,
        qos=qos,
        nodes=nodes,
        tres=tres,
    )


def _moment(text: str) -> float | None:
    return float(text) if text.isdecimal() else None
