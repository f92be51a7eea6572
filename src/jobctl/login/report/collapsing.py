"""Less of a log to read: a progress bar's last state, and once what several ranks all said."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

REDRAWN_BELOW = b"\x1b[A\n"  # tqdm goes up a line and down again between two states of a nested bar
_CURSOR = re.compile(rb"\x1b\[\d*[ABK]|\x1b\[\?25[hl]|\x08")
_ESCAPE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b[\]P^_][^\x07\x1b\n]*(?:\x07|\x1b\\)|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_LONGEST_LINE_BYTES = 1 << 20
_TORCHS_LABEL = re.compile(r"^\[rank\d+\]: ?")
_CLOCK = re.compile(r"\[[\d:]+<[^\]]*\]|\d\d:\d\d:\d\d(?:[.,]\d+)?")  # tqdm's timing, or the time of day


class Lines:
    """Cuts a log into lines as it arrives. Of a line that carriage returns draw over, the last state is left."""

    def __init__(self) -> None:
        self._open = b""

    def feed(self, block: bytes) -> list[str]:
        *ended, rest = (self._open + block).replace(REDRAWN_BELOW, b"\r").split(b"\n")
        earlier, redrawn, latest = rest.rpartition(b"\r")
        self._open = _last_state(earlier) + redrawn + latest
        if len(self._open) > _LONGEST_LINE_BYTES:
            ended.append(self._open)
            self._open = b""
        return [without_escapes(_last_state(line).decode(errors="replace")) for line in ended]

    @property
    def unfinished(self) -> str:
        return without_escapes(_last_state(self._open).decode(errors="replace"))

    def finish(self) -> list[str]:
        last, self._open = self.unfinished, b""
        return [last] if last else []


def without_escapes(text: str) -> str:
    """A sequence may set the terminal's title, write to the clipboard or hide a line."""
    return _ESCAPE.sub("", text)


def _last_state(line: bytes) -> bytes:
    while b"\r" in line:  # a bar that has wiped itself leaves a blank state, and CRLF an empty one
        line, _, state = line.rpartition(b"\r")
        if (state := _CURSOR.sub(b"", state)).strip():
            return state
    return _CURSOR.sub(b"", line) if b"\x1b" in line or b"\x08" in line else line


@dataclass
class _Said:
    text: str
    ranks: list[int]
    place: tuple[float, ...] = ()  # ends in infinity, so there is always room just before it


def across_ranks(lines_by_rank: dict[int, list[str]]) -> Iterator[str]:
    """Each line once, after the ranks that said it. Every rank's lines keep their order."""
    merged: list[_Said] = []
    known: dict[tuple[str, int], list[_Said]] = {}
    for rank, lines in sorted(lines_by_rank.items()):
        times: Counter[str] = Counter()
        own: list[_Said] = []  # since the last line that it shared
        reached: tuple[float, ...] = ()
        for line in lines:
            text = _TORCHS_LABEL.sub("", line)
            times[gist := _CLOCK.sub("", text)] += 1
            alike = known.setdefault((gist, times[gist]), [])
            if shared := next((each for each in alike if each.place > reached), None):
                shared.ranks.append(rank)
                merged += _placed(own, rank, before=shared.place)
                own, reached = [], shared.place
            else:
                own.append(_Said(text, [rank]))
                alike.append(own[-1])
        merged += _placed(own, rank, before=(math.inf,))
    merged.sort(key=lambda each: each.place)
    width = len(_label(sorted(lines_by_rank)))
    return (f"{_label(each.ranks):<{width}} {each.text}" for each in merged)


def _placed(lines: list[_Said], rank: int, before: tuple[float, ...]) -> list[_Said]:
    for index, each in enumerate(lines):
        each.place = (*before[:-1], rank, index, math.inf)
    return lines


def _label(ranks: list[int]) -> str:
    """[0-2,5]"""
    runs = ([rank for _, rank in each] for _, each in itertools.groupby(enumerate(ranks), lambda at: at[1] - at[0]))
    return "[" + ",".join(f"{each[0]}-{each[-1]}" if each[1:] else str(each[0]) for each in runs) + "]"
