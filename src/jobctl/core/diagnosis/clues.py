"""What one line of a log, with the lines around it, tells of a failure."""

import re
from dataclasses import dataclass
from enum import Enum

from jobctl.core.diagnosis import lines, signs
from jobctl.core.diagnosis.causes import CAUSES
from jobctl.core.diagnosis.signs import Match

_OURS = re.compile(r"jobctl: error \[(\w+)\]: ")
_SAMPLE = "  sample "  # the worker shows the data there
_AFTERMATH = re.compile(
    r"ChildFailedError|SignalException|BrokenPipeError|EOFError|ProcessExitedException|ProcessRaisedException"
    r"|DataLoader worker|CalledProcessError.*(torchrun|launch|srun|python)"
)
_NODE = re.compile(
    r"Node failure on (\S+)|failed on node ([^\s:]+)|srun: error: (\S+): task"
    r"|\b([\w.-]+):\d+:\d+ \[\d+\]| ON (\S+) CANC"
)


class Trust(Enum):
    SURE = "an error by its form"
    UNMARKED = "a known message with nothing to mark it as an error, or an exception without a traceback"
    OFTEN_HARMLESS = "a warning, a line of data, or an error that programs often survive"


@dataclass(frozen=True)
class Clue:
    """A message in a log that may be the cause."""

    cause: str
    position: int
    evidence: list[str]  # ends with the message
    rank: int | None
    node: str | None
    message: str
    match: Match | None = None  # None for a plain exception, and for what jobctl wrote
    stated: str | None = None  # what jobctl itself wrote there
    trust: Trust = Trust.SURE

    @property
    def is_vague(self) -> bool:
        return self.match is not None and self.match.sign.is_vague


def clue_in(line: str, before: bytes, following: list[str], position: int) -> Clue | None:
    """`before` and `following` are the log on either side of the line."""
    rank = lines.rank_of(line)
    node = _node_named_in(line)
    frames: list[str] | None = []
    if lines.names_exception(line):
        frames = lines.traceback_before(before, rank)
    if frames is None or line.startswith(_SAMPLE):
        return None
    ours = _OURS.search(line)
    if ours and ours[1] in CAUSES:
        stated = line[ours.end() :]
        return Clue(ours[1], position, [*frames, line], rank, node, stated, stated=stated)

    match, message_lines = _match_from(line, following, " ".join(frames))
    trust = _trust(line, match, frames, following)
    if trust is None:
        return None
    cause = "user_code"
    if match:
        cause = match.sign.cause
    evidence = [*frames, *message_lines]
    if cause == "slurm_refused":
        evidence = [*_sites_remarks(before), *message_lines]
    message = " ".join(lines.without_prefix(each).strip() for each in message_lines)
    return Clue(cause, position, evidence, rank, node, message, match, trust=trust)


def _trust(line: str, match: Match | None, frames: list[str], following: list[str]) -> Trust | None:
    """None if the line tells of no failure."""
    is_no_failure = lines.is_warning(line) or lines.is_retried(line) or lines.is_code(line)
    if match is None:
        if is_no_failure or not lines.names_exception(line) or _AFTERMATH.search(line):
            return None
        if frames:
            return Trust.SURE
        if lines.starts_with_exception(line):
            return Trust.UNMARKED
        return None

    if match.sign.is_often_harmless:
        return Trust.OFTEN_HARMLESS
    if is_no_failure:
        is_last_word = len(following) <= 1  # Python's warnings take two lines
        if is_last_word:
            return Trust.OFTEN_HARMLESS
        return None
    if lines.is_data(line) and match.sign.cause != "loss_diverged":
        return Trust.OFTEN_HARMLESS
    if not lines.reports_error(line) or (match.sign.cause == "user_code" and not frames):
        return Trust.UNMARKED
    return Trust.SURE


def _match_from(line: str, following: list[str], frame: str) -> tuple[Match | None, list[str]]:
    """The sign in the message that starts at this line, and as many of its lines as it takes to show it."""
    message = [line, *lines.continuation(line, following)]
    texts = [lines.without_prefix(each) for each in message]
    match = signs.match(texts, frame)
    if match is None:
        return None, [line]
    count = 1
    while signs.match(texts[:count], frame) != match:
        count += 1
    is_about_later_line = count > 1 and signs.match(texts[1:count], frame) == match
    if is_about_later_line and (match.sign.is_often_harmless or not lines.names_exception(line)):
        return signs.match(texts[:1], frame), [line]
    return match, message[:count]


def _sites_remarks(before: bytes) -> list[str]:
    """A site's submit filter gives its reason on the lines above SLURM's refusal."""
    above = lines.decode(before[-2000:]).split("\n")[-3:]
    return [line for line in above if line.startswith(("sbatch: ", "salloc: ", "srun: error: "))]


def _node_named_in(line: str) -> str | None:
    if " CANCELLED AT " in line:  # that line names a survivor
        return None
    return lines.first_group(_NODE, line)
