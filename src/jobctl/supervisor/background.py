"""Work beside the ranks, in threads, so that a slow sbatch or disk never delays the watch."""

import contextlib
import importlib
import math
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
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
_RETRY_S = 10
_LONGEST_RETRY_S = 300
_HASH_PATIENCE_S = 15  # at the end, with the GPUs idle; a later job goes on with the files that are left
_PATIENCE_WHEN_INTERRUPTED_S = 2


@dataclass(frozen=True)
class _BackgroundThread:
    thread: threading.Thread
    patience_s: float  # how long the job waits for it to end


@contextlib.contextmanager
def in_background(context: JobContext) -> Iterator[None]:
    """Runs the job's background threads for the length of the block."""
    done = threading.Event()

    def start(work: Callable[[JobContext, threading.Event], None], patience_s: float) -> _BackgroundThread:
        thread = threading.Thread(target=work, args=(context, done), daemon=True)
        thread.start()
        return _BackgroundThread(thread, patience_s)

    running = [start(_keep_clock, patience_s=1)]
    if context.is_training and not context.submission.prepares:
        running.append(start(_follow_checkpoints, patience_s=150))
        running.append(start(_hash_large_data, patience_s=_HASH_PATIENCE_S))
    try:
        yield
    finally:
        done.set()
        for background in running:
            patience_s = background.patience_s
            if context.is_interrupted:
                patience_s = min(patience_s, _PATIENCE_WHEN_INTERRUPTED_S)
            background.thread.join(patience_s)


def reconcile_safely(context: JobContext, run: Run | None = None) -> "RunState | None":
    """The run's state after reconciling. None on an error, since that must not harm training."""
    from jobctl.core.reconcile.outstanding import reconcile  # slow to import

    try:
        return reconcile(run or context.run, in_job=True)
    except Exception:
        context.say(f"could not bring the run up to date:\n{traceback.format_exc()}")
        return None


def _keep_clock(context: JobContext, done: threading.Event) -> None:
    while not done.wait(_CLOCK_EVERY_S):
        context.write_clock()


def _follow_checkpoints(context: JobContext, done: threading.Event) -> None:
    """Reconciles the run at each new checkpoint, and again while that leaves something undone."""
    known: set[str] = set()
    retry_at = math.inf
    pause_s = _RETRY_S
    done.wait(_LOOK_EVERY_S)
    importlib.import_module("jobctl.supervisor.job_end")  # now that the ranks have started, and not at the limit
    while not done.wait(_LOOK_EVERY_S):
        present = {name for name in files.names_in(context.run.checkpoints_dir) if name.startswith("checkpoint-")}
        if present - known or time.monotonic() >= retry_at:
            if _bring_up_to_date(context):
                retry_at = math.inf
                pause_s = _RETRY_S
            else:
                retry_at = time.monotonic() + pause_s
                pause_s = min(2 * pause_s, _LONGEST_RETRY_S)
        known = present


def _bring_up_to_date(context: JobContext) -> bool:
    """False if it must be tried again."""
    run_state = reconcile_safely(context)
    if run_state is None:
        return False
    budgeting.update_deadline(context, run_state)
    return not (run_state.evaluations.unsubmitted and context.spec.may_submit)


def _hash_large_data(context: JobContext, done: threading.Event) -> None:
    """Records the hash of each data file that is read in place."""
    record = context.run.launch_dir(context.launch) / in_place.HASHES
    hashes = files.read_json(record) or {}
    for file in context.spec.data_files():
        if file.snapshot or file.path in hashes:
            continue
        try:
            if DataFile.at(file.path) != file:  # it has changed since submission, and training refuses it
                continue
            hashes[file.path] = {
                "size_bytes": file.size_bytes,
                "modified_at": file.modified_at,
                "sha256": in_place.sha256_of(file.path),
            }
            files.write_json(record, hashes)
        except OSError as error:
            context.say(f"could not hash {file.path}: {error}")
