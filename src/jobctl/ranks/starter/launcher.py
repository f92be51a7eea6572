"""Runs torchrun or accelerate, deaf to preemption's TERM: they would kill the ranks while those are saving."""

import runpy
import signal
import sys
from typing import Any


def main(module: str, *args: str) -> None:
    set_handler = signal.signal
    set_handler(signal.SIGTERM, lambda *_: None)  # unlike SIG_IGN, the ranks do not inherit this

    def set_handler_except_for_term(number: Any, handler: Any) -> Any:
        if number == signal.SIGTERM:
            return signal.getsignal(number)
        return set_handler(number, handler)

    signal.signal = set_handler_except_for_term  # type: ignore[assignment]
    sys.argv = [module, *args]
    runpy.run_module(module, run_name="__main__", alter_sys=True)
