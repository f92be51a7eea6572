"""Which cluster SLURM's commands go to. One home may serve several, and one login node too."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator

from jobctl.core.backends import commands
from jobctl.core.debug_log import passing_over
from jobctl.core.errors import SchedulerError

_PATIENCE_S = 5


def default() -> str | None:
    """The one that a command reaches unless it is told another. None if SLURM does not say."""
    if "SLURM_JOB_ID" in os.environ and "SLURM_CLUSTER_NAME" in os.environ:
        return os.environ["SLURM_CLUSTER_NAME"]
    with passing_over(SchedulerError):
        return _configured(os.environ.get("SLURM_CONF"))
    return None


def is_other(name: str | None) -> bool:
    return name is not None and default() not in (None, name)


@contextlib.contextmanager
def on(name: str | None) -> Iterator[None]:
    """This thread's commands go to that cluster. They fail if it shares no slurmdbd with this one."""
    before = commands.target.set(name if is_other(name) else None)
    try:
        yield
    finally:
        commands.target.reset(before)


@functools.cache
def _configured(_conf: str | None) -> str | None:
    before = commands.target.set(None)
    try:
        config = commands.call(["scontrol", "show", "config"], timeout_s=_PATIENCE_S)
    finally:
        commands.target.reset(before)
    found = re.search(r"^ClusterName\s*= *(\S+)", config, re.M)
    return found[1] if found else None
