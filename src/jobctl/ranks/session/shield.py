"""Surviving preemption's TERM, which SLURM sends to every process of a rank."""

import contextlib
import functools
import os
import signal
import threading
from collections.abc import Iterator


def raise_shield() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    _shield_forked_children()


@contextlib.contextmanager
def raised() -> Iterator[None]:
    """The shield for the length of the block. Only the main thread may raise it."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    scripts_handler = signal.getsignal(signal.SIGTERM)
    raise_shield()
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, scripts_handler or signal.SIG_DFL)


@functools.cache
def _shield_forked_children() -> None:
    os.register_at_fork(after_in_child=_heed_only_parent)


def _heed_only_parent() -> None:
    """Lets a forked child die of TERM only if its parent has sent it, as pools expect.

    A data-loader worker sets its own handler, and its death would kill the rank before it saves.
    A blocked signal never reaches that handler.
    """
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:  # the shield has been lowered
        return
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})

    def wait() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            continue
        os._exit(0)

    threading.Thread(target=wait, daemon=True).start()
