"""The debug log: each call of SLURM, and each error that is passed over on purpose."""

from __future__ import annotations

import contextlib
import logging
from pathlib import Path
from types import TracebackType

LOG = logging.getLogger("jobctl")

_FORMAT = "%(asctime)s %(module)s:%(lineno)d %(message)s"
_PASSED_OVER = "passed over %s: %s"
_MOST_BYTES = 1_000_000
_MOST_REMEMBERED = 1000


class passing_over(contextlib.suppress):
    """A `suppress` that leaves a trace."""

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        is_passed_over = bool(super().__exit__(kind, error, trace))
        if is_passed_over:
            LOG.debug(_PASSED_OVER, type(error).__name__, error, stacklevel=2)
        return is_passed_over


def write_to_stderr() -> None:
    _add(logging.StreamHandler())


def write_to_file(path: Path) -> None:
    from logging.handlers import RotatingFileHandler  # which loads sockets and pickle

    logging.raiseExceptions = False  # a full disk is for the job to report
    with passing_over(OSError):
        path.parent.mkdir(mode=0o700, exist_ok=True)  # an error may quote private data
        _add(RotatingFileHandler(path, maxBytes=_MOST_BYTES, backupCount=1, encoding="utf-8", errors="replace"))


def _add(handler: logging.Handler) -> None:
    handler.setFormatter(logging.Formatter(_FORMAT))
    handler.addFilter(_WithoutRepeats())
    LOG.addHandler(handler)
    LOG.setLevel(logging.DEBUG)


class _WithoutRepeats(logging.Filter):
    """A loop that waits for a file passes over the same error many times a second."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        if record.msg != _PASSED_OVER:
            return True
        message = record.getMessage()
        if message in self._seen:
            return False
        if len(self._seen) == _MOST_REMEMBERED:
            self._seen.clear()
        self._seen.add(message)
        return True
