"""The last command of every batch script. It starts the supervisor, and again if that is killed.

It stays small, so that the kernel takes anything else first when memory runs out.
"""

import ctypes
import os
import signal
import sys
import time

TRY_AGAIN = os.EX_TEMPFAIL
_PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_PR_SET_PDEATHSIG = 1
_MOST_DEATHS = 10
_RANKS_END_S = 2  # they end themselves when their supervisor's pipe closes


def main(*args: str) -> int:
    # Blocked and awaited, so that none is missed between two supervisors.
    awaited = {*_PASSED_ON, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    argv = [sys.executable, "-I", "-S", sys.argv[0], "supervise", *args]
    is_ending = False
    for _ in range(_MOST_DEATHS):
        pid = _start(argv)
        while True:
            ended_pid, status = os.waitpid(pid, os.WNOHANG)
            if ended_pid:
                break
            number = signal.sigwait(awaited)
            if number in _PASSED_ON:
                is_ending = True
                os.kill(pid, number)
        code = os.waitstatus_to_exitcode(status)
        if code >= 0 and code != TRY_AGAIN:
            return code
        time.sleep(_RANKS_END_S)
        if is_ending or signal.sigpending().intersection(_PASSED_ON):
            break
        os.write(2, b"jobctl: the supervisor has died; starting another\n")
    return 1


def _start(argv: list[str]) -> int:
    """The supervisor dies with its keeper, since SLURM then takes the job for ended and another may follow it."""
    pid = os.fork()
    if pid == 0:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        os.execv(argv[0], argv)
    return pid
