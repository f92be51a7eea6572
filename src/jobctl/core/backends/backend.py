"""One interface to the three places where a job runs: SLURM's queue, this machine, and the user's own allocation."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from jobctl.core.backends import clusters, commands, control, local
from jobctl.core.backends.queries import Queue, QueueRow
from jobctl.core.store import jobs
from jobctl.core.store.jobs import Job, Submission
from jobctl.core.store.run import Run
from jobctl.core.store.spec import JobSpec

if TYPE_CHECKING:
    from jobctl.core.backends.submitting import Request, Sender


class LiveJob(NamedTuple):
    """A job to cancel. `job_id` is one that SLURM has just given for it, since ids are reused."""

    submission: Submission
    job_id: str | None


class Backend(ABC):
    """Where a job runs. The attributes are constants, so code that does no I/O may read them."""

    name: str  # as a spec and a submission store it
    uses_slurm: bool  # the job has an id and nodes, squeue and sacct know it, and srun starts its ranks
    is_charged: bool  # its GPU-hours count against a grant, and have a price
    is_own_job: bool  # jobctl made the job, and may cancel or requeue it; the run ends when the job does
    sends_through_submitit = False

    @abstractmethod
    def environment(self, options: Iterable[str], secrets: Mapping[str, str]) -> dict[str, str]:
        """The variables that a new job with these sbatch options starts with."""

    @abstractmethod
    def send(self, run: Run, submission: Submission, request: "Request", sender: "Sender") -> Submission:
        """Starts or queues a job. Returns the submission with the job's id, or with its host and process id."""

    @abstractmethod
    def find_row(self, job: Job, queue: Queue) -> QueueRow | None:
        """The job's row in squeue's answer."""

    @abstractmethod
    def cancel(self, live_jobs: list[LiveJob]) -> None: ...


class SlurmQueue(Backend):
    """A job that waits in SLURM's queue for nodes of its own."""

    uses_slurm = True
    is_charged = True
    is_own_job = True

    def __init__(self, name: str, *, sends_through_submitit: bool = False) -> None:
        self.name = name
        self.sends_through_submitit = sends_through_submitit

    def environment(self, options: Iterable[str], secrets: Mapping[str, str]) -> dict[str, str]:
        return commands.submission_environment(options, secrets)

    def send(self, run: Run, submission: Submission, request: "Request", sender: "Sender") -> Submission:
        from jobctl.core.backends import submitting  # every `status` loads this module, and submits nothing

        return replace(submission, job_id=submitting.queue_job(request, submission, sender))

    def find_row(self, job: Job, queue: Queue) -> QueueRow | None:
        if not job.submission.array:
            return queue.row_named(job.submission.name)
        row = queue.row_with_id(job.job_id)
        if row is not None and row.name == job.submission.array:
            return row
        return None

    def cancel(self, live_jobs: list[LiveJob]) -> None:
        ids_by_cluster: dict[str | None, list[str]] = {}
        for submission, job_id in live_jobs:
            if job_id:
                ids_by_cluster.setdefault(submission.cluster, []).append(job_id)
        for cluster, job_ids in ids_by_cluster.items():
            with clusters.on(cluster):
                control.cancel(job_ids)


class UsersAllocation(SlurmQueue):
    """Under `jobctl run`: a part of a job that the user made. Any further job of the run is sent to the queue."""

    is_own_job = False

    def find_row(self, job: Job, queue: Queue) -> QueueRow | None:
        return queue.row_with_id(job.job_id)  # the user chose its name

    def cancel(self, live_jobs: list[LiveJob]) -> None:
        """Leaves the user's job alone. The supervisor ends when it sees the request to cancel."""


class LocalProcesses(Backend):
    """A detached process on this machine, which runs the same batch script."""

    name = "local"
    uses_slurm = False
    is_charged = False
    is_own_job = True

    def environment(self, options: Iterable[str], secrets: Mapping[str, str]) -> dict[str, str]:
        env = dict(os.environ)
        env.pop("SLURM_JOB_ID", None)
        env.update(secrets)
        return env

    def send(self, run: Run, submission: Submission, request: "Request", sender: "Sender") -> Submission:
        pid = local.start([str(request.script), *request.args], request.env, jobs.log_path(run, submission.key))
        return replace(submission, host=os.uname().nodename, pid=pid)

    def find_row(self, job: Job, queue: Queue) -> QueueRow | None:
        return None

    def cancel(self, live_jobs: list[LiveJob]) -> None:
        for live_job in live_jobs:
            local.cancel(live_job.submission)


LOCAL = LocalProcesses()
SBATCH = SlurmQueue("sbatch")
SUBMITIT = SlurmQueue("submitit", sends_through_submitit=True)
USERS_ALLOCATION = UsersAllocation("allocation")
BACKENDS = {backend.name: backend for backend in (LOCAL, SBATCH, SUBMITIT, USERS_ALLOCATION)}


def backend_named(name: str) -> Backend:
    """A name from a later release is taken for SLURM's queue."""
    return BACKENDS.get(name, SBATCH)


def backend_of(stored: Submission | JobSpec) -> Backend:
    return backend_named(stored.backend)
