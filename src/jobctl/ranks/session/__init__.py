"""A rank's side of progress and save-and-continue, for the built-in tasks and for users' scripts alike."""

import functools
import importlib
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
    if rank_variables.is_in_a_rank():
        # By name, since it imports transformers and the rest of this package needs only the standard library.
        importlib.import_module("jobctl.ranks.worker.attached").attach(trainer)
    return trainer
