"""What squeue and sacct say about jobs."""

import re
from collections.abc import Iterable
from typing import NamedTuple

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
_SQUEUE_REMEMBERS_S = 120  # a job that has ended
_ACCOUNTING_FIELDS = "JobID,State,Submit,Start,End,ElapsedRaw,User,Account,Partition,QOS,NodeList,AllocTRES,JobName"


class NoAccounting(CommandFailed):
    """This cluster keeps no records, so asking again will not help."""


class QueueRow(NamedTuple):
    """One job, as squeue shows it."""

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


class Queue:
    """squeue's rows, to be looked up by id or by name."""

    def __init__(self, rows: list[QueueRow]) -> None:
        self._by_id = {row.allocation.job_id: row for row in rows}
        # Should an unanswered sbatch have left two of a name, the one that lives counts.
        living_last = sorted(rows, key=lambda row: not row.has_ended)
        self._by_name = {row.name: row for row in living_last}

    def row_with_id(self, job_id: str | None) -> QueueRow | None:
        return self._by_id.get(job_id)

    def row_named(self, name: str) -> QueueRow | None:
        return self._by_name.get(name)


class AccountingRow(NamedTuple):
    name: str  # of the job or the step
    allocation: Allocation


def queue_of(users: Iterable[str], *, each_task: bool = False) -> list[QueueRow]:
    """These users' jobs. Without `each_task`, the waiting tasks of an array share a row."""
    selection = [f"--user={','.join(sorted(set(users)))}"]
    if each_task:
        selection.append("--array")
    return _squeue(*selection)


def queue_row(job_id: str, timeout_s: float = PATIENCE_S) -> QueueRow | None:
    return next(iter(_squeue(f"--jobs={job_id}", timeout_s=timeout_s)), None)


def accounted(job_ids: Iterable[str], *, with_steps: bool = False) -> list[AccountingRow]:
    """sacct's rows for these jobs, oldest first. A requeued job has one for each allocation."""
    selection = [f"--jobs={','.join(sorted(set(job_ids)))}"]
    if not with_steps:
        selection.append("--allocations")
    return _sacct(*selection)


def find_by_name(name: str, user: str, age_s: float) -> str | None:
    """The id of a job whose submission went unanswered, if SLURM took it."""
    for row in queue_of([user]):
        if row.name == name:
            return row.allocation.job_id
    if age_s < _SQUEUE_REMEMBERS_S:
        return None
    try:
        rows = _sacct("--allocations", f"--name={name}", f"--starttime=now-{int(age_s) + 600}")
    except NoAccounting:
        return None
    for _, allocation in reversed(rows):
        if allocation.started_at:
            return allocation.job_id
    return None


def gpus_in(tres: str) -> int:
    """SLURM may list the same GPUs twice, as gres/gpu=4 and gres/gpu:a100=4, or in only one of the ways."""
    counts = re.findall(r"(?:^|,)gres/gpu(:[^=,]+)?=(\d+)", tres)
    untyped = [int(count) for kind, count in counts if not kind]
    if untyped:
        return untyped[0]
    return sum(int(count) for _, count in counts)


def gpu_type_in(tres: str) -> str:
    """Empty if SLURM records no type. Several are joined by "+"."""
    return "+".join(sorted(re.findall(r"(?:^|,)gres/gpu:([^=,]+)=", tres)))


def _squeue(*selection: str, timeout_s: float = PATIENCE_S) -> list[QueueRow]:
    fields = _QUEUE_FIELDS.split()
    layout = ",".join(f"{name}:|" for name in fields)
    output = call(
        ["squeue", "--noheader", "--all", "--states=all", *selection, f"--Format={layout}"], timeout_s=timeout_s
    )
    rows = _table([line.removesuffix("|") for line in output.splitlines()], fields)
    return [_queue_row(row) for row in rows]


def _table(lines: list[str], fields: list[str]) -> list[dict[str, str]]:
    """Each line's values by field. A line with too few, such as a site's banner, is passed over."""
    rows = []
    for line in lines:
        values = line.split("|", len(fields) - 1)
        if len(values) == len(fields):
            rows.append(dict(zip(fields, values, strict=True)))
    return rows


def _queue_row(row: dict[str, str]) -> QueueRow:
    elapsed_s: float = 0
    if row["TimeUsed"][:1].isdecimal():
        elapsed_s = parse_duration_s(row["TimeUsed"])
    allocation = Allocation(
        job_id=row["JobArrayID"],
        state=row["State"],
        started_at=_moment(row["StartTime"]),
        ended_at=_moment(row["EndTime"]),
        elapsed_s=elapsed_s,
        gpus=gpus_in(row["tres-alloc"]),
        source="squeue",
        user=row["UserName"],
        account=row["Account"],
        partition=row["Partition"],
        qos=row["QOS"],
        nodes=row["NodeList"],
        tres=row["tres-alloc"],
    )
    return QueueRow(
        name=row["Name"],
        allocation=allocation,
        reason=row["Reason"],
        restarts=int(row["RestartCnt"]),
        preempted=_moment(row["PreemptTime"]) is not None,
        requeueable=row["Requeue"] == "1",
    )


def _sacct(*selection: str) -> list[AccountingRow]:
    try:
        output = call(["sacct", "--duplicates", "--noheader", "-P", *selection, f"--format={_ACCOUNTING_FIELDS}"])
    except CommandFailed as error:
        if "storage is disabled" in str(error):
            raise NoAccounting(str(error)) from None
        raise
    rows = []
    for row in _table(output.splitlines(), _ACCOUNTING_FIELDS.split(",")):
        for job_id in _task_ids(row["JobID"]):
            rows.append(AccountingRow(row["JobName"], _accounted_allocation(job_id, row)))
    return sorted(rows, key=lambda row: row.allocation.submitted_at or 0)


def _task_ids(job_id: str) -> list[str]:
    """The jobs that an id stands for. The tasks of an array that never started share a row, as 9_[2-5,8%2]."""
    array_id, bracket, tasks = job_id.partition("_[")
    if not bracket:
        return [job_id]
    spans = tasks.partition("%")[0]
    task_ids = []
    for first, last, step in re.findall(r"(\d+)(?:-(\d+)(?::(\d+))?)?", spans):
        for number in range(int(first), int(last or first) + 1, int(step or 1)):
            task_ids.append(f"{array_id}_{number}")
    return task_ids


def _accounted_allocation(job_id: str, row: dict[str, str]) -> Allocation:
    return Allocation(
        job_id=job_id,
        state=row["State"].partition(" ")[0],  # "CANCELLED by 1234"
        started_at=_moment(row["Start"]),
        ended_at=_moment(row["End"]),
        elapsed_s=int(row["ElapsedRaw"] or 0),
        gpus=gpus_in(row["AllocTRES"]),
        source="sacct",
        submitted_at=_moment(row["Submit"]),
        user=row["User"],
        account=row["Account"],
        partition=row["Partition"],
        qos=row["QOS"],
        nodes=row["NodeList"],
        tres=row["AllocTRES"],
    )


def _moment(text: str) -> float | None:
    if not text.isdecimal():  # such as N/A or Unknown
        return None
    return float(text)
