"""A rank's side of progress and save-and-continue, for the built-in tasks and for users' scripts alike."""

import functools

from jobctl.session.session import Session

__all__ = ["Session", "join"]


@functools.cache
def join() -> Session:
    """Joins the run that started this process. Call it on every rank, early, from the main thread."""
    return Session()
