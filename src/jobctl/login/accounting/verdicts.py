"""How one allocation of any job ended, and why."""

import signal
from pathlib import Path
from typing import NamedTuple

from jobctl.core.backends.history import PastAllocation, PastStep
from jobctl.core.backends.steps import log_tells_of_failed_task
from jobctl.core.debug_log import passing_over
from jobctl.core.diagnosis import first_cause
from jobctl.core.errors import InputError
from jobctl.core.state.training import CAUSE_OF_SLURM_STATE
from jobctl.core.store import attempts, files, groups, homes, jobs
from jobctl.core.store.attempts import Diagnosis
from jobctl.core.store.run import Run
from jobctl.login.accounting import job_files

COMPLETED = "completed"
RUNNING = "running"
CANCELLED = "cancelled"
FAILED = "failed"
TIMED_OUT = "timed_out"
INTERRUPTED = "interrupted"
UNKNOWN = "unknown"
NOT_READ = "not_read"

_CAUSE_OF_STATE = CAUSE_OF_SLURM_STATE | {
    "COMPLETED": COMPLETED,
    "RESIZING": COMPLETED,  # it goes on in the next row
    "RUNNING": RUNNING,
    "SUSPENDED": RUNNING,
    "CANCELLED": CANCELLED,
    "REQUEUED": "requeued",
}
_OUTCOME_OF_CAUSE = {  # any other cause is a failure
    COMPLETED: COMPLETED,
    RUNNING: RUNNING,
    **dict.fromkeys((CANCELLED, "stopped"), CANCELLED),
    "time_limit": TIMED_OUT,
    **dict.fromkeys(("requeued", "preempted", "node_failure"), INTERRUPTED),
}
_BROKEN_STEP_STATES = ("FAILED", "OUT_OF_MEMORY", "NODE_FAIL", "TIMEOUT", "CANCELLED")


class Verdict(NamedTuple):
    cause: str
    advice: str | None = None  # if a log or a run's record gave the cause
    log: str | None = None
    log_problem: str | None = None

    @property
    def outcome(self) -> str:
        return outcome_of(self.cause)


class Owner(NamedTuple):
    """The jobctl run that a job belongs to."""

    run_id: str | None  # None for a task of a sweep whose home is not known here
    job_key: str | None  # None for a task of a sweep


def outcome_of(cause: str) -> str:
    return _OUTCOME_OF_CAUSE.get(cause, FAILED)


class Judge:
    """It tries a jobctl run's record first, and then SLURM's state and the logs. `searched` need not exist."""

    def __init__(self, searched: list[Path], *, reads_logs: bool) -> None:
        self._homes = searched
        self._reads_logs = reads_logs
        self._finder = job_files.LogFinder()
        self._runs_by_array: dict[str, list[str]] = {}

    def owner_of(self, allocation: PastAllocation) -> Owner | None:
        """None for a job that jobctl did not submit."""
        named = jobs.owner_and_key_in(allocation.name)
        if named is None:
            return None
        owner_id, key = named
        task = allocation.job_id.partition("_")[2]
        if not task.isdecimal():
            return Owner(owner_id, key)
        if allocation.name not in self._runs_by_array:
            self._runs_by_array[allocation.name] = self._runs_of_array(owner_id, key)
        run_ids = self._runs_by_array[allocation.name]
        if int(task) >= len(run_ids):
            return Owner(None, None)
        return Owner(run_ids[int(task)], None)

    def verdict_on(self, allocation: PastAllocation, owner: Owner | None) -> Verdict:
        cause = _CAUSE_OF_STATE.get(allocation.state, UNKNOWN)
        if owner and cause not in (COMPLETED, RUNNING):
            recorded = self._recorded_verdict(allocation, owner)
            if recorded:
                return recorded
        if cause == COMPLETED and not owner:  # a supervisor exits with 0 only once the work is done
            cause = self._cause_in_steps(allocation) or COMPLETED
        if outcome_of(cause) not in (FAILED, TIMED_OUT):
            return Verdict(cause)
        if not self._reads_logs:
            return Verdict(cause, log_problem=NOT_READ)
        return self._verdict_by_logs(allocation, cause)

    def _cause_in_steps(self, allocation: PastAllocation) -> str | None:
        """What a script's exit code hides, as after `srun train; echo done`."""
        broken = _broken_steps(allocation)
        for step in broken:
            if not _may_have_outlived_its_script(step, allocation):
                return CAUSE_OF_SLURM_STATE.get(step.state, UNKNOWN)
        if broken and self._reads_logs and self._log_tells_of_failed_task(allocation):
            return UNKNOWN
        return None

    def _log_tells_of_failed_task(self, allocation: PastAllocation) -> bool:
        for path in self._finder.logs_of(allocation).paths:
            with passing_over(OSError):
                if log_tells_of_failed_task(Path(path)):
                    return True
        return False

    def _verdict_by_logs(self, allocation: PastAllocation, by_slurm: str) -> Verdict:
        logs = self._finder.logs_of(allocation)
        verdict = Verdict(by_slurm, log_problem=logs.problem or job_files.UNREADABLE)
        for path in logs.paths:
            with passing_over(OSError):
                diagnosis = first_cause.diagnose_log(Path(path))
                if _is_convincing(diagnosis, by_slurm):
                    return Verdict(diagnosis.cause, diagnosis.advice, path)
                if verdict.log is None:
                    verdict = Verdict(by_slurm, log=path)
        return verdict

    def _runs_of_array(self, group_id: str, key: str) -> list[str]:
        for home in self._homes:
            with passing_over(OSError, *files.MISREAD):
                group = groups.open_group(groups.group_dir(home, group_id))
                array = group.read_array(key) if group else None
                if array:
                    return array.runs
        return []

    def _recorded_verdict(self, allocation: PastAllocation, owner: Owner) -> Verdict | None:
        """A supervisor also exits with 1 when it hands over to the next job, or stops on request."""
        if owner.run_id is None:
            return None
        for home in self._homes:
            with passing_over(OSError, InputError, *files.MISREAD):
                return _verdict_in_record(Run.open(homes.run_dir(home, owner.run_id)), allocation)
        return None


def _verdict_in_record(run: Run, allocation: PastAllocation) -> Verdict | None:
    for attempt in reversed(attempts.read_all(run)):
        began_in_it = allocation.started_at - 1 <= attempt.started_at <= allocation.held_until + 1
        if attempt.job_id != allocation.job_id or not began_in_it:
            continue
        if attempt.state in (CANCELLED, "stopped"):
            return Verdict(attempt.state)
        if attempt.diagnosis:
            return Verdict(attempt.diagnosis.cause, attempt.diagnosis.advice)
        return None
    return None


def _is_convincing(diagnosis: Diagnosis, by_slurm: str) -> bool:
    """Whether the log knows better than SLURM."""
    if diagnosis.cause in (UNKNOWN, by_slurm):
        return False
    if by_slurm == "time_limit":  # a job that ran on may have handled an exception, but it may also have hung
        return diagnosis.cause != "user_code" and outcome_of(diagnosis.cause) == FAILED
    return by_slurm == UNKNOWN


def _broken_steps(allocation: PastAllocation) -> list[PastStep]:
    """The steps that failed or died of a signal, less those that the script then repeated with success."""
    repeated_well = set()
    broken = []
    for step in reversed(allocation.steps):
        if not step.id[:1].isdecimal():  # the script itself, or SLURM's own step
            continue
        if step.state == "COMPLETED" and step.command:
            repeated_well.add(step.command)
        elif step.state in _BROKEN_STEP_STATES and step.command not in repeated_well:
            broken.append(step)
    return broken


def _may_have_outlived_its_script(step: PastStep, allocation: PastAllocation) -> bool:
    """SLURM ends such a step with the job. It records the same of one whose ranks it ended since one of them failed."""
    if step.state != "CANCELLED":
        return False
    ended_at = step.ended_at or allocation.held_until
    if step.signal == signal.SIGKILL:  # which comes some time after SIGTERM
        return ended_at > allocation.held_until
    return step.signal in (0, signal.SIGTERM) and ended_at >= allocation.held_until
