"""Looking at runs: one squeue for any number of them, and one sacct if an allocation has newly ended."""

import dataclasses
import time
from pathlib import Path

from jobctl.core.backends import clusters, local, queries
from jobctl.core.backends.commands import CommandMissing
from jobctl.core.debug_log import passing_over
from jobctl.core.errors import Damaged, SchedulerError
from jobctl.core.state import job_state, run_state, stages
from jobctl.core.state.job_state import OVER, QueueAnswer
from jobctl.core.state.run_state import RunState
from jobctl.core.store import facts, files, jobs, lost_jobs
from jobctl.core.store.claims import ABANDONED_AFTER_S
from jobctl.core.store.jobs import Accounting, Job, Submission
from jobctl.core.store.run import Run

_RECORDS_OVERDUE_S = 7 * 86400  # sacct has had its chance by then


def observe(runs: list[Run], *, with_accounts: bool = True) -> list[RunState]:
    """Stores final accounting, and changes nothing else."""
    run_states = {run_state.facts.run.dir: run_state for run_state in _observe(runs, {}, with_accounts)}
    lost = {folder: found for folder, run_state in run_states.items() if (found := lost_jobs.find(run_state.facts))}
    if lost:
        run_states |= {
            run_state.facts.run.dir: run_state
            for run_state in _observe([run_states[each].facts.run for each in lost], lost, with_accounts)
        }
    _apply_earlier_stages(run_states)
    return [run_states[run.dir] for run in runs]


def observe_one(run: Run) -> RunState:
    return observe([run])[0]


def _observe(runs: list[Run], rebuilt: dict[Path, list[Submission]], with_accounts: bool) -> list[RunState]:
    def read_jobs(run: Run) -> list[Job]:
        return jobs.read_all(run, rebuilt.get(run.dir, []))

    known = {run.dir: read_jobs(run) for run in runs}
    open_jobs = [(run, job) for run in runs for job in known[run.dir] if not job.is_final]
    queue_answers, outages = _sight([job for _, job in open_jobs])
    # A job may have ended, or submitted another, since it was read. Its files are newer than the sighting.
    known |= {folder: read_jobs(run) for folder, run in {run.dir: run for run, _ in open_jobs}.items()}
    now = time.time()
    accountable = [(run, job) for run in runs for job in known[run.dir] if with_accounts]
    accounts, unaccounted = _account(accountable, queue_answers, now)
    run_states = []
    for run in runs:
        current = [
            dataclasses.replace(job, accounting=accounts.get(job.submission.name, job.accounting))
            for job in known[run.dir]
        ]
        unsure = next(filter(None, (outages.get(job.submission.name) for job in current if not job.is_final)), None)
        complaint = next(filter(None, (unaccounted.get(job.submission.name) for job in current)), None)
        try:
            run_states.append(run_state.derive(facts.read(run, current), queue_answers, now, unsure, complaint))
        except (Damaged, PermissionError, *files.MISREAD) as error:
            damaged = facts.of_damaged(
                run, current, _describe_damage(run, error), is_private=isinstance(error, PermissionError)
            )
            run_states.append(run_state.derive(damaged, queue_answers, now, unsure, complaint))
    return run_states


def _describe_damage(run: Run, error: Exception) -> str:
    if isinstance(error, Damaged):
        return error.problems[0].cause
    if isinstance(error, PermissionError):
        return f"{error.filename} is private"
    return f"the record in {run.dir} is damaged ({error!r})"


def _apply_earlier_stages(run_states: dict[Path, RunState]) -> None:
    waiting = sorted(folder for folder, each in run_states.items() if stages.awaits_stages(each))  # the earlier first
    earlier = {
        folder.with_name(each) for folder in waiting for each in run_states[folder].facts.run.identity.origin["after"]
    }
    unseen = [Run.open(folder) for folder in earlier - run_states.keys() if (folder / "run.json").exists()]
    by_id = {each.facts.run.id: each for each in [*run_states.values(), *(observe(unseen) if unseen else [])]}
    for folder in waiting:
        run_states[folder] = by_id[folder.name] = stages.in_light_of(run_states[folder], by_id)


def _sight(open_jobs: list[Job]) -> tuple[dict[str, QueueAnswer], dict[str, str]]:
    """Also squeue's complaint, for each job that it did not answer about; both by the job's name."""
    queue_answers = {
        job.submission.name: QueueAnswer(alive=local.is_alive(job.submission))
        for job in open_jobs
        if job.submission.pid and local.is_here(job.submission)
    }
    queued = [job for job in open_jobs if job.submission.backend != "local"]
    outages = _ask_squeue(queued, queue_answers) if queued else {}
    # Only for a job that is not here does it matter which cluster this is.
    absent = [job for job in queued if not (outages or queue_answers.get(job.submission.name, QueueAnswer()).row)]
    for cluster in filter(clusters.is_other, {job.submission.cluster for job in absent}):
        theirs = [job for job in absent if job.submission.cluster == cluster]
        for job in theirs:
            queue_answers.pop(job.submission.name, None)
        with clusters.on(cluster):
            unanswered = _ask_squeue(theirs, queue_answers)
        outages |= dict.fromkeys(unanswered, f"its jobs are on the cluster {cluster}, which is not reached from here")
    return queue_answers, outages


def _ask_squeue(queued: list[Job], queue_answers: dict[str, QueueAnswer]) -> dict[str, str]:
    """Adds to `sightings`, and returns the complaints."""
    try:
        rows = queries.queue_of(
            (job.submission.user for job in queued), each_task=any(job.submission.array for job in queued)
        )
    except SchedulerError as error:
        return dict.fromkeys((job.submission.name for job in queued), str(error).splitlines()[-1])
    by_id = {row.allocation.job_id: row for row in rows}
    # Should an unanswered sbatch have left two of a name, the one that lives counts.
    by_name = {row.name: row for row in sorted(rows, key=lambda row: not row.has_ended)}
    for job in queued:
        own = job.submission
        row = by_id.get(job.job_id) if own.backend == "allocation" or own.array else by_name.get(own.name)
        row = None if row and own.array and row.name != own.array else row
        # While sbatch has not answered, a job's absence means nothing.
        if row is not None or job.job_id is not None or time.time() - own.submitted_at > ABANDONED_AFTER_S:
            queue_answers[own.name] = QueueAnswer(row)
    return {}


def _account(
    known: list[tuple[Run, Job]], queue_answers: dict[str, QueueAnswer], now: float
) -> tuple[dict[str, Accounting], dict[str, str]]:
    """What is newly known, and sacct's complaint if it is down; both by the job's name."""
    by_cluster: dict[str | None, list[tuple[Run, Job, QueueAnswer]]] = {}
    for run, job in known:
        queue_answer = queue_answers.get(job.submission.name)
        if queue_answer and job_state.needs_accounting(job, queue_answer, now):
            cluster = job.submission.cluster
            by_cluster.setdefault(cluster if clusters.is_other(cluster) else None, []).append((run, job, queue_answer))
    accounts: dict[str, Accounting] = {}
    complaints: dict[str, str] = {}
    for cluster, due in by_cluster.items():
        with clusters.on(cluster):
            found, unanswered = _ask_sacct(due, now)
        accounts |= found
        complaints |= unanswered
    return accounts, complaints


def _ask_sacct(due: list[tuple[Run, Job, QueueAnswer]], now: float) -> tuple[dict[str, Accounting], dict[str, str]]:
    ids = {
        job.submission.name: id_ for _, job, queue_answer in due if (id_ := job_state.job_id_of(job, queue_answer.row))
    }
    rows: dict[str, list[jobs.Allocation]] = {}
    answered, recorded = True, True
    complaints: dict[str, str] = {}
    try:
        with_steps = any(job.submission.backend == "allocation" for _, job, _ in due)
        tasks = {(own.array, own.job_id): own.name for _, job, _ in due if (own := job.submission).array}
        arrays = {name: str(id_).partition("_")[0] for (_, id_), name in tasks.items()}
        whole = (ids | arrays).values()
        for name, row in queries.accounted(whole, with_steps=with_steps) if ids else []:
            rows.setdefault(name, [])
            rows.setdefault(tasks.get((name, row.job_id), name), []).append(row)
    except queries.NoAccounting:
        recorded = False
    except CommandMissing:
        answered = False
    except SchedulerError as error:
        answered, complaints = False, dict.fromkeys(ids, str(error).splitlines()[-1])
    accounts = {}
    for run, job, queue_answer in due:
        name = job.submission.name
        accounting = job_state.accounting_from(job, queue_answer, rows.get(name, []), now)
        if job.submission.array in rows and not (name in rows or job.stays or queue_answer.row):
            accounting = Accounting([], 0, True, "CANCELLED")  # a task cancelled while it waits leaves no trace
        if accounting is None and job_state.phase_of(job, queue_answer, now) == OVER:
            last_seen = job.stays[-1].seen_at if job.stays else job.submission.submitted_at
            overdue = answered and now - last_seen > _RECORDS_OVERDUE_S
            accounting = _without_records(job, queue_answer, final=overdue or not recorded or name not in ids)
        if accounting is not None and accounting != job.accounting:
            accounts[name] = accounting
            with passing_over(OSError):  # a colleague's run, or a full disk
                jobs.write_accounting(run, job.key, accounting)
    return accounts, complaints


def _without_records(job: Job, queue_answer: QueueAnswer, *, final: bool) -> Accounting | None:
    """The supervisor's clock stands in for what sacct lacks, and squeue's last word is kept before it fades."""
    earlier = job.accounting or Accounting([], 0, final=False)
    row = queue_answer.row if job.submission.backend != "allocation" else None
    state = row.state if row and row.has_ended else earlier.state
    return dataclasses.replace(earlier, state=state, final=final) if state or final else None
