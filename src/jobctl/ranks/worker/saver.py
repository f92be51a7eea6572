"""Making a built-in task's saves cheap: without a gathered model where that will do, and by way of the nodes' disks."""

import contextlib
import dataclasses
import shutil
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from jobctl.core.store import attempts, checkpoints, requests
from jobctl.core.store.checkpoints import Checkpoint
from jobctl.core.store.rank_variables import RankVariables
from jobctl.ranks.session.context import RankContext
from jobctl.ranks.starter import node_dir
from jobctl.ranks.worker import compat, ranks, restore

_FOLDER = "saves"
_LOOK_EVERY_S = 0.1
_OPTIMIZER_BYTES = 12  # for each trained weight: its float32 copy, and Adam's two moments
_MODEL_BYTES = 8  # the first node also writes the weights, twice
_MARGIN = 1.2


class Saver:
    """At most one copy is under way. Call the methods on every rank."""

    def __init__(self, context: RankContext, trainer: Any, *, has_adapter: bool) -> None:
        self.is_copying = False  # the last save may not be a checkpoint yet
        self._context = context
        self._copier = ThreadPoolExecutor(1, "jobctl-copy")
        self._copy: Future[None] | None = None
        self._has_disk = bool(RankVariables.read().local_dir) and not node_dir.is_in_memory(str(context.node_dir))
        self._needed_bytes = _room_needed_bytes(context, trainer.model)
        # DeepSpeed and FSDP resume from files of their own. An adapter is too small to be worth leaving out.
        self._resumes_without_model = bool(trainer.args.deepspeed or trainer.args.fsdp) and not has_adapter

    def without_needless_model(self, checkpoint: Checkpoint) -> Checkpoint:
        """A run always keeps one checkpoint with a model, and a run that is told to stop ends with one."""
        if not self._resumes_without_model or not checkpoint.is_only_for_recovery:
            return checkpoint
        context = self._context
        is_needed = False
        if context.rank == 0:
            is_stopping = requests.is_stopping(context.launch, requests.pending(context.run))
            is_needed = is_stopping or checkpoints.latest_with_model(context.run) is None
        return dataclasses.replace(checkpoint, has_model=context.agreement.is_true_on_any_rank(is_needed))

    @contextlib.contextmanager
    def saving(self, checkpoint: Checkpoint, *, can_wait: bool) -> Iterator[Path]:
        """The folder to write into. With `can_wait`, it may become the checkpoint only after the block."""
        context = self._context
        context.journal.beat.step = checkpoint.step
        context.journal.enter(attempts.SAVING)
        self.await_copy()
        if not can_wait or not self._has_room_on_every_node():
            with context.saving(checkpoint) as folder:
                yield folder
            return

        began_at = time.monotonic()
        folder = context.node_dir / _FOLDER / checkpoints.path(context.run, checkpoint.step).name
        folder.mkdir(parents=True, exist_ok=True)
        yield folder
        context.agreement.barrier()
        self.is_copying = True
        if context.first_on_node:
            self._copy = self._copier.submit(self._copy_and_commit, folder, checkpoint, began_at)
        context.end_save(checkpoint)

    def raise_if_copy_failed(self) -> None:
        if self._copy and self._copy.done():
            self._copy.result()

    def await_copy(self) -> None:
        """Returns once the last save is a checkpoint."""
        if not self.is_copying:
            return
        if self._copy:
            self._copy.result()
        ranks.wait_for_all()
        self.is_copying = False

    def _has_room_on_every_node(self) -> bool:
        context = self._context
        has_room = self._has_disk and shutil.disk_usage(context.node_dir).free > self._needed_bytes
        return not context.agreement.is_true_on_any_rank(not has_room)

    def _copy_and_commit(self, folder: Path, checkpoint: Checkpoint, began_at: float) -> None:
        context = self._context
        checkpoints.copy_part(folder, checkpoints.partial_path(context.run, checkpoint.step))
        shutil.rmtree(folder)
        counter = f"copies-of-{checkpoint.step}"
        ranks.add_to(counter, 1)
        if context.rank != 0:
            return
        while ranks.add_to(counter, 0) < context.spec.train.nodes:
            time.sleep(_LOOK_EVERY_S)
        checkpoints.commit(context.run, checkpoint, context.spec.umask)
        context.journal.note_whole_save(time.monotonic() - began_at)
        announce(checkpoint)
        if checkpoint.resumable:
            restore.discard_converted(context)


def announce(checkpoint: Checkpoint) -> None:
    note = ""
    if not checkpoint.resumable:
        note = " (weights only)"
    elif not checkpoint.has_model:
        note = " (only to resume from)"
    print(f"saved step {checkpoint.step}{note}")


def _room_needed_bytes(context: RankContext, model: Any) -> float:
    trained = sum(compat.parameter_count(weight) for weight in model.parameters() if weight.requires_grad)
    optimizer_bytes = trained * _OPTIMIZER_BYTES
    if context.spec.zero_stage:
        optimizer_bytes //= context.spec.train.nodes
    return _MARGIN * (optimizer_bytes + trained * _MODEL_BYTES)
