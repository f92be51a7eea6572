"""`jobctl run`: a run inside the user's own allocation."""

import contextlib
import dataclasses
import hashlib
import os
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from jobctl.core.backends import allocation, queries
from jobctl.core.backends.allocation import CurrentAllocation
from jobctl.core.backends.backend import USERS_ALLOCATION
from jobctl.core.debug_log import passing_over
from jobctl.core.errors import InputError, SchedulerError, refuse
from jobctl.core.store import claims, homes, jobs, unsettled
from jobctl.core.store import spec as specs
from jobctl.core.store.files import Json
from jobctl.core.store.run import Run
from jobctl.login.config.load import load
from jobctl.login.jobspec.resources import HeldResources

_FORWARDED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def find_allocation() -> CurrentAllocation:
    current = allocation.current()
    if current is None:
        cause = "`jobctl run` works inside an sbatch script or salloc"
        raise refuse(cause, "use `jobctl submit`, with --local for this machine")
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        cause = "`jobctl run` was started by srun, once for each task"
        raise refuse(cause, "remove srun; jobctl starts the ranks itself")
    return current


def held_resources(current: CurrentAllocation) -> HeldResources:
    gpus_per_node = int(os.environ.get("SLURM_GPUS_ON_NODE", 0))
    with passing_over(SchedulerError):
        row = queries.queue_row(current.job_id)
        if row and row.allocation.gpus:
            gpus_per_node = row.allocation.gpus // len(current.nodes)
    account, partition, qos = (os.environ.get(f"SLURM_JOB_{key}") for key in ("ACCOUNT", "PARTITION", "QOS"))
    return HeldResources(len(current.nodes), gpus_per_node, current.cpus_per_node, account, partition, qos)


def origin_of(current: CurrentAllocation, file: str | Path) -> Json:
    """What a requeued script knows its run by. Overrides are left out, as they may hold secrets or the date."""
    place = hashlib.sha256(os.fsencode(f"{os.getcwd()}\0{file}")).hexdigest()[:16]
    return {"allocation": f"{current.cluster}:{current.job_id}:{os.environ.get('SLURM_JOB_NAME', '')}:{place}"}


def earlier_run(known_homes: list[Path], current: CurrentAllocation, origin: Json) -> Run | None:
    """A script may call `jobctl run` several times; after a requeue the calls take their runs in the same order."""
    if not current.restart:
        return None
    ours = [run for run in homes.newest_first(known_homes) if origin.items() <= run.identity.origin.items()]
    return next((run for run in reversed(ours) if claim(run, current)), None)


def written_secrets(
    file: str | None, overrides: Sequence[str], cluster: str | None, words: Sequence[str]
) -> dict[str, str]:
    """Those that the experiment or the command spells out, which the record does not keep."""
    try:
        return load(file, overrides, cluster, words=words).secrets.needed
    except InputError:  # the file has changed, and the run no longer depends on it
        return {}


def claim(run: Run, current: CurrentAllocation) -> bool:
    return claims.take(run, f"allocation-{current.restart}")


@contextlib.contextmanager
def supervised(run: Run, current: CurrentAllocation, secrets: Mapping[str, str]) -> Iterator[subprocess.Popen[bytes]]:
    launch = run.last_launch()
    key = jobs.next_key(jobs.read_all(run), None)
    submission = jobs.new_submission(run, key, launch, USERS_ALLOCATION.name, specs.read(run, launch).train.gpus)
    submission = dataclasses.replace(
        submission, job_id=current.job_id, restart=current.restart, cluster=current.cluster or None
    )
    jobs.write_submission(run, submission)
    unsettled.mark(run)
    command = ["bash", str(run.batch_script(launch)), str(run.dir), key]
    with (
        jobs.log_path(run, key).open("ab") as log,
        subprocess.Popen(
            command, env={**os.environ, **secrets}, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        ) as process,
    ):
        before = {number: signal.signal(number, lambda number, _: process.send_signal(number)) for number in _FORWARDED}
        try:
            yield process
        finally:
            process.wait()
            for number, handler in before.items():
                signal.signal(number, handler)
