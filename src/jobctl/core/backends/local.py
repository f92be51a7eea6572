"""The local backend: a job is a detached process that runs the same batch script."""

import os
import signal
import subprocess
from pathlib import Path

from jobctl.core.backends.submitting import Request
from jobctl.core.debug_log import passing_over
from jobctl.core.store.jobs import Submission


def submit(request: Request, log: Path) -> int:
    """The process id. A shell that exits at once stands between, so the job is nobody's child."""
    argv = ["bash", "-c", 'log=$1; shift; set -m; bash "$@" >>"$log" 2>&1 & echo $!', "bash", str(log)]
    started = subprocess.run(
        [*argv, str(request.script), *request.args],
        env=request.env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        start_new_session=True,
        check=True,
    )
    return int(started.stdout)


def is_here(submission: Submission) -> bool:
    return submission.host == os.uname().nodename


def is_alive(submission: Submission) -> bool:
    """The job's key must be among the process's arguments, since process ids are reused."""
    try:
        process = Path(f"/proc/{submission.pid}")
        arguments = (process / "cmdline").read_bytes()
        if not arguments:  # a zombie, or the instant of an exec
            return (process / "stat").read_bytes().rpartition(b")")[2].split()[0] in (b"R", b"D")
    except OSError:
        return False
    return submission.key.encode() in arguments.split(b"\0")


def cancel(submission: Submission) -> None:
    if submission.pid and is_here(submission) and is_alive(submission):
        with passing_over(ProcessLookupError):
            os.killpg(submission.pid, signal.SIGTERM)
