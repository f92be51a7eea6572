"""Where the GPU-hours of any jobs went, from sacct's rows."""

import functools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from jobctl.core import units
from jobctl.core.backends import queries
from jobctl.core.backends.history import PastAllocation, Selection
from jobctl.login.accounting import changes, unused, verdicts
from jobctl.login.accounting.changes import Change, Example, Loss
from jobctl.login.accounting.periods import Period, month_of
from jobctl.login.accounting.verdicts import Judge, Owner, Verdict

# A cluster has few different requests, and many jobs.
_gpus_in = functools.lru_cache(maxsize=1000)(queries.gpus_in)
_gpu_type_in = functools.lru_cache(maxsize=1000)(queries.gpu_type_in)

# A row's key, from an allocation, how it ended, and the moment from which it is counted.
GROUPINGS: dict[str, Callable[[PastAllocation, Verdict, float], str]] = {
    "cause": lambda _, verdict, __: verdict.cause,
    "outcome": lambda _, verdict, __: verdict.outcome,
    "name": lambda allocation, _, __: allocation.name,
    "user": lambda allocation, _, __: allocation.user,
    "account": lambda allocation, _, __: allocation.account,
    "partition": lambda allocation, _, __: allocation.partition,
    "gpu_type": lambda allocation, _, __: _gpu_type_in(allocation.tres),
    "month": lambda _, __, moment: month_of(moment),
}
BY_JOB = "job"  # whose rows are the jobs themselves
_LOST = (verdicts.FAILED, verdicts.TIMED_OUT, verdicts.INTERRUPTED)


@dataclass(slots=True)
class AuditedJob:
    """One job, or one task of an array. Its state and cause are those of its last allocation in the period."""

    job_id: str
    name: str
    user: str
    state: str = ""  # SLURM's
    gpu_hours: float = 0.0
    cause: str | None = None  # None if it completed, or still runs
    run: str | None = None
    outcome: str = ""
    lost_gpu_hours: float = 0.0
    started_at: str = ""
    log: str | None = None
    log_problem: str | None = None  # not_found | unreadable | overwritten | not_read


@dataclass(frozen=True)
class CauseOfHours:
    """The allocations that ended for one cause. `completed` and `running` count as causes, so that all add up."""

    cause: str
    jobs: int
    gpu_hours: float
    advice: str | None
    outcome: str


@dataclass(frozen=True)
class AuditRow:
    key: str
    jobs: int
    gpu_hours: float
    lost_gpu_hours: float


@dataclass(frozen=True)
class Audit:
    """The GPU-hours of some jobs in a period."""

    users: list[str]  # empty for everyone
    accounts: list[str]
    since: str | None
    until: str | None
    gpu_hours: float
    lost_gpu_hours: float  # in allocations that failed, timed out or were interrupted
    jobs_without_gpus: int  # which are left out of everything else
    causes: list[CauseOfHours]  # the largest first
    unused: list[unused.Request]
    changes: list[Change]
    by: str
    rows: list[AuditRow]  # empty when `by` is job
    jobs: list[AuditedJob]  # the oldest first


@dataclass(slots=True)
class _Sum:
    job_ids: set[str] = field(default_factory=set)
    gpu_hours: float = 0.0
    lost_gpu_hours: float = 0.0
    largest_gpu_hours: float = -1.0
    verdict_on_largest: Verdict = Verdict(verdicts.UNKNOWN)  # noqa: RUF009

    def add(self, job_id: str, verdict: Verdict, gpu_hours: float, *, is_lost: bool) -> None:
        self.job_ids.add(job_id)
        self.gpu_hours += gpu_hours
        if is_lost:
            self.lost_gpu_hours += gpu_hours
        if gpu_hours > self.largest_gpu_hours:
            self.largest_gpu_hours = gpu_hours
            self.verdict_on_largest = verdict


def audit(allocations: Iterable[PastAllocation], selection: Selection, period: Period, by: str, judge: Judge) -> Audit:
    tally = _Tally(period, by, judge)
    for allocation in allocations:
        tally.add(allocation)
    causes = tally.causes()
    return Audit(
        users=list(selection.users),
        accounts=list(selection.accounts),
        since=units.iso_time(period.since),
        until=units.iso_time(period.until),
        gpu_hours=sum(cause.gpu_hours for cause in causes),
        lost_gpu_hours=sum(each.lost_gpu_hours for each in tally.by_cause.values()),
        jobs_without_gpus=len(tally.without_gpus),
        causes=causes,
        unused=tally.requests.known(),
        changes=tally.changes(),
        by=by,
        rows=tally.rows(),
        jobs=sorted(tally.jobs.values(), key=lambda job: job.started_at),
    )


class _Tally:
    """An audit while it is summed. It keeps little of each allocation, since there may be a great many."""

    def __init__(self, period: Period, by: str, judge: Judge) -> None:
        self._period = period
        self._by = by
        self._judge = judge
        self._by_key: dict[str, _Sum] = defaultdict(_Sum)
        self._losses: dict[str, Loss] = defaultdict(Loss)
        self.by_cause: dict[str, _Sum] = defaultdict(_Sum)
        self.jobs: dict[tuple[str, str], AuditedJob] = {}  # by id and user, since ids are reused
        self.without_gpus: set[str] = set()
        self.requests = unused.Requests()

    def add(self, allocation: PastAllocation) -> None:
        pieces = list(self._period.pieces(allocation.started_at, allocation.held_until, monthly=self._by == "month"))
        if not pieces:
            return
        gpus = _gpus_in(allocation.tres)
        if not gpus:
            self.without_gpus.add(allocation.job_id)
            return
        owner = self._judge.owner_of(allocation)
        verdict = self._judge.verdict_on(allocation, owner)
        is_lost = _is_lost(verdict, owner)
        share = sum(piece.share for piece in pieces)
        all_gpu_hours = units.gpu_hours(gpus, allocation.held_s)
        gpu_hours = all_gpu_hours * share

        job = self._job_of(allocation, verdict, owner)
        job.gpu_hours += gpu_hours
        self.by_cause[verdict.cause].add(job.job_id, verdict, gpu_hours, is_lost=is_lost)
        if self._by != BY_JOB:
            for piece in pieces:
                key = GROUPINGS[self._by](allocation, verdict, piece.begins_at)
                self._by_key[key].add(job.job_id, verdict, all_gpu_hours * piece.share, is_lost=is_lost)
        if is_lost:
            job.lost_gpu_hours += gpu_hours
            self._losses[verdict.cause].add(Example(allocation, verdict, owner, gpu_hours))
        elif verdict.outcome == verdicts.COMPLETED:
            idle_gpu_hours = self.requests.add(allocation, gpus, share)
            if idle_gpu_hours:
                idle = Verdict(changes.IDLE_GPUS)
                self._losses[idle.cause].add(Example(allocation, idle, owner, idle_gpu_hours))

    def _job_of(self, allocation: PastAllocation, verdict: Verdict, owner: Owner | None) -> AuditedJob:
        """The allocation's job, brought up to date. A job's allocations come in any order."""
        user = sys.intern(allocation.user)
        job = self.jobs.get((allocation.job_id, user))
        if job is None:
            job = AuditedJob(allocation.job_id, sys.intern(allocation.name), user)
            self.jobs[job.job_id, user] = job
        started_at = units.iso_time(allocation.started_at) or ""
        if started_at < job.started_at:
            return job
        job.started_at = started_at
        job.state = sys.intern(allocation.state)
        job.outcome = verdict.outcome
        job.cause = verdict.cause
        if verdict.outcome in (verdicts.COMPLETED, verdicts.RUNNING):
            job.cause = None
        job.log = verdict.log
        job.log_problem = verdict.log_problem
        if owner:
            job.run = owner.run_id
        return job

    def causes(self) -> list[CauseOfHours]:
        causes = []
        for cause, each in self.by_cause.items():
            verdict = each.verdict_on_largest
            advice = changes.advice_on(verdict)
            causes.append(CauseOfHours(cause, len(each.job_ids), each.gpu_hours, advice, verdict.outcome))
        return sorted(causes, key=lambda cause: (-cause.gpu_hours, cause.cause))

    def rows(self) -> list[AuditRow]:
        rows = []
        for key, each in sorted(self._by_key.items()):
            rows.append(AuditRow(key, len(each.job_ids), each.gpu_hours, each.lost_gpu_hours))
        if self._by == "month":
            return rows
        return sorted(rows, key=lambda row: row.gpu_hours, reverse=True)

    def changes(self) -> list[Change]:
        gpus_are_measured = any(request.resource == unused.GPUS for request in self.requests.known())
        if not gpus_are_measured:
            self._losses.pop(changes.IDLE_GPUS, None)
        return changes.largest(self._losses)


def _is_lost(verdict: Verdict, owner: Owner | None) -> bool:
    """A jobctl run goes on after a time limit or an interruption. `usage` knows what that cost it."""
    if owner:
        return verdict.outcome == verdicts.FAILED
    return verdict.outcome in _LOST
