"""Merging the adapter of a committed checkpoint, so that a merge that fails costs no training."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from jobctl.core.store import attempts, checkpoints
from jobctl.ranks.session.context import RankContext
from jobctl.ranks.worker import devices, ranks

if TYPE_CHECKING:
    from jobctl.ranks.worker.tasks.base import Task


def merge_saved(task: "Task", step: int) -> None:
    """Call on every rank of a training job."""
    run = task.context.run
    journal = task.context.journal
    draft = checkpoints.partial_root(run) / checkpoints.MERGED  # where the supervisor clears up after a kill
    journal.enter(attempts.SAVING)
    ranks.on_first(lambda: task.loader.merge(checkpoints.path(run, step), draft))
    journal.enter(attempts.TRAINING)


def only_merge(task_class: Callable[[RankContext], "Task"], context: RankContext, step: int) -> None:
    """The whole work of an attempt that starts after training has ended."""
    context.eval_step = step  # the task then reads that checkpoint, and sets up no training
    task = task_class(context)
    task.read_inputs()
    merge_saved(task, step)
    if context.rank == 0:
        print(f"merged the adapter of step {step}")
        if context.spec.merged_step:
            attempts.mark_done(context.run, context.launch)
    context.leave(stopping=False)
    context.agreement.barrier()  # rank 0 keeps the store, so it must be the last to go
    devices.tear_down()
