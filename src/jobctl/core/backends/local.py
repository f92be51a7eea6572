"""The processes of local jobs."""

import os
import signal
import subprocess
from collections.abc import Mapping
from pathlib import Path

from jobctl.core.debug_log import passing_over
from jobctl.core.store.jobs import Submission


def start(script_and_args: list[str], env: Mapping[str, str], log: Path) -> int:
    """Starts a batch script, and returns its process id.

    A shell that exits at once stands between, so the job is nobody's child.
    """
    detaching = 'log=$1; shift; set -m; bash "$@" >>"$log" 2>&1 & echo $!'
    shell = subprocess.run(
        ["bash", "-c", detaching, "bash", str(log), *script_and_args],
        env=env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        start_new_session=True,
        check=True,
    )
    return int(shell.stdout)


def is_on_this_machine(submission: Submission) -> bool:
    return submission.host == os.uname().nodename


def is_alive(submission: Submission) -> bool:
    """The job's key must be among the process's arguments, since process ids are reused."""
    try:
        process = Path(f"/proc/{submission.pid}")
        arguments = (process / "cmdline").read_bytes()
        if not arguments:  # a zombie, or the instant of an exec
            after_name = (process / "stat").read_bytes().rpartition(b")")[2]
            process_state = after_name.split()[0]
            return process_state in (b"R", b"D")
    except OSError:
        return False
    return submission.key.encode() in arguments.split(b"\0")


def cancel(submission: Submission) -> None:
    if submission.pid and is_on_this_machine(submission) and is_alive(submission):
        with passing_over(ProcessLookupError):
            os.killpg(submission.pid, signal.SIGTERM)
