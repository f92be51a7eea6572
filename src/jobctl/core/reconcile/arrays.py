"""Starting a sweep's runs: as job arrays, as far as the site has room, and the rest whenever one of them ends."""

import itertools
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from jobctl.core.backends import clusters, control, queries, submitting
from jobctl.core.backends.backend import SBATCH, backend_of
from jobctl.core.backends.queries import QueueRow
from jobctl.core.backends.submitting import Refused, Request, Unanswered
from jobctl.core.debug_log import passing_over
from jobctl.core.errors import Damaged
from jobctl.core.reconcile import dispatch, preparing
from jobctl.core.reconcile.observe import observe
from jobctl.core.store import attempts, backlog, checkpoints, files, jobs, requests, turns
from jobctl.core.store import spec as specs
from jobctl.core.store.claims import ABANDONED_AFTER_S
from jobctl.core.store.groups import Array, GroupDir, Member
from jobctl.core.store.jobs import Submission
from jobctl.core.store.run import Run
from jobctl.core.store.spec import Options, Shape

_FIRST_JOB = "train-1"


class _WaitingRun(NamedTuple):
    member: Member
    run: Run


def advance(group: GroupDir, *, in_job: bool, secrets: Mapping[str, str] | None = None) -> Refused | None:
    """Queues the runs that wait, and returns what has kept some out for now. A lasting refusal is raised.

    `secrets` are given by the submission itself. For any later caller, SLURM's silence is raised too.
    """
    is_submission = secrets is not None
    arrays = recover(group)
    roster = group.roster()
    if any(array.job_id is None for array in arrays):
        raise Unanswered("sbatch has not answered for an earlier part of the sweep")
    waiting = _waiting_runs(group, _without_array(roster.members, arrays), secrets or {})
    first = next(waiting, None)  # the others are read only if something can be queued
    if first is None:
        return None
    waiting = itertools.chain([first], waiting)
    spec = specs.read(first.run, 1)
    if in_job and not spec.may_submit:
        return None
    if not backend_of(spec).uses_slurm:
        _start_locally(group, waiting, roster.max_parallel or 1, secrets)
        return None
    if not is_submission and not dispatch.reaches(spec):
        return None
    live_rows = _live_rows(group, arrays, spec.cluster)
    if not is_submission and any(row.is_waiting for row in live_rows):
        return None  # the next of those to end will come here
    live_names = {row.name for row in live_rows}
    live_array_ids = [str(array.job_id) for array in arrays if array.name in live_names]
    by_shape: dict[str, list[Run]] = {}
    for member, run in waiting:
        by_shape.setdefault(member.shape, []).append(run)
    return _submit_all(group, list(by_shape.values()), roster.max_parallel, live_array_ids, secrets)


def recover(group: GroupDir) -> list[Array]:
    """The group's arrays. One whose submitter died around its call to sbatch is first finished, or forgotten."""
    arrays = []
    for array in group.arrays():
        if array.job_id is not None or not _is_abandoned(array):
            arrays.append(array)
            continue
        with clusters.on(array.cluster):
            job_id = queries.find_by_name(array.name, group.identity.user, time.time() - array.submitted_at)
        if job_id:
            arrays.append(_record_answer(group, array, job_id, map(group.run, array.runs)))
        else:
            checkpoints.discard(group.array_dir(array.key))
    return arrays


def member_of_task(group: GroupDir, key: str, job_id: str) -> tuple[Run, str] | None:
    """In a task: its run, and the job's key there. None if the array had been given up for lost."""
    array = group.read_array(key)
    if array is None:
        return None
    task = int(job_id.partition("_")[2])
    run = group.run(array.runs[task])
    if run is None:
        return None
    if not jobs.has_submission(run, _FIRST_JOB):
        _record_task(run, array, job_id)
    return run, _FIRST_JOB


def _without_array(members: list[Member], arrays: list[Array]) -> list[Member]:
    placed_ids = set()
    for array in arrays:
        placed_ids.update(array.runs)
    return [member for member in members if member.run not in placed_ids]


def _waiting_runs(group: GroupDir, members: list[Member], secrets: Mapping[str, str]) -> Iterator[_WaitingRun]:
    """The members that have never had a job, and can be given one from here."""
    for member in members:
        run = group.run(member.run)
        if run is None or jobs.has_any(run) or requests.pending(run) or attempts.has_outcome(run):
            continue
        with passing_over(Damaged, *files.MISREAD):  # it must not hold up the others
            if all(name in secrets for name in specs.read(run, 1).missing_secrets()):
                yield _WaitingRun(member, run)


def _live_rows(group: GroupDir, arrays: list[Array], cluster: str | None) -> list[QueueRow]:
    """squeue's rows for the tasks of these arrays that have not ended."""
    if not arrays:
        return []
    with clusters.on(cluster):
        rows = queries.queue_of([group.identity.user])
    names = {array.name for array in arrays}
    return [row for row in rows if row.name in names and not row.has_ended]


def _submit_all(
    group: GroupDir,
    batches: list[list[Run]],
    max_parallel: int | None,
    live_array_ids: list[str],
    secrets: Mapping[str, str] | None,
) -> Refused | None:
    """A site refuses a whole array, so one that is refused is halved. Under a submit limit, that leaves some room."""
    is_submission = secrets is not None
    most_tasks = max(len(batch) for batch in batches)
    submit_limit: Refused | None = None  # once it has been met, one smaller array is all that fits
    while batches:
        runs = batches[0][:most_tasks]
        after = live_array_ids if max_parallel else []  # each array has a limit of its own, so they take turns
        try:
            array = _submit(group, runs, max_parallel, after, secrets or {})
        except Refused as refusal:
            if len(runs) > 1 and (refusal.is_about_count or refusal.is_about_arrays):
                most_tasks = (len(runs) + 1) // 2
                if refusal.is_about_count:
                    submit_limit = refusal
                continue
            if refusal.temporary:
                backlog.add(runs[0])
                if refusal.is_about_count or is_submission:
                    return refusal
                raise
            if is_submission:
                raise
            for run in batches.pop(0):  # nobody is there to hear of it
                dispatch.fail_as_refused(run, 1, refusal)
            continue
        if array is None:
            return None
        live_array_ids = [*live_array_ids, str(array.job_id)]
        batches[0] = batches[0][most_tasks:]
        if not batches[0]:
            batches.pop(0)
        if submit_limit and batches:
            backlog.add(batches[0][0])
            return submit_limit
    return None


def _submit(
    group: GroupDir, runs: list[Run], max_parallel: int | None, after: list[str], secrets: Mapping[str, str]
) -> Array | None:
    """Queues one array. None if another process is at it."""
    spec = specs.read(runs[0], 1)
    key = group.new_array_key()
    array = Array(
        key=key,
        name=jobs.job_name(group.identity.name, group.id, key),
        runs=[run.id for run in runs],
        gpus=spec.train.gpus,
        submitted_at=time.time(),
        host=os.uname().nodename,
        pid=os.getpid(),
        cluster=spec.cluster,
    )
    if not _claim(group, array, runs):
        return None
    as_one_job = replace(_task_submission(runs[0], array), name=array.name)
    options = _array_options(group, array, spec.train, max_parallel)
    try:
        after = [*after, *preparing.queue_for_sweep(group, runs, secrets)]
        request = dispatch.request_for(runs[0], as_one_job, spec.train, after, secrets, options)
        job_id = submitting.queue_job(_for_array(request, group, array), as_one_job, submitting.sbatch)
    except Refused:
        checkpoints.discard(group.array_dir(key))
        raise
    array = _record_answer(group, array, job_id, runs)
    # `cancel` may have come too early to see these jobs.
    cancelled_ids = [f"{array.job_id}_{task}" for task, run in enumerate(runs) if requests.is_cancelled(run, 1)]
    with clusters.on(spec.cluster):
        control.cancel(cancelled_ids)
    return array


def _for_array(request: Request, group: GroupDir, array: Array) -> Request:
    """A task is told its group and its array, and finds its run from those."""
    return request._replace(args=[str(group.dir), array.key])


def _array_options(group: GroupDir, array: Array, shape: Shape, max_parallel: int | None) -> Options:
    tasks = f"0-{len(array.runs) - 1}"
    if max_parallel:
        tasks += f"%{max_parallel}"
    options: Options = {
        "array": tasks,
        "chdir": str(group.dir),
        "output": submitting.output_pattern(group.array_dir(array.key)) + "/%a",
    }
    if "mail-user" in shape.sbatch and shape.sbatch.get("mail-type") == "FAIL":  # SLURM mails once for a whole array
        options["mail-type"] = "END,FAIL"
    return options


def _claim(group: GroupDir, array: Array, runs: list[Run]) -> bool:
    if not group.create_array(array, runs, _FIRST_JOB):
        return False
    # Another process may have placed the same runs since they were chosen.
    for other in group.arrays():
        if other.key != array.key and set(array.runs) & set(other.runs):
            checkpoints.discard(group.array_dir(array.key))
            return False
    return True


def _record_answer(group: GroupDir, array: Array, job_id: str, runs: Iterable[Run | None]) -> Array:
    array = replace(array, job_id=job_id.partition("_")[0])
    for task, run in enumerate(runs):
        if run:
            _record_task(run, array, f"{array.job_id}_{task}")
    group.write_array(array)
    return array


def _record_task(run: Run, array: Array, job_id: str) -> None:
    jobs.write_submission(run, replace(_task_submission(run, array), job_id=job_id, array=array.name))


def _task_submission(run: Run, array: Array) -> Submission:
    submission = jobs.new_submission(run, _FIRST_JOB, 1, SBATCH.name, array.gpus)
    return replace(submission, submitted_at=array.submitted_at, cluster=array.cluster)


def _is_abandoned(array: Array) -> bool:
    return turns.has_died(array.host, array.pid) or time.time() - array.submitted_at > ABANDONED_AFTER_S


def _start_locally(
    group: GroupDir, waiting: Iterator[_WaitingRun], max_parallel: int, secrets: Mapping[str, str] | None
) -> None:
    started = [run for run in group.runs() if jobs.has_any(run) and not attempts.has_outcome(run)]
    active = [run_state for run_state in observe(started) if not run_state.has_ended]
    room = max(0, max_parallel - len(active))
    for _, run in itertools.islice(waiting, room):
        dispatch.submit(run, 1, specs.read(run, 1), _FIRST_JOB, secrets=secrets)
