"""The errors that jobctl raises on purpose. The command line prints them without a traceback."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

_MOST_OPTIONS_LISTED = 25


class JobctlError(Exception):
    exit_code = 1


class Problem(NamedTuple):
    """One thing wrong with the user's input. `where` is "file:line" if there is one."""

    where: str
    cause: str
    remedy: str

    def __str__(self) -> str:
        text = f"{self.cause}\n  {self.remedy}"
        if self.where:
            return f"{self.where}: {text}"
        return text


class InputError(JobctlError):
    """The user can mend this, and nothing was changed."""

    exit_code = 2

    def __init__(self, *problems: Problem) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


class Damaged(InputError):
    """A file of a run's record is lost, or cannot be understood."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, with what it has left behind."""


class SchedulerError(JobctlError):
    """SLURM refused, or could not be reached."""


def refuse(cause: str, remedy: str) -> InputError:
    """An error about an argument, which has no file or line."""
    return InputError(Problem("", cause, remedy))


def closest_name(word: str, options: Iterable[str]) -> str | None:
    """The option that `word` is probably a slip for."""
    import difflib  # slow to load, and needed only for an error

    names = sorted(options)
    for name in names:
        if name.lower() == word.lower():
            return name
    return next(iter(difflib.get_close_matches(word, names, n=1, cutoff=0.7)), None)


def suggest(word: str, options: Iterable[str], *, otherwise: str | None = None) -> str:
    """The remedy for a name that is not one of `options`. `otherwise` is the remedy if none is close to it."""
    names = sorted(options)
    closest = closest_name(word, names)
    if closest is not None:
        return f"did you mean {closest}?"
    if otherwise:
        return otherwise
    if 0 < len(names) <= _MOST_OPTIONS_LISTED:
        return f"choose from: {', '.join(names)}"
    return "remove it or correct its name"
