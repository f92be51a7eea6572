"""All the jobs of some users or accounts over a period, asked of sacct one window at a time."""

import math
import tempfile
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jobctl.core.backends import commands
from jobctl.core.backends.commands import CommandFailed
from jobctl.core.backends.queries import NoAccounting
from jobctl.core.debug_log import LOG

_WINDOW_S = 7 * 86400
_WINDOW_AFTER_EMPTY_S = 28 * 86400
_SHORTEST_WINDOW_S = 3600
_JOBS_PER_QUERY = 500
_PATIENCE_S = 120
# slurmdbd's words for a query beyond its MaxQueryTimeRange, and for an answer that is too large to send.
_TOO_HEAVY = ("Too wide of a date range", "exceeds size limit")
_DELIMITER = "\x1f"  # names and command lines hold "|"
# Free text comes last, so that nothing in it can shift a figure.
_FIELDS = (
    "JobID,JobIDRaw,State,ExitCode,Submit,Start,End,ElapsedRaw,TimelimitRaw,TotalCPU,AllocTRES,TRESUsageInTot,"
    "User,Account,Partition,NodeList,JobName,WorkDir,SubmitLine"
)
_LOG_FIELDS = "StdOut,StdErr"  # which older versions of sacct lack


class Selection(NamedTuple):
    """Whose jobs. With no users, everyone's; with no accounts, those of any."""

    users: tuple[str, ...] = ()
    accounts: tuple[str, ...] = ()

    @property
    def flags(self) -> list[str]:
        flags = ["--allusers"]
        if self.users:
            flags = [f"--user={','.join(self.users)}"]
        if self.accounts:
            flags.append(f"--accounts={','.join(self.accounts)}")
        return flags


class PastStep(NamedTuple):
    id: str  # 0, 1, batch, extern and so on
    state: str  # "CANCELLED by 1234" if somebody asked for that, and "CANCELLED" after any other signal
    signal: int  # that ended it, or 0
    ended_at: int | None
    usage: str  # TRESUsageInTot
    command: str


class PastAllocation(NamedTuple):
    """One stay of a job on nodes, which may still go on."""

    job_id: str  # such as 25, 25_1 or 25+1
    raw_id: str
    state: str
    submitted_at: int | None
    started_at: int
    ended_at: int | None
    elapsed_s: int
    time_limit_s: int | None
    cpu_time: str  # TotalCPU
    tres: str
    user: str
    account: str
    partition: str
    nodes: str
    name: str
    workdir: str
    command: str  # that submitted it, without its quotes
    stdout: str  # a pattern, or empty
    stderr: str
    steps: list[PastStep]

    @property
    def key(self) -> tuple[str, int | None, int]:
        return self.raw_id, self.submitted_at, self.started_at

    @property
    def held_until(self) -> int:
        """Its end, or now. That is more than `elapsed_s` after its start if the job was suspended."""
        return max(self.started_at + self.elapsed_s, self.ended_at or 0)

    @property
    def held_s(self) -> int:
        """A suspended job keeps its GPUs, and sreport charges it for them."""
        return self.held_until - self.started_at


def allocations(
    selection: Selection, since: float, until: float | None, *, in_detail: bool
) -> Iterator[PastAllocation]:
    """Each allocation that may touch the period, once and whole. `in_detail` adds its steps and its logs' names."""
    fields = _FIELDS
    if in_detail and "StdOut" in commands.call(["sacct", "--helpformat"]):
        fields += f",{_LOG_FIELDS}"
    flags = selection.flags
    if not in_detail:
        flags.append("--allocations")
    end = math.ceil(min(until or math.inf, time.time() + 1))
    crossing = {}  # an edge of a window
    for window, allocation in _by_window(flags, fields, math.floor(since), end):
        if allocation.key in crossing:
            continue
        is_within = allocation.started_at in window and (allocation.ended_at or window.stop) in window
        if not is_within:
            crossing[allocation.key] = allocation
        if is_within or not in_detail:
            yield allocation
    if in_detail:
        yield from _with_all_steps(list(crossing.values()), selection, fields)


def _by_window(flags: list[str], fields: str, start: int, end: int) -> Iterator[tuple[range, PastAllocation]]:
    """A window that the site finds too heavy is halved, and so are all after it."""
    allowed_s = _WINDOW_AFTER_EMPTY_S
    length_s = _WINDOW_S
    while start < end:
        window = range(start, min(start + length_s, start + allowed_s, end))
        length_s = _WINDOW_AFTER_EMPTY_S
        try:
            for allocation in _ask([*flags, f"--starttime={_utc(start)}", f"--endtime={_utc(window.stop)}"], fields):
                length_s = _WINDOW_S
                yield window, allocation
        except CommandFailed as error:  # which comes before the first row
            is_too_heavy = any(words in str(error) for words in _TOO_HEAVY)
            if not is_too_heavy or len(window) <= _SHORTEST_WINDOW_S:
                raise
            LOG.debug("halving the window: %s", error)
            allowed_s = len(window) // 2
            continue
        start = window.stop


def _with_all_steps(partial: list[PastAllocation], selection: Selection, fields: str) -> Iterator[PastAllocation]:
    """sacct leaves out the steps that lie outside a window, so these jobs are asked for again by their ids."""
    for first in range(0, len(partial), _JOBS_PER_QUERY):
        batch = {allocation.key: allocation for allocation in partial[first : first + _JOBS_PER_QUERY]}
        job_ids = sorted({allocation.job_id for allocation in batch.values()})
        for allocation in _ask([*selection.flags, f"--jobs={','.join(job_ids)}"], fields):
            if allocation.key in batch:
                batch[allocation.key] = allocation
        yield from batch.values()


def _utc(moment: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(moment))


def _ask(flags: list[str], fields: str) -> Iterator[PastAllocation]:
    """The answer goes through a file, since it can be larger than a login node's limit on memory."""
    argv = ["sacct", "--duplicates", "--noheader", "--noconvert", "--parsable", f"--delimiter={_DELIMITER}"]
    env = commands.query_environment() | {"TZ": "UTC0"}  # a local time can mean two moments
    with tempfile.TemporaryFile("w+", errors="surrogateescape", newline="\n") as answer:
        try:
            commands.call([*argv, *flags, f"--format={fields}"], env=env, timeout_s=_PATIENCE_S, into=answer)
        except CommandFailed as error:
            if "storage is disabled" in str(error):
                raise NoAccounting(str(error)) from None
            raise
        answer.seek(0)
        yield from _with_their_steps(_rows(answer, fields.count(",") + 1))


def _rows(lines: Iterable[str], field_count: int) -> Iterator[list[str]]:
    """Each field ends with the delimiter. A command line may hold line breaks, so a row can take several lines."""
    text = ""
    for line in lines:
        text += line
        values = text.split(_DELIMITER)
        if len(values) > field_count:
            yield values[:field_count]
            text = ""
        elif len(values) == 1:  # a site's banner
            text = ""


def _with_their_steps(rows: Iterable[list[str]]) -> Iterator[PastAllocation]:
    """A job's steps follow it."""
    allocation = None
    for row in rows:
        job_id, _, step_id = row[0].partition(".")
        if step_id:
            if allocation and allocation.job_id == job_id:
                allocation.steps.append(_step(step_id, row))
            continue
        if allocation:
            yield allocation
        allocation = _allocation(row)
    if allocation:
        yield allocation


def _allocation(row: list[str]) -> PastAllocation | None:
    """None for a job that never got its nodes."""
    job_id, raw_id, state, _, submit, start, end, elapsed, limit, cpu_time, tres, _, *texts = row
    user, account, partition, nodes, name, workdir, command, *logs = texts
    if not (start.isdecimal() and elapsed.isdecimal() and tres):
        return None
    time_limit_s = None
    if limit.isdecimal():  # and not UNLIMITED or Partition_Limit
        time_limit_s = int(limit) * 60
    stdout, stderr = logs or ("", "")
    return PastAllocation(
        job_id=job_id,
        raw_id=raw_id,
        state=state.partition(" ")[0],  # "CANCELLED by 1234"
        submitted_at=_number(submit),
        started_at=int(start),
        ended_at=_number(end),
        elapsed_s=int(elapsed),
        time_limit_s=time_limit_s,
        cpu_time=cpu_time,
        tres=tres,
        user=user,
        account=account,
        partition=partition,
        nodes=nodes,
        name=name,
        workdir=workdir,
        command=command,
        stdout=stdout,
        stderr=stderr,
        steps=[],
    )


def _step(step_id: str, row: list[str]) -> PastStep:
    _, _, state, exit_code, _, _, end, _, _, _, _, usage, _, _, _, _, _, _, command, *_ = row
    signal = _number(exit_code.partition(":")[2]) or 0
    return PastStep(step_id, state, signal, _number(end), usage, command)


def _number(text: str) -> int | None:
    if not text.isdecimal():  # such as Unknown
        return None
    return int(text)
