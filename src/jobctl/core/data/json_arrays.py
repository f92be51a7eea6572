"""The items of a .json file that holds one array, read a block at a time."""

import json
import re
from collections.abc import Callable, Iterator
from typing import IO, Any

from jobctl.core.data import bad, excess
from jobctl.core.errors import InputError
from jobctl.core.limits import LONGEST_ROW_CHARACTERS

_OPENING = re.compile(r'\s*(?P<wrapper>\{\s*"(data|rows|records|examples)"\s*:\s*)?\[')
_BETWEEN_ITEMS = re.compile(r"[\s,]*")
_BLOCK_CHARACTERS = 1 << 18
_LONGEST_LINE_CHARACTERS = 1 << 24
_LONGEST_ATOM = 20  # of a number, an escape or a word such as false
_REMEDY = "write one array of objects, or one object on each line"
Check = Callable[[str, str, int], None]  # of some text, with its file's label and its first line


def holds_array(file: IO[str]) -> bool:
    """False for an object on each line, even if the first begins like a wrapped array."""
    opening = _OPENING.match(file.read(1000))
    file.seek(0)
    if opening is None:
        return False
    if not opening["wrapper"]:
        return True
    lines = iter(lambda: file.readline(_LONGEST_LINE_CHARACTERS), "")
    filled = (line for line in lines if line.strip())
    first = next(filled)
    is_one_of_many = _is_json(first) and next(filled, None) is not None
    file.seek(0)
    return not is_one_of_many


def items(file: IO[str], label: str, check: Check) -> Iterator[tuple[int, Any]]:
    """The array's items, each with the line that it begins on."""
    text = _Text(file, label, check)
    opening = _OPENING.match(text.held)
    assert opening is not None
    text.advance(opening.end())
    while not text.is_at_array_end():
        line = text.line
        yield line, text.take_item()
    rest = text.take_rest().removeprefix("]")
    if opening["wrapper"]:
        ends_well = _is_json('{"": 0' + rest)  # more keys may follow the array
    else:
        ends_well = not rest.strip()
    if not ends_well:
        raise bad(f"{label}:{text.line}", "there is more after the array's end", _REMEDY)


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


class _Text:
    """The part of a file that has been read, and the reader's place in it."""

    def __init__(self, file: IO[str], label: str, check: Check) -> None:
        self._file = file
        self._label = label
        self._check = check
        self._decoder = json.JSONDecoder()
        self.held = ""
        self._place = 0
        self.line = 1
        self._read_more()

    def advance(self, place: int) -> None:
        self.line += self.held.count("\n", self._place, place)
        self._place = place

    def is_at_array_end(self) -> bool:
        while True:
            gap = _BETWEEN_ITEMS.match(self.held, self._place)
            assert gap is not None
            self.advance(gap.end())
            if self._place < len(self.held) or not self._read_more():
                return self.held.startswith("]", self._place)

    def take_item(self) -> Any:
        while True:
            try:
                item, end = self._decoder.raw_decode(self.held, self._place)
            except RecursionError:
                raise excess.too_deep(f"{self._label}:{self.line}") from None
            except json.JSONDecodeError as error:
                is_cut_off = error.msg.startswith("Unterminated") or error.pos > len(self.held) - _LONGEST_ATOM
                if not (is_cut_off and self._read_more()):
                    raise self._not_json(error) from None
            else:
                self.advance(end)
                return item

    def take_rest(self) -> str:
        while self._read_more():
            continue
        return self.held[self._place :]

    def _read_more(self) -> bool:
        unread = self.held[self._place :]
        if len(unread) >= LONGEST_ROW_CHARACTERS:
            raise excess.too_long(f"{self._label}:{self.line}")
        doubling = min(len(unread), LONGEST_ROW_CHARACTERS - len(unread))  # so that a long item is parsed few times
        block = self._file.read(max(_BLOCK_CHARACTERS, doubling))
        if block:
            self._check(block, self._label, self.line + unread.count("\n"))
            self.held = unread + block
            self._place = 0
        return bool(block)

    def _not_json(self, error: json.JSONDecodeError) -> InputError:
        line = self.line + self.held.count("\n", self._place, error.pos)
        near = self.held[error.pos : error.pos + 20].partition("\n")[0]
        return bad(f"{self._label}:{line}", f"this is not JSON: {error.msg.removesuffix(' at')} at {near!r}", _REMEDY)
