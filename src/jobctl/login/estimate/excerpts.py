"""A few records of a data file and the number of all, for a bounded amount of reading."""

import itertools
import json
import math
import os
import re
from typing import BinaryIO, NamedTuple

from jobctl.core.data import Record, compression
from jobctl.core.data.formats import Reader
from jobctl.core.limits import LONGEST_ROW_CHARACTERS

_WHOLE_BYTES = 2_000_000  # a file up to this size is read whole
_HEAD_BYTES = 250_000
_PARSED_BYTES = 500_000
_UNPACKED_BYTES = 4_000_000  # several blocks of bzip2, which are read whole
_ROWS_PER_PLACE = 8
_ARROW_BATCHES = 64
# All that comes before the first object of a JSON array, which may be the first value of an object.
_ARRAY_OPENING = re.compile(rb'\W*?("\w+"\s*:\s*)?\[\s*(?=\{)')
_BETWEEN_ITEMS = re.compile(r"[\s,]*")


class Excerpt(NamedTuple):
    records: list[Record]
    rows: float  # in the file
    is_whole: bool = False  # they were counted, and the largest is at hand
    largest: Record | None = None


class _Place(NamedTuple):
    """A few consecutive lines of a file."""

    lines: list[bytes]
    rows_per_byte: float


def take(reader: Reader, most_rows: int, share: float) -> Excerpt:
    """An excerpt of one file. `share` is this file's part of the bytes that may be read."""
    size_bytes = os.path.getsize(reader.path)
    if reader.format in ("parquet", "arrow"):
        return _from_columns(reader, size_bytes, most_rows)
    is_compressed = bool(compression.suffix_of(reader.path))
    with open(reader.path, "rb") as file:
        if is_compressed:
            head, size_bytes = _unpack_head(file, reader, size_bytes, int(_UNPACKED_BYTES * share))
        else:
            head = file.read(int(_HEAD_BYTES * share))
        if reader.format == "json":
            opening = _ARRAY_OPENING.match(head)
            if opening:
                return _from_array(head[opening.end() :].decode(errors="ignore"), size_bytes, most_rows)
        if is_compressed or reader.format in ("csv", "tsv"):  # a table's rows may span lines
            return _from_start(reader, size_bytes, most_rows)
        if size_bytes <= _WHOLE_BYTES * share:
            return _from_all_lines(head + file.read(), reader, most_rows)
        return _from_places(file, reader, size_bytes, most_rows) or _from_start(reader, size_bytes, most_rows)


def _unpack_head(file: BinaryIO, reader: Reader, size_bytes: int, most_bytes: int) -> tuple[bytes, int]:
    """The start of a compressed file, and the size of all of it by the start's ratio."""
    with (
        compression.library_for(reader.path).open(file) as stream,
        compression.naming_damage(reader.path, reader.label),
    ):
        head = stream.read(most_bytes)
    if len(head) < most_bytes:
        return head, len(head)
    return head, size_bytes * len(head) // file.tell()


def _midpoints(length: int, parts: int) -> list[int]:
    """The middle of each of so many equal parts."""
    return [length * (2 * part + 1) // (2 * parts) for part in range(parts)]


def _from_all_lines(content: bytes, reader: Reader, most_rows: int) -> Excerpt:
    lines = [line for line in content.split(b"\n") if line.strip()]
    if not lines:
        return Excerpt([], 0, is_whole=True)
    affordable_rows = math.ceil(len(lines) * _PARSED_BYTES / len(content))
    count = min(most_rows, len(lines), affordable_rows)
    records = [_parse(lines[index], reader) for index in _midpoints(len(lines), count)]
    return Excerpt(records, len(lines), is_whole=True, largest=_parse(max(lines, key=len), reader))


def _from_places(file: BinaryIO, reader: Reader, size_bytes: int, most_rows: int) -> Excerpt | None:
    """Rows from all over the file, since many files are sorted by origin or length."""
    count = math.ceil(most_rows / _ROWS_PER_PLACE)
    places = []
    for offset in _midpoints(size_bytes, count):
        place = _read_place(file, offset, _PARSED_BYTES / count)
        if place:
            places.append(place)
    if not places:
        return None

    # Each place stands for an equal share of the bytes, so one of short rows stands for more rows.
    densities = [place.rows_per_byte for place in places]
    all_lines = []
    kept_lines = []
    for place in places:
        all_lines += place.lines
        kept_lines += place.lines[: math.ceil(len(place.lines) * place.rows_per_byte / max(densities))]
    records = [_parse(line, reader) for line in kept_lines]
    rows = size_bytes * sum(densities) / len(places)
    return Excerpt(records, rows, largest=_parse(max(all_lines, key=len), reader))


def _read_place(file: BinaryIO, offset: int, most_bytes: float) -> _Place | None:
    file.seek(offset)
    _next_line(file)  # the rest of the line that the offset falls in
    start = file.tell()
    lines: list[bytes] = []
    while len(lines) < _ROWS_PER_PLACE and file.tell() - start < most_bytes:
        line = _next_line(file)
        if not line:
            break
        if line.strip():
            lines.append(line)
    if not lines:
        return None
    return _Place(lines, len(lines) / (file.tell() - start))


def _next_line(file: BinaryIO) -> bytes:
    line = file.readline(LONGEST_ROW_CHARACTERS + 1)
    if len(line) > LONGEST_ROW_CHARACTERS:
        raise ValueError("a line is too long to be a row")
    return line


def _parse(line: bytes, reader: Reader) -> Record:
    text = line.decode("utf-8-sig")
    if reader.format == "text":
        return {"text": text.rstrip("\r\n")}
    record = json.loads(text)
    if not isinstance(record, dict):
        raise ValueError("a line is not a JSON object")
    return record


def _from_start(reader: Reader, size_bytes: int, most_rows: int) -> Excerpt:
    records: list[Record] = []
    read_bytes = 0
    for _, record in reader:
        if len(records) == most_rows or read_bytes > _PARSED_BYTES:
            return Excerpt(records, len(records) * size_bytes / read_bytes)
        records.append(record)
        read_bytes = max(1, reader.mark[0] % 2**64)  # the high bits are the decoder's state
    return Excerpt(records, len(records), is_whole=True)


def _from_array(text: str, size_bytes: int, most_rows: int) -> Excerpt:
    """The first items of a JSON array. Reader does not tell how many bytes they have taken."""
    records: list[Record] = []
    decoder = json.JSONDecoder()
    position = 0
    while len(records) < most_rows and text.startswith("{", position):
        try:
            record, record_end = decoder.raw_decode(text, position)
        except json.JSONDecodeError:  # cut off
            break
        records.append(record)
        separator = _BETWEEN_ITEMS.match(text, record_end)
        assert separator is not None  # it may be empty
        position = separator.end()
    if text.startswith("]", position):
        return Excerpt(records, len(records), is_whole=True)
    read_bytes = max(1, len(text[:position].encode()))
    return Excerpt(records, len(records) * size_bytes / read_bytes)


def _from_columns(reader: Reader, size_bytes: int, most_rows: int) -> Excerpt:
    import pyarrow  # slow to import
    import pyarrow.parquet

    records = [record for _, record in itertools.islice(reader, most_rows)]
    if reader.format == "parquet":
        rows = pyarrow.parquet.read_metadata(reader.path).num_rows
    else:
        batches = list(itertools.islice(pyarrow.ipc.open_stream(pyarrow.memory_map(reader.path)), _ARROW_BATCHES))
        rows = sum(len(batch) for batch in batches)
        if len(batches) == _ARROW_BATCHES:  # there may be more
            rows *= size_bytes / sum(batch.nbytes for batch in batches)
    return Excerpt(records, rows, is_whole=rows == len(records))
