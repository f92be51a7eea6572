"""A job step that does nothing but report SIGTERM. Preemption signals a job's steps, and not its batch script."""

import json
import signal
import sys

from jobctl.core.store import protocol


def main() -> int:
    """Runs until its input ends."""
    for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGINT, signal.SIGXCPU, signal.SIGALRM):
        signal.signal(number, signal.SIG_IGN)  # the script's own --signal reaches every step
    report = json.dumps({"rank": 0, "sign": protocol.SIGNALLED})
    signal.signal(signal.SIGTERM, lambda *_: print(f"{protocol.PREFIX}{report}", flush=True))
    sys.stdin.read()
    return 0
