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
from jobctl.supervisor.post import Post

if TYPE_CHECKING:
    from jobctl.core.state.view import View

_CLOCK_EVERY_S = 10
_LOOK_EVERY_S = 0.5
_RETRY_S, _LONGEST_RETRY_S = 10, 300
_HASH_PATIENCE_S = 15  # at the end, with the GPUs idle; a later job goes on with the files that are left


@contextlib.contextmanager
def in_background(post: Post) -> Iterator[None]:
    done = threading.Event()
    chores = [(_keep_clock, 1)]
    if post.submission.step is None:
        chores += [(_follow_checkpoints, 150), (_hash_large_data, _HASH_PATIENCE_S)]
    threads = [(threading.Thread(target=chore, args=(post, done), daemon=True), wait) for chore, wait in chores]
    for thread, _ in threads:
        thread.start()
    try:
        yield
    finally:
        done.set()
        for thread, patience_s in threads:
            thread.join(patience_s if not (post.terminated_by or post.stay.interrupted_by) else min(patience_s, 2))


def reconcile_safely(post: Post, run: Run | None = None) -> "View | None":
    """Whatever goes wrong with an evaluation or a deletion must not harm training."""
    import traceback

    from jobctl.core.reconcile.outstanding import reconcile

    try:
        return reconcile(run or post.run, in_job=True)
    except Exception:
        post.say(f"could not bring the run up to date:\n{traceback.format_exc()}")
        return None


def _keep_clock(post: Post, done: threading.Event) -> None:
    while not done.wait(_CLOCK_EVERY_S):
        post.clock()


def _follow_checkpoints(post: Post, done: threading.Event) -> None:
    known: set[str] = set()
    retry_at, pause_s = float("inf"), _RETRY_S
    done.wait(_LOOK_EVERY_S)
    importlib.import_module("jobctl.supervisor.winding_up")  # now that the ranks have started, and not at the limit
    while not done.wait(_LOOK_EVERY_S):
        found = {name for name in files.names_in(post.run.checkpoints_dir) if name.startswith("checkpoint-")}
        if found - known or time.monotonic() >= retry_at:
            view = reconcile_safely(post)
            if view:
                budgeting.reckon(post, view)
            if view is None or (view.evaluations.unsubmitted and post.spec.may_submit):
                retry_at, pause_s = time.monotonic() + pause_s, min(2 * pause_s, _LONGEST_RETRY_S)
            else:
                retry_at, pause_s = float("inf"), _RETRY_S
        known = found


def _hash_large_data(post: Post, done: threading.Event) -> None:
    """Only a file that is as it was submitted: training refuses any other."""
    record = post.run.launch_dir(post.launch) / in_place.HASHES
    hashes = files.read_json(record) or {}
    for file in post.spec.data_files():
        try:
            if not (file.snapshot or file.path in hashes) and DataFile.at(file.path) == file:
                stamp = {"size_bytes": file.size_bytes, "modified_at": file.modified_at}
                hashes[file.path] = stamp | {"sha256": in_place.sha256_of(file.path)}
                files.write_json(record, hashes)
        except OSError as error:
            post.say(f"could not hash {file.path}: {error}")
