"""Work beside the ranks, in threads, so that a slow sbatch or disk never delays the watch."""

import contextlib
import importlib
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from jobctl.core.store import files, in_place
from jobctl.core.store.run import Run
from jobctl.core.store.spec import DataFile
from jobctl.supervisor import budgeting
from jobctl.supervisor.context import JobContext

if TYPE_CHECKING:
    from jobctl.core.state.run_state import RunState

_CLOCK_EVERY_S = 10
_LOOK_EVERY_S = 0.5
_RETRY_S, _LONGEST_RETRY_S = 10, 300
_HASH_PATIENCE_S = 15  # at the end, with the GPUs idle; a later job goes on with the files that are left


@contextlib.contextmanager
def in_background(context: JobContext) -> Iterator[None]:
    done = threading.Event()
    chores = [(_keep_clock, 1)]
    if context.submission.step is None:
        chores += [(_follow_checkpoints, 150), (_hash_large_data, _HASH_PATIENCE_S)]
    threads = [(threading.Thread(target=chore, args=(context, done), daemon=True), wait) for chore, wait in chores]
    for thread, _ in threads:
        thread.start()
    try:
        yield
    finally:
        done.set()
        for thread, patience_s in threads:
            thread.join(
                patience_s if not (context.terminated_by or context.stay.interrupted_by) else min(patience_s, 2)
            )


def reconcile_safely(context: JobContext, run: Run | None = None) -> "RunState | None":
    """Whatever goes wrong with an evaluation or a deletion must not harm training."""
    import traceback

    from jobctl.core.reconcile.outstanding import reconcile

    try:
        return reconcile(run or context.run, in_job=True)
    except Exception:
        context.say(f"could not bring the run up to date:\n{traceback.format_exc()}")
        return None


def _keep_clock(context: JobContext, done: threading.Event) -> None:
    while not done.wait(_CLOCK_EVERY_S):
        context.write_clock()


def _follow_checkpoints(context: JobContext, done: threading.Event) -> None:
    known: set[str] = set()
    retry_at, pause_s = float("inf"), _RETRY_S
    done.wait(_LOOK_EVERY_S)
    importlib.import_module("jobctl.supervisor.job_end")  # now that the ranks have started, and not at the limit
    while not done.wait(_LOOK_EVERY_S):
        found = {name for name in files.names_in(context.run.checkpoints_dir) if name.startswith("checkpoint-")}
        if found - known or time.monotonic() >= retry_at:
            run_state = reconcile_safely(context)
            if run_state:
                budgeting.update_deadline(context, run_state)
            if run_state is None or (run_state.evaluations.unsubmitted and context.spec.may_submit):
                retry_at, pause_s = time.monotonic() + pause_s, min(2 * pause_s, _LONGEST_RETRY_S)
            else:
                retry_at, pause_s = float("inf"), _RETRY_S
        known = found


def _hash_large_data(context: JobContext, done: threading.Event) -> None:
    """Only a file that is as it was submitted: training refuses any other."""
    record = context.run.launch_dir(context.launch) / in_place.HASHES
    hashes = files.read_json(record) or {}
    for file in context.spec.data_files():
        try:
            if not (file.snapshot or file.path in hashes) and DataFile.at(file.path) == file:
                stamp = {"size_bytes": file.size_bytes, "modified_at": file.modified_at}
                hashes[file.path] = stamp | {"sha256": in_place.sha256_of(file.path)}
                files.write_json(record, hashes)
        except OSError as error:
            context.say(f"could not hash {file.path}: {error}")
