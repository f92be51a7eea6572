"""A rank's side of progress and save-and-continue, for the built-in tasks and for users' scripts alike."""

import functools
import importlib
import os
from typing import TypeVar

from jobctl.ranks.session.session import Session

__all__ = ["Session", "attach", "join"]

T = TypeVar("T")


@functools.cache
def join() -> Session:
    """Joins the run that started this process. Call it on every rank, early, from the main thread."""
    return Session()


def attach(trainer: T) -> T:
    """Adds jobctl's callback to a transformers Trainer. Call it before `train()`. Outside jobctl it does nothing."""
    if "JOBCTL_NODE_DIR" in os.environ:
        importlib.import_module("jobctl.ranks.worker.attached").attach(trainer)
    return trainer
