"""Where one job stands, and what it has cost."""

from dataclasses import replace
from typing import NamedTuple

from jobctl.core.backends.backend import Backend, backend_of
from jobctl.core.backends.queries import ENDED, QueueRow
from jobctl.core.store.jobs import Accounting, Allocation, AllocationClock, Job

WAITING = "waiting"
RUNNING = "running"
OVER = "over"

# A supervisor writes its clock every 10 s.
_ALIVE_IF_SEEN_WITHIN_S = 30
_LOST_IF_SILENT_FOR_S = 300
_STATES_OF_ENDED_ALLOCATION = {*ENDED, "REQUEUED", "RESIZING"}


class QueueAnswer(NamedTuple):
    """The scheduler's answer about one job."""

    row: QueueRow | None = None
    alive: bool = False  # for a local job


def job_id_of(job: Job, row: QueueRow | None) -> str | None:
    if job.job_id:
        return job.job_id
    if row:  # sbatch's answer was lost
        return row.allocation.job_id
    return None


class JobState(NamedTuple):
    """A job's stored facts, joined with the scheduler's answer about it."""

    job: Job
    phase: str  # WAITING, RUNNING or OVER
    slurm_state: str | None  # how it ended
    row: QueueRow | None
    allocations: list[Allocation]

    @property
    def backend(self) -> Backend:
        return backend_of(self.job.submission)

    @property
    def job_id(self) -> str | None:
        return job_id_of(self.job, self.row)

    @property
    def gpu_hours(self) -> float:
        return sum(allocation.gpu_hours for allocation in self.allocations)

    @property
    def is_unanswered(self) -> bool:
        return self.job_id is None and self.backend.uses_slurm

    @property
    def was_never_queued(self) -> bool:
        """sbatch did not answer, and the job has not shown up since."""
        return self.phase == OVER and self.is_unanswered and not self.job.submission.is_rebuilt

    @property
    def lost_its_supervisor(self) -> bool:
        was_at_work = bool(self.job.clocks) and not self.job.supervisor_has_ended
        was_killed = self.slurm_state == "FAILED" or not self.backend.uses_slurm
        return self.phase == OVER and was_at_work and was_killed

    @property
    def was_cancelled(self) -> bool:
        # A job cancelled just after a requeue keeps REQUEUED as its last row.
        return self.phase == OVER and self.slurm_state in ("CANCELLED", "REQUEUED")


def derive(job: Job, queue_answer: QueueAnswer | None, now: float) -> JobState:
    """`queue_answer` is None where the scheduler was not asked, or did not answer."""
    phase = phase_of(job, queue_answer, now)
    row = None
    running_until = None
    if queue_answer is not None:
        row = queue_answer.row
        if phase == RUNNING:
            running_until = now
    return JobState(job, phase, _ending(job, row), row, _allocations(job, row, running_until))


def _ending(job: Job, row: QueueRow | None) -> str | None:
    """SLURM's word for how the job ended. The end of the user's own job says nothing of the run."""
    if row and row.has_ended and backend_of(job.submission).is_own_job:
        return row.state
    if job.accounting:
        return job.accounting.state
    return None


def phase_of(job: Job, queue_answer: QueueAnswer | None, now: float) -> str:
    if job.is_final:
        return OVER
    if queue_answer is None:
        return _phase_by_clock(job, now)
    if queue_answer.alive:
        return RUNNING if job.clocks else WAITING
    if queue_answer.row is None:
        return _phase_if_absent(job, now)
    if backend_of(job.submission).is_own_job:
        return _phase_by_row(job, queue_answer.row)
    return _phase_in_users_allocation(job, queue_answer.row, now)


def _phase_by_clock(job: Job, now: float) -> str:
    """Without the scheduler's answer, only the supervisor's clock tells."""
    backend = backend_of(job.submission)
    clock = job.last_clock
    if clock is None:
        return WAITING
    if clock.ended:
        is_requeued = clock.interrupted_by and backend.is_own_job
        return WAITING if is_requeued else OVER
    if not backend.uses_slurm and now - clock.seen_at > _LOST_IF_SILENT_FOR_S:
        return OVER
    return RUNNING


def _phase_if_absent(job: Job, now: float) -> str:
    """squeue may hide a colleague's jobs, or be another cluster's, while the supervisor is plainly alive."""
    clock = job.last_clock
    if clock is None or clock.ended or not backend_of(job.submission).uses_slurm:
        return OVER
    if now - clock.seen_at < _ALIVE_IF_SEEN_WITHIN_S:
        return RUNNING
    return OVER


def _phase_by_row(job: Job, row: QueueRow) -> str:
    if row.has_ended:
        return OVER
    if row.is_waiting:
        return WAITING
    clock = job.last_clock
    is_being_requeued = row.state == "COMPLETING" and clock is not None and row.restarts > clock.restart
    if is_being_requeued:
        return WAITING
    return RUNNING


def _phase_in_users_allocation(job: Job, row: QueueRow, now: float) -> str:
    """Under `jobctl run`, the user's job may go on long after ours, and each requeue of it is a new job to us."""
    clock = job.last_clock
    has_nothing_left = clock is not None and clock.ended and not clock.interrupted_by
    was_just_requeued = row.restarts == job.submission.restart + 1 and (row.is_waiting or row.state == "COMPLETING")
    if was_just_requeued and not has_nothing_left:
        return WAITING
    allocation_is_gone = row.has_ended or row.is_waiting or row.restarts != job.submission.restart
    if allocation_is_gone or job.supervisor_has_ended:
        return OVER
    if now - job.last_seen_at > _LOST_IF_SILENT_FOR_S:
        return OVER
    return RUNNING


def needs_accounting(job: Job, queue_answer: QueueAnswer, now: float) -> bool:
    """Whether an allocation has ended that is not stored yet."""
    if job.is_final:
        return False
    if phase_of(job, queue_answer, now) == OVER:
        return True
    if queue_answer.row is None or not backend_of(job.submission).is_own_job:
        return False
    return queue_answer.row.restarts > job.accounted_restarts


def accounting_from(job: Job, queue_answer: QueueAnswer, rows: list[Allocation], now: float) -> Accounting | None:
    """What may be stored of sacct's rows. None while they lag behind what is known to have happened."""
    ended = [row for row in rows if row.ended_at is not None and row.state in _STATES_OF_ENDED_ALLOCATION]
    queue_row = queue_answer.row
    if phase_of(job, queue_answer, now) != OVER:
        if queue_row is None or len(ended) < queue_row.restarts:
            return None
        return Accounting(ended, queue_row.restarts, final=False)
    if not rows or len(ended) < len(rows) or _count_started(rows) < len(job.clocks):
        return None
    if not backend_of(job.submission).is_own_job:
        state = None
    elif queue_row and queue_row.has_ended:
        state = queue_row.state
    else:
        state = rows[-1].state
    return Accounting(ended, len(ended), final=True, state=state)


def _count_started(rows: list[Allocation]) -> int:
    """SLURM 22.05 may never record the start of an allocation that is requeued within seconds."""
    started = [row for row in rows if row.started_at is not None]
    if rows[-1].started_at is None:  # sacct may only be lagging
        return len(started)
    requeued_without_start = [row for row in rows if row.started_at is None and row.state == "REQUEUED"]
    return len(started) + len(requeued_without_start)


def accounting_without_records(job: Job, queue_answer: QueueAnswer, *, final: bool) -> Accounting | None:
    """The supervisor's clock stands in for what sacct lacks, and squeue's last word is kept before it fades."""
    state = _ending(job, queue_answer.row)
    if not state and not final:
        return None
    so_far = job.accounting or Accounting([], 0, final=False)
    return replace(so_far, state=state, final=final)


def _allocations(job: Job, row: QueueRow | None, running_until: float | None) -> list[Allocation]:
    """The job's allocations, each from its best source: sacct, then squeue, then the supervisor's clock."""
    allocations, uncovered_clocks = _known_to_slurm(job, row)
    slurm_counts_no_gpus = _had_gpus(job) and not any(allocation.gpus for allocation in allocations)
    if slurm_counts_no_gpus:
        allocations = []
        uncovered_clocks = job.clocks
    for clock in uncovered_clocks:
        if running_until is not None and clock is job.last_clock and not clock.ended:
            allocations.append(_allocation_by_clock(job, clock, running_until))
        else:
            allocations.append(_allocation_by_clock(job, clock))
    started = [_with_suspensions(allocation) for allocation in allocations if allocation.started_at is not None]
    return sorted(started, key=lambda allocation: allocation.started_at or 0)


def _with_suspensions(allocation: Allocation) -> Allocation:
    """A suspended job keeps its GPUs, and sreport charges for that time. SLURM's elapsed time leaves it out."""
    if allocation.started_at is None or allocation.ended_at is None:
        return allocation
    held_s = allocation.ended_at - allocation.started_at
    return replace(allocation, elapsed_s=max(allocation.elapsed_s, held_s))


def _known_to_slurm(job: Job, row: QueueRow | None) -> tuple[list[Allocation], list[AllocationClock]]:
    """The allocations that sacct and squeue tell of, and the supervisor's clocks of the others."""
    allocations = []
    if job.accounting:
        allocations += job.accounting.rows
    if job.is_final and allocations and len(allocations) >= len(job.clocks):
        return allocations, []
    clocks = [clock for clock in job.clocks if clock.restart >= job.accounted_restarts]
    if row and _shows_own_allocation(job, row):
        if row.has_ended:
            allocations.append(row.allocation)
        else:  # squeue gives the time limit as its end
            allocations.append(replace(row.allocation, ended_at=None))
        clocks = [clock for clock in clocks if clock.restart != row.restarts]
    return allocations, clocks


def _had_gpus(job: Job) -> bool:
    never_got_them = bool(job.clocks) and all(clock.interrupted_by == "no_gpus" for clock in job.clocks)
    return bool(job.submission.gpus) and not never_got_them


def _shows_own_allocation(job: Job, row: QueueRow) -> bool:
    if not backend_of(job.submission).is_own_job or row.is_waiting or not row.allocation.nodes:
        return False
    if row.has_ended:  # it is sacct's now, or else the clock's, lest the figure change when squeue forgets the job
        return not job.clocks
    if row.state == "COMPLETING" and row.restarts:
        # A requeued job counts the restart while its old allocation is still completing.
        return any(clock.restart == row.restarts for clock in job.clocks)
    return True


def _allocation_by_clock(job: Job, clock: AllocationClock, running_until: float | None = None) -> Allocation:
    ended = Allocation(
        job_id=clock.job_id,
        state="ENDED",
        started_at=clock.started_at,
        ended_at=clock.seen_at,
        elapsed_s=clock.seen_at - clock.started_at,
        gpus=job.submission.gpus,
        source="clock",
        user=job.submission.user,
        account=clock.account,
        partition=clock.partition,
        nodes=",".join(clock.nodes),
    )
    if running_until is None:
        return ended
    elapsed_s = max(running_until, clock.seen_at) - clock.started_at
    return replace(ended, state="RUNNING", ended_at=None, elapsed_s=elapsed_s)
