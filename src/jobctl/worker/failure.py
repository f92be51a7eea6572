"""A failure whose cause the worker knows, so that the log need not be guessed at."""


class Failure(Exception):
    def __init__(self, cause: str, message: str) -> None:
        super().__init__(message)
        self.cause = cause
