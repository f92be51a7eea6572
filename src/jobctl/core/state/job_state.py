"""Where one job stands, and what it has cost."""

import dataclasses
from dataclasses import dataclass

from jobctl.core.backends.queries import ENDED, QueueRow
from jobctl.core.store.jobs import Accounting, Allocation, Job, Stay

WAITING, RUNNING, OVER = "waiting", "running", "over"
_FRESH_FOR_S, _SILENT_FOR_S = 30, 300  # a supervisor writes its stay every 10 s


@dataclass(frozen=True)
class QueueAnswer:
    """The scheduler's answer about one job."""

    row: QueueRow | None = None
    alive: bool = False  # for a local job


def job_id_of(job: Job, row: QueueRow | None) -> str | None:
    """From squeue, if sbatch's answer was lost."""
    return job.job_id or (row.allocation.job_id if row else None)


@dataclass(frozen=True)
class JobState:
    job: Job
    phase: str
    slurm_state: str | None  # how it ended
    row: QueueRow | None
    allocations: list[Allocation]

    @property
    def job_id(self) -> str | None:
        return job_id_of(self.job, self.row)

    @property
    def gpu_hours(self) -> float:
        return sum(allocation.gpu_hours for allocation in self.allocations)

    @property
    def is_unanswered(self) -> bool:
        return self.job_id is None and self.job.submission.backend != "local"

    @property
    def was_never_queued(self) -> bool:
        """sbatch did not answer, and the job has not shown up since."""
        return self.phase == OVER and self.is_unanswered and not self.job.submission.is_rebuilt

    @property
    def lost_its_supervisor(self) -> bool:
        was_at_work = bool(self.job.stays) and not self.job.stays[-1].ended
        was_killed = self.slurm_state == "FAILED" or self.job.submission.backend == "local"
        return self.phase == OVER and was_at_work and was_killed

    @property
    def was_cancelled(self) -> bool:
        # A job cancelled just after a requeue keeps REQUEUED as its last row.
        return self.phase == OVER and self.slurm_state in ("CANCELLED", "REQUEUED")


def phase_of(job: Job, queue_answer: QueueAnswer | None, now: float) -> str:
    """`sighting` is None where the scheduler was not asked, or did not answer."""
    stay = job.stays[-1] if job.stays else None
    if job.is_final:
        return OVER
    if queue_answer is None:
        if stay is None or (stay.ended and stay.interrupted_by and job.submission.backend != "allocation"):
            return WAITING
        lost = job.submission.backend == "local" and now - stay.seen_at > _SILENT_FOR_S
        return OVER if stay.ended or lost else RUNNING
    if queue_answer.alive:
        return RUNNING if stay else WAITING
    row = queue_answer.row
    if row is None:
        # squeue may hide a colleague's jobs, or be another cluster's, while the supervisor is plainly alive.
        alive = stay is not None and not stay.ended and now - stay.seen_at < _FRESH_FOR_S
        return RUNNING if alive and job.submission.backend != "local" else OVER
    if job.submission.backend == "allocation":
        return _phase_as_guest(job, row, now)
    if row.has_ended:
        return OVER
    requeued = row.state == "COMPLETING" and stay is not None and row.restarts > stay.restart
    return WAITING if row.is_waiting or requeued else RUNNING


def _phase_as_guest(job: Job, row: QueueRow, now: float) -> str:
    """Under `jobctl run`, the user's job may go on long after ours, and each requeue of it is a new job to us."""
    stay = job.stays[-1] if job.stays else None
    concluded = stay is not None and stay.ended and not stay.interrupted_by
    if row.restarts == job.submission.restart + 1 and (row.is_waiting or row.state == "COMPLETING") and not concluded:
        return WAITING
    seen_at = stay.seen_at if stay else job.submission.submitted_at
    gone = row.has_ended or row.is_waiting or row.restarts != job.submission.restart
    return OVER if gone or (stay and stay.ended) or now - seen_at > _SILENT_FOR_S else RUNNING


def of(job: Job, queue_answer: QueueAnswer | None, now: float) -> JobState:
    phase = phase_of(job, queue_answer, now)
    row = queue_answer.row if queue_answer else None
    state = job.accounting.state if job.accounting else None
    if row and row.has_ended and job.submission.backend != "allocation":
        state = row.state
    live = phase == RUNNING and queue_answer is not None
    return JobState(job, phase, state, row, _allocations(job, row, now if live else None))


def needs_accounting(job: Job, queue_answer: QueueAnswer, now: float) -> bool:
    """Whether an allocation has ended that is not stored yet."""
    if job.is_final:
        return False
    if phase_of(job, queue_answer, now) == OVER:
        return True
    stored = job.accounting.restarts if job.accounting else 0
    return (
        job.submission.backend != "allocation" and queue_answer.row is not None and queue_answer.row.restarts > stored
    )


def accounting_from(job: Job, queue_answer: QueueAnswer, rows: list[Allocation], now: float) -> Accounting | None:
    """What may be stored of sacct's rows. None while they lag behind what is known to have happened."""
    ended = [row for row in rows if row.ended_at is not None and row.state in (*ENDED, "REQUEUED", "RESIZING")]
    used = [row for row in ended if row.started_at is not None]
    seen = queue_answer.row
    if phase_of(job, queue_answer, now) != OVER:
        return Accounting(ended, seen.restarts, final=False) if seen and len(ended) >= seen.restarts else None
    if not rows or len(ended) < len(rows) or len(used) < len(job.stays):
        return None
    state = seen.state if seen and seen.has_ended else rows[-1].state
    return Accounting(ended, len(ended), True, None if job.submission.backend == "allocation" else state)


def _allocations(job: Job, row: QueueRow | None, now: float | None) -> list[Allocation]:
    """The best source for each allocation: sacct, then squeue, then the supervisor's clock."""
    stored = job.accounting.rows if job.accounting else []
    if job.is_final and stored and len(stored) >= len(job.stays):
        found, stays = list(stored), []
    else:
        covered = job.accounting.restarts if job.accounting else 0
        found, stays = list(stored), [stay for stay in job.stays if stay.restart >= covered]
        if row and _shows_own_allocation(job, row):
            ended_at = row.allocation.ended_at if row.has_ended else None
            found.append(dataclasses.replace(row.allocation, ended_at=ended_at))
            stays = [stay for stay in stays if stay.restart != row.restarts]
    had_gpus = job.submission.gpus and not (job.stays and all(stay.interrupted_by == "no_gpus" for stay in job.stays))
    if had_gpus and not any(allocation.gpus for allocation in found):  # GPUs are not accounted
        found, stays = [], job.stays
    found += [_by_clock(job, stay, now if stay is job.stays[-1] else None) for stay in stays]
    return sorted((each for each in found if each.started_at is not None), key=lambda each: each.started_at or 0)


def _shows_own_allocation(job: Job, row: QueueRow) -> bool:
    if job.submission.backend == "allocation" or row.is_waiting or not row.allocation.nodes:
        return False
    if row.has_ended:  # it is sacct's now, or else the clock's, lest the figure change when squeue forgets the job
        return not job.stays
    # A requeued job counts the restart while its old allocation is still completing.
    return row.state != "COMPLETING" or not row.restarts or any(stay.restart == row.restarts for stay in job.stays)


def _by_clock(job: Job, stay: Stay, now: float | None) -> Allocation:
    running = now is not None and not stay.ended
    until = max(now, stay.seen_at) if now and running else stay.seen_at
    return Allocation(
        job_id=stay.job_id,
        state="RUNNING" if running else "ENDED",
        started_at=stay.started_at,
        ended_at=None if running else until,
        elapsed_s=until - stay.started_at,
        gpus=job.submission.gpus,
        source="clock",
        user=job.submission.user,
        account=stay.account,
        partition=stay.partition,
        nodes=",".join(stay.nodes),
    )
