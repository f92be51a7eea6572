"""Surviving preemption's TERM, which SLURM sends to every process of a rank."""

import os
import signal
import threading


def raise_shield() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.register_at_fork(after_in_child=_heed_only_parent)


def _heed_only_parent() -> None:
    """Lets a forked child die of TERM only if its parent has sent it, as pools expect.

    A data-loader worker sets its own handler, and its death would kill the rank before it saves.
    A blocked signal never reaches that handler.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})

    def wait() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            continue
        os._exit(0)

    threading.Thread(target=wait, daemon=True).start()
