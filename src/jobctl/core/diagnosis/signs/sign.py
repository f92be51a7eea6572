"""A row of the tables in this package."""

from typing import NamedTuple

QUOTE = "{message}"  # as a summary: the message says it best


class Sign(NamedTuple):
    """Messages that have one cause and one remedy. What it leaves empty is taken from its cause."""

    cause: str
    # One to a line, in the library's own words. Case, spaces and quotes do not count, and … stands for any text.
    phrases: str
    summary: str = ""  # {gap} stands for the text of the first …
    advice: str = ""  # for any job, so it names nothing of jobctl's
    run_advice: str = ""  # for a run of jobctl's, if a key does it
    pattern: str = ""  # a regular expression, for what no phrase can say
    raised_in: str = ""  # a regular expression that the traceback's last frame must match too
    is_vague: bool = False  # another error nearby may tell more
    is_often_harmless: bool = False  # it counts only at the end of a log with no other error, but even as a warning
