"""Commands that have the user's terminal on a node."""

import os
import shlex
import signal
import subprocess
from collections.abc import Mapping

from jobctl.core.backends.commands import CommandMissing, flags
from jobctl.core.debug_log import LOG
from jobctl.core.store.spec import Options

_BATCH_ONLY = ("requeue", "no-requeue", "open-mode", "time-min")


def srun_in_new_job(options: Options) -> list[str]:
    for_srun = {name: value for name, value in options.items() if name not in _BATCH_ONLY}
    return ["srun", _terminal_flag(), *flags(for_srun)]


def srun_beside(job_id: str | None = None, node: str | None = None) -> list[str]:
    """An srun into a job that is running, which shares its GPUs."""
    argv = ["srun", _terminal_flag(), "--overlap", "--nodes=1", "--ntasks=1"]
    if job_id:
        argv.append(f"--jobid={job_id}")
    if node:
        argv.append(f"--nodelist={node}")
    return argv


def attend(command: list[str], env: Mapping[str, str]) -> int:
    """Runs a command at the user's terminal, and returns its exit code. Ctrl-C is the command's."""
    try:
        LOG.debug("starting %s", shlex.join(command))
        process = subprocess.Popen(command, env=env)
    except FileNotFoundError:
        raise CommandMissing(f"{command[0]} was not found on this machine\n  run this on a login node") from None
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        return process.wait()
    finally:
        signal.signal(signal.SIGINT, before)


def _terminal_flag() -> str:
    if os.isatty(0):
        return "--pty"
    return "--unbuffered"
