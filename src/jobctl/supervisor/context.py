"""The job that a supervisor heads: its record, its allocation, and whether it has been told to end."""

import math
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path

from jobctl.core.backends import allocation, queries, ranks, submitting
from jobctl.core.backends.backend import backend_of
from jobctl.core.backends.queries import QueueRow
from jobctl.core.debug_log import passing_over
from jobctl.core.errors import SchedulerError
from jobctl.core.store import attempts, jobs, preparation, rank_variables, requests
from jobctl.core.store import spec as specs
from jobctl.core.store.rank_variables import RankVariables
from jobctl.core.store.run import Run
from jobctl.supervisor.project_copy import ProjectCopy

_LONGEST_OUTAGE_S = 3600
_LONGEST_PAUSE_S = 15
_ANSWER_S = 15
QUICK_ANSWER_S = 2  # where a save or a requeue waits for the answer


class JobContext:
    def __init__(self, run: Run, key: str) -> None:
        self.terminated_by: int | None = None
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._note_signal)
        self.run = run
        os.environ[rank_variables.RUN_DIR] = str(run.dir)  # whose files are worth waiting for
        job = next(job for job in jobs.read_all(run) if job.key == key)
        self.submission = job.submission
        self.launch = self.submission.launch
        self.spec = specs.read(run, self.launch, self.submission.amendment, with_secrets=True)
        if self.submission.prepares:
            self.spec = preparation.as_seen_by_its_job(self.spec)
        self.shape = self.spec.shape(evaluating=not self.is_training)
        backend = backend_of(self.submission)
        self.allocation = allocation.current() if backend.uses_slurm else None
        self.runs_batch_script = self.is_training and self.spec.batch is not None
        if self.allocation:
            self.shape = ranks.with_all_cpus(self.shape, self.allocation.cpus_per_node)
        self.in_users_allocation = not backend.is_own_job
        self.last_row: QueueRow | None = None
        self.log_dir: Path | None = None
        self.killed_step_ids: set[str] = set()  # which a batch script had left running
        self.budget_ends_at = math.inf
        self.copy = ProjectCopy(run, self.spec, self.submission, self.say)
        os.umask(self.spec.umask)
        self.clock = self._new_clock()
        for earlier in job.clocks:
            if earlier.restart == self.clock.restart:  # whose supervisor was killed
                self.clock.started_at = earlier.started_at

    def _new_clock(self) -> jobs.AllocationClock:
        clock = jobs.AllocationClock(
            restart=0, job_id=None, nodes=[os.uname().nodename], started_at=0, seen_at=0, account="", partition=""
        )
        if self.allocation is None:
            return clock
        if not self.in_users_allocation:
            clock.restart = self.allocation.restart
        clock.job_id = self.allocation.job_id
        clock.nodes = self.allocation.nodes
        if not self.runs_batch_script:  # whose --ntasks may leave the number of nodes to SLURM
            clock.nodes = self.allocation.nodes[: self.shape.nodes]
        clock.account = os.environ.get("SLURM_JOB_ACCOUNT", "")
        clock.partition = os.environ.get("SLURM_JOB_PARTITION", "")
        return clock

    @property
    def is_training(self) -> bool:
        """False in an evaluation job."""
        return self.submission.step is None

    @property
    def is_own_slurm_job(self) -> bool:
        """Whether jobctl submitted this job to SLURM, and so may requeue it or queue another."""
        return self.allocation is not None and not self.in_users_allocation

    @property
    def is_interrupted(self) -> bool:
        """Whether the job must end before its work is done."""
        return bool(self.terminated_by or self.clock.interrupted_by)

    @property
    def rank_variables(self) -> RankVariables:
        """The variables that are the same for every start of the ranks."""
        return RankVariables(self.run.dir, self.run.id, self.launch, job_id=self.clock.job_id)

    @property
    def cancel_requested(self) -> bool:
        is_of_earlier_launch = self.is_training and self.run.last_launch() != self.launch
        if is_of_earlier_launch:  # which is as good as cancelled
            return True
        return requests.cancel(self.run.last_launch()) in requests.pending(self.run)

    def write_clock(self) -> None:
        self.clock.seen_at = time.time()
        if not self.clock.started_at:
            self.clock.started_at = self.clock.seen_at
        with passing_over(OSError):
            jobs.write_clock(self.run, self.submission.key, self.clock)

    def ask_queue(self, timeout_s: float = _ANSWER_S) -> QueueRow | None:
        """SLURM's view of this job. None on the local backend, or if the controller does not answer."""
        if self.allocation is None:
            return None
        was_terminated = self.terminated_by
        try:
            row = queries.queue_row(self.allocation.job_id, timeout_s)
        except SchedulerError as error:
            if self.terminated_by != was_terminated:  # the same signal killed squeue
                return self.ask_queue(timeout_s)
            self.say(f"squeue failed: {error}")
            return None
        if row is not None:
            self.last_row = row
        return row

    def pause(self, length_s: float) -> None:
        deadline = time.monotonic() + length_s
        while time.monotonic() < deadline and not self.terminated_by:
            time.sleep(0.2)

    def await_controller(self) -> None:
        self.outlast_outage(self._is_controller_down)

    def _is_controller_down(self) -> bool:
        try:
            if self.allocation:
                queries.queue_row(self.allocation.job_id)
        except SchedulerError as error:
            return submitting.is_silence(str(error))
        return False

    def outlast_outage(self, is_held_up: Callable[[], bool]) -> None:
        """Tries until SLURM answers, since nobody else would. The job cannot end while its controller is down."""
        deadline = time.monotonic() + _LONGEST_OUTAGE_S
        pause_s = 1
        while is_held_up() and time.monotonic() < deadline:
            self.say(f"SLURM does not answer; trying again in {pause_s} s")
            self.pause(pause_s)
            if self.terminated_by:
                return
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    def say(self, message: str) -> None:
        """Writes a line to the job's log, and to the log of the current start of the ranks."""
        line = f"{time.strftime('%Y-%m-%d %H:%M:%S')} jobctl: {message}\n".encode(errors="replace")
        with passing_over(OSError):
            os.write(2, line)
        if self.log_dir:
            with passing_over(OSError), (self.log_dir / attempts.SUPERVISOR_LOG).open("ab") as log:
                log.write(line)

    def _note_signal(self, number: int, _frame: object) -> None:
        self.terminated_by = number
