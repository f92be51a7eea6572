"""Each backend finds and cancels only what is its own."""

from dataclasses import replace

import pytest

from jobctl.core.backends import control
from jobctl.core.backends.backend import LiveJob, backend_of
from jobctl.core.backends.queries import Queue, QueueRow
from jobctl.core.store.jobs import Allocation, Job, Submission


def submission(backend):
    return Submission("train-1", "exp.run.train-1", 1, backend, "someone", 1, 0, job_id="7")


def row(name, job_id):
    return QueueRow(name, Allocation(job_id, "RUNNING", 0, None, 5, 1, "squeue"))


@pytest.mark.parametrize(
    ("backend", "uses_slurm", "is_charged", "is_own_job"),
    [
        ("sbatch", True, True, True),
        ("submitit", True, True, True),
        ("local", False, False, True),
        ("allocation", True, True, False),
        ("from a later release", True, True, True),
    ],
)
def test_a_stored_name_gives_the_backend(backend, uses_slurm, is_charged, is_own_job):
    found = backend_of(submission(backend))
    assert (found.uses_slurm, found.is_charged, found.is_own_job) == (uses_slurm, is_charged, is_own_job)


@pytest.mark.parametrize(("backend", "job_id"), [("sbatch", "8"), ("allocation", "7")])
def test_our_job_is_found_by_its_name_and_the_users_by_its_id(backend, job_id):
    queue = Queue([row("another name", "7"), row("exp.run.train-1", "8")])
    job = Job(submission(backend))
    assert backend_of(job.submission).find_row(job, queue).allocation.job_id == job_id


def test_a_task_is_not_taken_for_another_array_that_has_its_id():
    task = Job(replace(submission("sbatch"), job_id="7_0", array="our array"))
    backend = backend_of(task.submission)
    assert backend.find_row(task, Queue([row("our array", "7_0")])) is not None
    assert backend.find_row(task, Queue([row("another array", "7_0")])) is None


@pytest.mark.parametrize(("backend", "expected"), [("sbatch", ["7"]), ("allocation", []), ("local", [])])
def test_only_jobctls_own_slurm_job_is_cancelled_in_slurm(monkeypatch, backend, expected):
    cancelled = []
    monkeypatch.setattr(control, "cancel", cancelled.extend)
    stored = submission(backend)
    backend_of(stored).cancel([LiveJob(stored, "7"), LiveJob(stored, None)])
    assert cancelled == expected
