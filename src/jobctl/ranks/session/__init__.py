"""A rank's side of progress and save-and-continue, for the built-in tasks and for users' scripts alike."""

import functools
import importlib
import sys
from typing import TypeVar

from jobctl.core.store import rank_variables
from jobctl.ranks.session.session import Session

__all__ = ["Session", "attach", "join"]

T = TypeVar("T")


@functools.cache
def join() -> Session:
    """Joins the run that started this process. Call it on every rank, early, from the main thread."""
    return Session()


def attach(trainer: T) -> T:
    """Adds jobctl's callback to a transformers Trainer. Call it before `train()`. Outside jobctl it does nothing."""
    if not rank_variables.is_in_a_rank():
        return trainer
    # By name, since they import transformers and the rest of this package needs only the standard library.
    is_recent = sys.version_info >= (3, 10) and hasattr(trainer.state, "best_global_step")  # type: ignore[attr-defined]
    if is_recent:
        importlib.import_module("jobctl.ranks.worker.attached").attach(trainer)
    else:  # before transformers 4.50, where only the import hook's way works
        trainer_class = importlib.import_module("transformers").Trainer
        importlib.import_module("jobctl.ranks.hook.trainer").wrap_train(trainer_class)
    return trainer
