"""The messages by which a cause is known, with a table for each topic."""

import re
from typing import NamedTuple

from jobctl.core.diagnosis.causes import CAUSES, Kind
from jobctl.core.diagnosis.signs import distributed, files, gpus, memory, models, programs, slurm, versions
from jobctl.core.diagnosis.signs.sign import Sign

_TOPICS = (slurm, memory, gpus, distributed, models, files, versions, programs)
_IGNORED = str.maketrans("", "", " \t\xa0'\"`\u2018\u2019\u201c\u201d\\")


class Match(NamedTuple):
    sign: Sign
    gap: str = ""  # the text for the phrase's first …


def _squeezed(text: str) -> str:
    """Without spaces, a message reads the same wherever a terminal has broken it."""
    return text.lower().translate(_IGNORED)


def _precedence(sign: Sign) -> tuple[bool, bool]:
    return CAUSES[sign.cause].kind is Kind.ECHO, sign.is_vague


def _pieces_of_phrases(sign: Sign) -> list[list[str]]:
    return [_squeezed(phrase).split("…") for phrase in sign.phrases.strip().splitlines()]


# A message takes the first sign that it shows. Vague signs and echoes come last, and the rest keep their order.
SIGNS: list[Sign] = sorted((sign for topic in _TOPICS for sign in topic.SIGNS), key=_precedence)
_PHRASES = [(sign, _pieces_of_phrases(sign)) for sign in SIGNS]


def match(lines: list[str], frame: str = "") -> Match | None:
    """The sign in a message, which may go on over several lines. `frame` is where it was raised."""
    squeezed = _squeezed("".join(lines))
    readings = {" ".join(lines), "".join(lines)}  # it may be broken between words, or within one
    for sign, phrases in _PHRASES:
        if sign.raised_in and not (frame and re.search(sign.raised_in, frame)):
            continue
        for pieces in phrases:
            if pieces[0] not in squeezed:
                continue
            gaps = _gaps_between(pieces, squeezed)
            if gaps is not None:
                return Match(sign, *gaps[:1])
        if sign.pattern and any(re.search(sign.pattern, reading) for reading in readings):
            return Match(sign)
    return None


def _gaps_between(pieces: list[str], text: str) -> list[str] | None:
    """None unless the text has all the pieces, in their order."""
    gaps = []
    for piece in pieces:
        gap, found, text = text.partition(piece)
        if not found:
            return None
        gaps.append(gap)
    return gaps[1:]
