"""Looking at runs: one squeue for any number of them, and one sacct if an allocation has newly ended."""

import time
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from jobctl.core.backends import clusters, local, queries
from jobctl.core.backends.backend import backend_of
from jobctl.core.backends.commands import CommandMissing
from jobctl.core.debug_log import passing_over
from jobctl.core.errors import Damaged, SchedulerError
from jobctl.core.state import job_state, stages
from jobctl.core.state.job_state import OVER, QueueAnswer
from jobctl.core.state.run_state import RunState, derive
from jobctl.core.store import facts, files, jobs, lost_jobs
from jobctl.core.store.claims import ABANDONED_AFTER_S
from jobctl.core.store.jobs import Accounting, Allocation, Job, Submission
from jobctl.core.store.run import Run, is_run_dir

_RECORDS_OVERDUE_S = 7 * 86400  # sacct has had its chance by then


class _Answers:
    """What the scheduler has said of some jobs. Each mapping is by the job's name."""

    def __init__(self) -> None:
        self.queue: dict[str, QueueAnswer] = {}
        self.squeue_complaints: dict[str, str] = {}
        self.accounting: dict[str, Accounting] = {}  # only what is newly known
        self.sacct_complaints: dict[str, str] = {}


class _DueJob(NamedTuple):
    """A job with an allocation that has ended, and is not stored yet."""

    run: Run
    job: Job
    queue_answer: QueueAnswer

    @property
    def job_id(self) -> str | None:
        return job_state.job_id_of(self.job, self.queue_answer.row)


def observe(runs: list[Run], *, with_accounts: bool = True) -> list[RunState]:
    """The state of each run. It stores final accounting, and changes nothing else."""
    run_states = _observe(runs, {}, with_accounts)
    rebuilt = {}
    for folder, run_state in run_states.items():
        submissions = lost_jobs.rebuild_submissions(run_state.facts)
        if submissions:
            rebuilt[folder] = submissions
    if rebuilt:
        runs_with_lost_jobs = [run_states[folder].facts.run for folder in rebuilt]
        run_states |= _observe(runs_with_lost_jobs, rebuilt, with_accounts)
    _cancel_held_up_stages(run_states)
    return [run_states[run.dir] for run in runs]


def observe_one(run: Run) -> RunState:
    return observe([run])[0]


def first_outage(run_states: Iterable[RunState]) -> str | None:
    for run_state in run_states:
        if run_state.outage:
            return run_state.outage
    return None


def _observe(runs: list[Run], rebuilt: dict[Path, list[Submission]], with_accounts: bool) -> dict[Path, RunState]:
    """`rebuilt` and the result are by the run's folder."""

    def read_jobs(run: Run) -> list[Job]:
        return jobs.read_all(run, rebuilt.get(run.dir, []))

    jobs_by_folder = {run.dir: read_jobs(run) for run in runs}
    open_jobs = []
    for run in runs:
        open_jobs += [job for job in jobs_by_folder[run.dir] if not job.is_final]
    answers = _Answers()
    _look_for_processes(open_jobs, answers)
    _look_in_queues(open_jobs, answers)
    for run in runs:
        # A job may have ended, or submitted another, meanwhile. Its files must be newer than the queue's answer.
        if not all(job.is_final for job in jobs_by_folder[run.dir]):
            jobs_by_folder[run.dir] = read_jobs(run)
    now = time.time()
    if with_accounts:
        for cluster, due_jobs in _due_jobs_by_cluster(runs, jobs_by_folder, answers, now).items():
            with clusters.on(cluster):
                _account(due_jobs, answers, now)
    return {run.dir: _derive(run, jobs_by_folder[run.dir], answers, now) for run in runs}


def _derive(run: Run, stored_jobs: list[Job], answers: _Answers, now: float) -> RunState:
    run_jobs = []
    for job in stored_jobs:
        accounting = answers.accounting.get(job.submission.name, job.accounting)
        run_jobs.append(replace(job, accounting=accounting))
    outage = _first_complaint(answers.squeue_complaints, [job for job in run_jobs if not job.is_final])
    accounts_outage = _first_complaint(answers.sacct_complaints, run_jobs)
    try:
        return derive(facts.read(run, run_jobs), answers.queue, now, outage, accounts_outage)
    except (Damaged, PermissionError, *files.MISREAD) as error:
        is_private = isinstance(error, PermissionError)
        only_jobs = facts.for_damaged_run(run, run_jobs, _describe_damage(run, error), is_private=is_private)
        return derive(only_jobs, answers.queue, now, outage, accounts_outage)


def _first_complaint(complaints: dict[str, str], run_jobs: list[Job]) -> str | None:
    for job in run_jobs:
        complaint = complaints.get(job.submission.name)
        if complaint:
            return complaint
    return None


def _describe_damage(run: Run, error: Exception) -> str:
    if isinstance(error, Damaged):
        return error.problems[0].cause
    if isinstance(error, PermissionError):
        return f"{error.filename} is private"
    return f"the record in {run.dir} is damaged ({error!r})"


def _cancel_held_up_stages(run_states: dict[Path, RunState]) -> None:
    """Shows each stage as cancelled that waits for one which has broken off."""
    waiting_folders = [folder for folder, run_state in run_states.items() if stages.awaits_stages(run_state)]
    earlier_folders: set[Path] = set()
    for folder in waiting_folders:
        earlier_folders.update(map(folder.with_name, run_states[folder].facts.run.earlier_stage_ids))
    unobserved = [Run.open(folder) for folder in earlier_folders - run_states.keys() if is_run_dir(folder)]
    known_states = list(run_states.values())
    if unobserved:
        known_states += observe(unobserved)
    by_id = {run_state.facts.run.id: run_state for run_state in known_states}
    for folder in sorted(waiting_folders):  # the earlier first, since each may hold up the next
        run_states[folder] = stages.cancelled_if_held_up(run_states[folder], by_id)
        by_id[folder.name] = run_states[folder]


def _look_for_processes(open_jobs: list[Job], answers: _Answers) -> None:
    for job in open_jobs:
        if job.submission.pid and local.is_on_this_machine(job.submission):
            answers.queue[job.submission.name] = QueueAnswer(alive=local.is_alive(job.submission))


def _look_in_queues(open_jobs: list[Job], answers: _Answers) -> None:
    """Asks this cluster first. Only for a job that is not here does it matter which cluster this is."""
    slurm_jobs = [job for job in open_jobs if backend_of(job.submission).uses_slurm]
    if not slurm_jobs:
        return
    try:
        answers.queue |= _ask_squeue(slurm_jobs)
    except SchedulerError as error:
        for job in slurm_jobs:
            answers.squeue_complaints[job.submission.name] = _last_line(error)
        return
    absent_by_cluster: dict[str | None, list[Job]] = {}
    for job in slurm_jobs:
        queue_answer = answers.queue.get(job.submission.name)
        if queue_answer is None or queue_answer.row is None:
            absent_by_cluster.setdefault(job.submission.cluster, []).append(job)
    for cluster, absent_jobs in absent_by_cluster.items():
        if clusters.is_other(cluster):
            _look_in_other_cluster(cluster, absent_jobs, answers)


def _look_in_other_cluster(cluster: str | None, its_jobs: list[Job], answers: _Answers) -> None:
    names = [job.submission.name for job in its_jobs]
    for name in names:
        answers.queue.pop(name, None)  # their absence from this cluster means nothing
    try:
        with clusters.on(cluster):
            answers.queue |= _ask_squeue(its_jobs)
    except SchedulerError:
        for name in names:
            answers.squeue_complaints[name] = f"its jobs are on the cluster {cluster}, which is not reached from here"


def _ask_squeue(slurm_jobs: list[Job]) -> dict[str, QueueAnswer]:
    """The answers by the job's name."""
    users = [job.submission.user for job in slurm_jobs]
    has_array_tasks = any(job.submission.array for job in slurm_jobs)
    queue = queries.Queue(queries.queue_of(users, each_task=has_array_tasks))
    queue_answers = {}
    for job in slurm_jobs:
        row = backend_of(job.submission).find_row(job, queue)
        # While sbatch has not answered, a job's absence means nothing.
        awaits_sbatch = job.job_id is None and time.time() - job.submission.submitted_at <= ABANDONED_AFTER_S
        if row is not None or not awaits_sbatch:
            queue_answers[job.submission.name] = QueueAnswer(row)
    return queue_answers


def _due_jobs_by_cluster(
    runs: list[Run], jobs_by_folder: dict[Path, list[Job]], answers: _Answers, now: float
) -> dict[str | None, list[_DueJob]]:
    by_cluster: dict[str | None, list[_DueJob]] = {}
    for run in runs:
        for job in jobs_by_folder[run.dir]:
            queue_answer = answers.queue.get(job.submission.name)
            if queue_answer is not None and job_state.needs_accounting(job, queue_answer, now):
                cluster = clusters.name_if_other(job.submission.cluster)
                by_cluster.setdefault(cluster, []).append(_DueJob(run, job, queue_answer))
    return by_cluster


def _account(due_jobs: list[_DueJob], answers: _Answers, now: float) -> None:
    """Asks sacct about the jobs of one cluster, and stores what is newly known."""
    rows_by_name: dict[str, list[Allocation]] = {}
    sacct_answered = True
    keeps_records = True
    try:
        rows_by_name = _ask_sacct(due_jobs)
    except queries.NoAccounting:
        keeps_records = False
    except CommandMissing:
        sacct_answered = False
    except SchedulerError as error:
        sacct_answered = False
        for due in due_jobs:
            if due.job_id:
                answers.sacct_complaints[due.job.submission.name] = _last_line(error)
    for due in due_jobs:
        job = due.job
        accounting = _accounting_by_rows(due, rows_by_name, now)
        if accounting is None and job_state.phase_of(job, due.queue_answer, now) == OVER:
            is_overdue = sacct_answered and now - job.last_seen_at > _RECORDS_OVERDUE_S
            no_rows_will_come = is_overdue or not keeps_records or not due.job_id
            accounting = job_state.accounting_without_records(job, due.queue_answer, final=no_rows_will_come)
        if accounting is not None and accounting != job.accounting:
            answers.accounting[job.submission.name] = accounting
            with passing_over(OSError):  # a colleague's run, or a full disk
                jobs.write_accounting(due.run, job.key, accounting)


def _ask_sacct(due_jobs: list[_DueJob]) -> dict[str, list[Allocation]]:
    """sacct's rows by the job's name. The name of each array that sacct knows is a key too."""
    job_ids = []
    name_of_task = {}  # by the array's name and the task's id
    for due in due_jobs:
        submission = due.job.submission
        if submission.array:
            name_of_task[submission.array, submission.job_id] = submission.name
            job_ids.append(str(submission.job_id).partition("_")[0])
        elif due.job_id:
            job_ids.append(due.job_id)
    if not any(due.job_id for due in due_jobs):
        return {}
    # In the user's own allocation, the run's share is a step.
    with_steps = any(not backend_of(due.job.submission).is_own_job for due in due_jobs)
    rows_by_name: dict[str, list[Allocation]] = {}
    for name, allocation in queries.accounted(job_ids, with_steps=with_steps):
        rows_by_name.setdefault(name, [])
        job_name = name_of_task.get((name, allocation.job_id), name)
        rows_by_name.setdefault(job_name, []).append(allocation)
    return rows_by_name


def _accounting_by_rows(due: _DueJob, rows_by_name: dict[str, list[Allocation]], now: float) -> Accounting | None:
    submission = due.job.submission
    has_trace = submission.name in rows_by_name or due.job.clocks or due.queue_answer.row
    if submission.array in rows_by_name and not has_trace:  # a task that is cancelled while it waits leaves none
        return Accounting([], 0, final=True, state="CANCELLED")
    return job_state.accounting_from(due.job, due.queue_answer, rows_by_name.get(submission.name, []), now)


def _last_line(error: SchedulerError) -> str:
    return str(error).splitlines()[-1]
