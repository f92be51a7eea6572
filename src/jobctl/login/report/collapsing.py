"""Less of a log to read: a progress bar's last state, and a line of several ranks only once."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

REDRAWN_BELOW = b"\x1b[A\n"  # tqdm goes up a line and down again between two states of a nested bar
_CURSOR = re.compile(rb"\x1b\[\d*[ABK]|\x1b\[\?25[hl]|\x08")
_ESCAPE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b[\]P^_][^\x07\x1b\n]*(?:\x07|\x1b\\)|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_LONGEST_LINE_BYTES = 1 << 20
_TORCH_RANK_LABEL = re.compile(r"^\[rank\d+\]: ?")
_CLOCK = re.compile(r"\[[\d:]+<[^\]]*\]|\d\d:\d\d:\d\d(?:[.,]\d+)?")  # tqdm's timing, or the time of day


class Lines:
    """Cuts a log into lines as it arrives. Of a line that carriage returns draw over, the last state is left."""

    def __init__(self) -> None:
        self._pending = b""

    def feed(self, block: bytes) -> list[str]:
        *ended, rest = (self._pending + block).replace(REDRAWN_BELOW, b"\r").split(b"\n")
        earlier, redrawn, latest = rest.rpartition(b"\r")
        self._pending = _last_state(earlier) + redrawn + latest
        if len(self._pending) > _LONGEST_LINE_BYTES:
            ended.append(self._pending)
            self._pending = b""
        return [without_escapes(_last_state(line).decode(errors="replace")) for line in ended]

    @property
    def unfinished(self) -> str:
        return without_escapes(_last_state(self._pending).decode(errors="replace"))

    def finish(self) -> list[str]:
        last = self.unfinished
        self._pending = b""
        if not last:
            return []
        return [last]


def without_escapes(text: str) -> str:
    """The text less its escape sequences, which may set the terminal's title, write to the clipboard or hide a line."""
    return _ESCAPE.sub("", text)


def _last_state(line: bytes) -> bytes:
    while b"\r" in line:  # a bar that has wiped itself leaves a blank state, and CRLF an empty one
        line, _, state = line.rpartition(b"\r")
        state = _CURSOR.sub(b"", state)
        if state.strip():
            return state
    if b"\x1b" in line or b"\x08" in line:  # quicker than the pattern
        return _CURSOR.sub(b"", line)
    return line


@dataclass
class _MergedLine:
    text: str
    ranks: list[int]
    place: tuple[float, ...] = ()  # its sort key, which ends in infinity, so there is always room just before it


def across_ranks(lines_by_rank: dict[int, list[str]]) -> Iterator[str]:
    """Each line once, labelled with the ranks that printed it. Every rank's lines keep their order."""
    merged: list[_MergedLine] = []
    by_occurrence: dict[tuple[str, int], list[_MergedLine]] = {}
    for rank, lines in sorted(lines_by_rank.items()):
        occurrences: Counter[str] = Counter()
        unshared: list[_MergedLine] = []  # since the last line that this rank shared with another
        last_shared_place: tuple[float, ...] = ()
        for line in lines:
            text = _TORCH_RANK_LABEL.sub("", line)
            timeless_text = _CLOCK.sub("", text)
            occurrences[timeless_text] += 1
            candidates = by_occurrence.setdefault((timeless_text, occurrences[timeless_text]), [])
            shared = next((candidate for candidate in candidates if candidate.place > last_shared_place), None)
            if shared:
                shared.ranks.append(rank)
                merged += _place(unshared, rank, before=shared.place)
                unshared = []
                last_shared_place = shared.place
            else:
                new_line = _MergedLine(text, [rank])
                unshared.append(new_line)
                candidates.append(new_line)
        merged += _place(unshared, rank, before=(math.inf,))
    merged.sort(key=lambda line: line.place)
    width = len(_label(sorted(lines_by_rank)))
    return (f"{_label(line.ranks):<{width}} {line.text}" for line in merged)


def _place(lines: list[_MergedLine], rank: int, before: tuple[float, ...]) -> list[_MergedLine]:
    """Gives the lines places just before another, and returns them."""
    for index, line in enumerate(lines):
        line.place = (*before[:-1], rank, index, math.inf)
    return lines


def _label(ranks: list[int]) -> str:
    """Ascending ranks in short, such as [0-2,5]."""
    stretches: list[list[int]] = []
    for rank in ranks:
        if stretches and stretches[-1][-1] == rank - 1:
            stretches[-1].append(rank)
        else:
            stretches.append([rank])
    parts = []
    for stretch in stretches:
        if len(stretch) == 1:
            parts.append(str(stretch[0]))
        else:
            parts.append(f"{stretch[0]}-{stretch[-1]}")
    return f"[{','.join(parts)}]"
