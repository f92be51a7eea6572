"""A failure whose cause the worker knows, so that the log need not be guessed at."""

import sys


class Failure(Exception):
    def __init__(self, cause: str, message: str) -> None:
        super().__init__(message)
        self.cause = cause

    def report(self) -> None:
        one_line = " ".join(str(self).split())
        print(f"jobctl: error [{self.cause}]: {one_line}", file=sys.stderr, flush=True)
