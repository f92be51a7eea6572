"""Starting a sweep's runs: as job arrays, as far as the site has room, and the rest whenever one of them ends."""

import dataclasses
import itertools
import os
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping

from jobctl.core.backends import clusters, control, queries, submitting
from jobctl.core.backends.submitting import Refused, Unanswered
from jobctl.core.debug_log import passing_over
from jobctl.core.errors import Damaged
from jobctl.core.reconcile import dispatch
from jobctl.core.reconcile.observe import observe
from jobctl.core.store import attempts, backlog, checkpoints, files, jobs, requests, turns
from jobctl.core.store import spec as specs
from jobctl.core.store.claims import ABANDONED_AFTER_S
from jobctl.core.store.groups import Array, Campaign, Member
from jobctl.core.store.run import Run

_KEY = "train-1"


def advance(group: Campaign, *, in_job: bool, secrets: Mapping[str, str] | None = None) -> Refused | None:
    """Returns what has kept some runs out of the queue for now. A lasting refusal is raised.

    `secrets` are given by the submission itself. For any later caller, SLURM's silence is raised too.
    """
    arrays, roster = settle(group), group.roster()
    placed = {run_id for array in arrays for run_id in array.runs}
    waiting = _waiting(group, [each for each in roster.members if each.run not in placed], secrets or {})
    if any(array.job_id is None for array in arrays):
        raise Unanswered("sbatch has not answered for an earlier part of the sweep")
    if (first := next(waiting, None)) is None:
        return None
    spec = specs.read(first[1], 1)
    if in_job and not spec.may_submit:
        return None
    if spec.backend == "local":
        _start_locally(group, itertools.chain([first], waiting), roster.max_parallel or 1, secrets)
        return None
    if secrets is None and not dispatch.reaches(spec):
        return None
    with clusters.on(spec.cluster):
        live = [row for row in queries.queue_of([group.identity.user]) if not row.has_ended] if arrays else []
    if secrets is None and any(row.is_waiting and row.name in {each.name for each in arrays} for row in live):
        return None  # the next of those to end will come here
    ahead = [str(each.job_id) for each in arrays if any(row.name == each.name for row in live)]
    by_shape: dict[str, list[Run]] = {}
    for member, run in itertools.chain([first], waiting):
        by_shape.setdefault(member.shape, []).append(run)
    return _submit_all(group, list(by_shape.values()), roster.max_parallel, ahead, secrets)


def settle(group: Campaign) -> list[Array]:
    """Finishes, or forgets, an array whose submitter died around its call to sbatch."""
    settled = []
    for array in group.arrays():
        if array.job_id is None and _is_abandoned(array):
            with clusters.on(array.cluster):
                found = queries.find_by_name(array.name, group.identity.user, time.time() - array.submitted_at)
            if found:
                array = _record_answer(group, array, found, map(group.run, array.runs))
            else:
                checkpoints.discard(group.array_dir(array.key))
                continue
        settled.append(array)
    return settled


def member_of_task(group: Campaign, key: str, job_id: str) -> tuple[Run, str] | None:
    """In a task: its run, and the job's key there. None if the array had been given up for lost."""
    array = files.read_as(Array, group.array_dir(key) / "array.json")
    run = group.run(array.runs[int(job_id.partition("_")[2])]) if array and array.key == key else None
    if array is None or run is None:
        return None
    if not jobs.read_all(run):
        _record_task(run, array, job_id)
    return run, _KEY


def _waiting(group: Campaign, members: list[Member], secrets: Mapping[str, str]) -> Iterator[tuple[Member, Run]]:
    """Those that have never had a job, and can be given one from here."""
    for member in members:
        run = group.run(member.run)
        if run is None or files.names_in(run.jobs_dir) or requests.pending(run) or attempts.has_outcome(run):
            continue
        with passing_over(Damaged, *files.MISREAD):  # it must not hold up the others
            if secrets.keys() >= set(specs.read(run, 1).missing_secrets()):
                yield member, run


def _submit_all(
    group: Campaign,
    batches: list[list[Run]],
    max_parallel: int | None,
    ahead: list[str],
    secrets: Mapping[str, str] | None,
) -> Refused | None:
    """A site refuses a whole array, so one that is refused is halved. Under a submit limit, that leaves some room."""
    most, full = max(map(len, batches)), None
    while batches:
        runs = batches[0][:most]
        try:
            # Each array has a limit of its own, so they take turns.
            array = _submit(group, runs, max_parallel, ahead if max_parallel else [], secrets or {})
        except Refused as refusal:
            if len(runs) > 1 and (refusal.is_about_count or "job array" in refusal.words):
                most, full = (len(runs) + 1) // 2, refusal if refusal.is_about_count else full
                continue
            if refusal.temporary:
                backlog.add(runs[0])
                if refusal.is_about_count or secrets is not None:
                    return refusal
            if refusal.temporary or secrets is not None:
                raise
            for run in batches.pop(0):  # nobody is there to hear of it
                dispatch.fail_as_refused(run, 1, refusal)
            continue
        if array is None:
            return None
        ahead = [*ahead, str(array.job_id)]
        batches = list(filter(None, [batches[0][most:], *batches[1:]]))
        if full and batches:
            backlog.add(batches[0][0])
            return full
    return None


def _submit(
    group: Campaign, runs: list[Run], max_parallel: int | None, after: list[str], secrets: Mapping[str, str]
) -> Array | None:
    """None if another process is at it."""
    spec, numbers = specs.read(runs[0], 1), files.numbers_in(group.dir / "arrays")
    shape = spec.train
    key = f"array-{max(numbers, default=0) + 1}-{os.urandom(3).hex()}"
    name = jobs.job_name(group.identity.name, group.id, key)
    array = Array(
        key,
        name,
        [run.id for run in runs],
        shape.gpus,
        time.time(),
        os.uname().nodename,
        os.getpid(),
        cluster=spec.cluster,
    )
    folder = group.array_dir(key)
    if not _claim(group, array, runs):
        return None
    as_one = dataclasses.replace(
        jobs.new_submission(runs[0], _KEY, 1, "sbatch", shape.gpus), name=name, cluster=spec.cluster
    )
    options: specs.Options = {
        "array": f"0-{len(runs) - 1}" + (f"%{max_parallel}" if max_parallel else ""),
        "chdir": str(group.dir),
        "output": submitting.output_pattern(folder) + "/%a",
    }
    if "mail-user" in shape.sbatch and shape.sbatch.get("mail-type") == "FAIL":  # SLURM mails once for a whole array
        options["mail-type"] = "END,FAIL"
    request = dispatch.request_for(runs[0], as_one, shape, after, secrets, options)
    try:
        job_id = dispatch.queue(
            runs[0], dataclasses.replace(request, args=[str(group.dir), key]), as_one, shape, submitting.sbatch
        )
    except Refused:
        checkpoints.discard(folder)
        raise
    array = _record_answer(group, array, job_id, runs)
    cancelled = [task for task, run in enumerate(runs) if requests.cancel(1) in requests.pending(run)]
    with clusters.on(spec.cluster):
        control.cancel([f"{array.job_id}_{task}" for task in cancelled])  # `cancel` came too early to see them
    return array


def _claim(group: Campaign, array: Array, runs: list[Run]) -> bool:
    """Renaming onto a folder that holds files fails. Each task's log is a link into its run."""
    folder = group.array_dir(array.key)
    draft = files.aside(folder)
    files.write_json(draft / "array.json", array)
    for task, run in enumerate(runs):
        run.jobs_dir.mkdir(exist_ok=True)
        os.symlink(jobs.log_path(run, _KEY), f"{draft}/{task}")
    try:
        draft.rename(folder)
    except OSError:
        shutil.rmtree(draft)
        return False
    # Another process may have placed the same runs since they were chosen.
    if any(set(array.runs) & set(other.runs) for other in group.arrays() if other.key != array.key):
        checkpoints.discard(folder)
        return False
    return True


def _record_answer(group: Campaign, array: Array, job_id: str, runs: Iterable[Run | None]) -> Array:
    array = dataclasses.replace(array, job_id=job_id.partition("_")[0])
    for task, run in enumerate(runs):
        if run:
            _record_task(run, array, f"{array.job_id}_{task}")
    files.write_json(group.array_dir(array.key) / "array.json", array)
    return array


def _record_task(run: Run, array: Array, job_id: str) -> None:
    own = jobs.new_submission(run, _KEY, 1, "sbatch", array.gpus)
    jobs.write_submission(
        run,
        dataclasses.replace(
            own, submitted_at=array.submitted_at, job_id=job_id, array=array.name, cluster=array.cluster
        ),
    )


def _is_abandoned(array: Array) -> bool:
    return turns.has_died(array.host, array.pid) or time.time() - array.submitted_at > ABANDONED_AFTER_S


def _start_locally(
    group: Campaign, waiting: Iterator[tuple[Member, Run]], most: int, secrets: Mapping[str, str] | None
) -> None:
    started = [run for run in group.runs() if files.names_in(run.jobs_dir) and not attempts.has_outcome(run)]
    room = most - sum(not run_state.has_ended for run_state in observe(started))
    for _, run in itertools.islice(waiting, max(0, room)):
        dispatch.submit(run, 1, specs.read(run, 1), _KEY, secrets=secrets)
