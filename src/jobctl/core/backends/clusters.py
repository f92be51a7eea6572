"""Which cluster SLURM's commands go to. One home may serve several, and one login node too."""

import contextlib
import functools
import os
from collections.abc import Iterator

from jobctl.core.backends import commands
from jobctl.core.debug_log import passing_over
from jobctl.core.errors import SchedulerError

_PATIENCE_S = 5


def default() -> str | None:
    """The cluster that a command reaches unless it is told another. None if SLURM does not say."""
    if "SLURM_JOB_ID" in os.environ and "SLURM_CLUSTER_NAME" in os.environ:
        return os.environ["SLURM_CLUSTER_NAME"]
    with passing_over(SchedulerError):
        return _configured_name(os.environ.get("SLURM_CONF"))
    return None


def is_other(name: str | None) -> bool:
    return name is not None and default() not in (None, name)


def name_if_other(name: str | None) -> str | None:
    """What --clusters must be told. None for the default cluster."""
    if is_other(name):
        return name
    return None


@contextlib.contextmanager
def on(name: str | None) -> Iterator[None]:
    """Sends this thread's commands to that cluster. They fail if it shares no slurmdbd with this one."""
    before = commands.target.set(name_if_other(name))
    try:
        yield
    finally:
        commands.target.reset(before)


@functools.cache
def _configured_name(_conf: str | None) -> str | None:
    before = commands.target.set(None)
    try:
        config = commands.call(["scontrol", "show", "config"], timeout_s=_PATIENCE_S)
    finally:
        commands.target.reset(before)
    return commands.setting_in(config, "ClusterName")
