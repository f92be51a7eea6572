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

_WHOLE_BYTES, _HEAD_BYTES, _PARSED_BYTES = 2_000_000, 250_000, 500_000
_UNPACKED_BYTES = 4_000_000  # several blocks of bzip2, which are read whole
_ROWS_A_PLACE = 8
_ARROW_BATCHES = 64


class Excerpt(NamedTuple):
    records: list[Record]
    rows: float  # in the file
    is_whole: bool = False  # they were counted, and the largest is at hand
    largest: Record | None = None


def take(reader: Reader, most: int, share: float) -> Excerpt:
    """`share` is this file's, of the bytes that may be read."""
    size_bytes = os.path.getsize(reader.path)
    if reader.format in ("parquet", "arrow"):
        return _of_columns(reader, size_bytes, most)
    is_compressed = bool(compression.suffix_of(reader.path))
    with open(reader.path, "rb") as file:
        if is_compressed:
            head, size_bytes = _unpacked(file, reader, size_bytes, int(_UNPACKED_BYTES * share))
        else:
            head = file.read(int(_HEAD_BYTES * share))
        if reader.format == "json" and (opening := re.match(rb'\W*?("\w+"\s*:\s*)?\[\s*(?=\{)', head)):
            return _of_array(head[opening.end() :].decode(errors="ignore"), size_bytes, most)
        if is_compressed or reader.format in ("csv", "tsv"):  # a table's rows may span lines
            return _of_start(reader, size_bytes, most)
        if size_bytes <= _WHOLE_BYTES * share:
            return _of_all_lines(head + file.read(), reader, most)
        return _of_places(file, reader, size_bytes, most) or _of_start(reader, size_bytes, most)


def _unpacked(file: BinaryIO, reader: Reader, size_bytes: int, most_bytes: int) -> tuple[bytes, int]:
    """The start of a compressed file, and the size of all of it by the start's ratio."""
    with (
        compression.library_for(reader.path).open(file) as stream,
        compression.naming_damage(reader.path, reader.label),
    ):
        head = stream.read(most_bytes)
    is_whole = len(head) < most_bytes
    return head, len(head) if is_whole else size_bytes * len(head) // file.tell()


def _of_all_lines(content: bytes, reader: Reader, most: int) -> Excerpt:
    lines = [line for line in content.split(b"\n") if line.strip()]
    if not lines:
        return Excerpt([], 0, True)
    count = min(most, len(lines), math.ceil(len(lines) * _PARSED_BYTES / len(content)))
    records = [_parsed(lines[len(lines) * (2 * place + 1) // (2 * count)], reader) for place in range(count)]
    return Excerpt(records, len(lines), True, _parsed(max(lines, key=len), reader))


def _of_places(file: BinaryIO, reader: Reader, size_bytes: int, most: int) -> Excerpt | None:
    """From all over the file, since many are sorted by origin or length."""
    count, places = math.ceil(most / _ROWS_A_PLACE), []
    for place in range(count):
        file.seek(size_bytes * (2 * place + 1) // (2 * count))
        _next_line(file)
        start, lines = file.tell(), list[bytes]()
        while len(lines) < _ROWS_A_PLACE and file.tell() - start < _PARSED_BYTES / count and (line := _next_line(file)):
            lines += [line] if line.strip() else []
        places += [(lines, len(lines) / (file.tell() - start))] if lines else []
    if not places:
        return None
    # Each place stands for an equal share of the bytes, so one of short rows stands for more rows.
    densities = [density for _, density in places]
    kept = [line for lines, density in places for line in lines[: math.ceil(len(lines) * density / max(densities))]]
    largest = max((line for lines, _ in places for line in lines), key=len)
    rows = size_bytes * sum(densities) / len(places)
    return Excerpt([_parsed(line, reader) for line in kept], rows, largest=_parsed(largest, reader))


def _next_line(file: BinaryIO) -> bytes:
    line = file.readline(LONGEST_ROW_CHARACTERS + 1)
    if len(line) > LONGEST_ROW_CHARACTERS:
        raise ValueError("a line is too long to be a row")
    return line


def _parsed(line: bytes, reader: Reader) -> Record:
    text = line.decode("utf-8-sig")
    record = {"text": text.rstrip("\r\n")} if reader.format == "text" else json.loads(text)
    if not isinstance(record, dict):
        raise ValueError("a line is not a JSON object")
    return record


def _of_start(reader: Reader, size_bytes: int, most: int) -> Excerpt:
    records: list[Record] = []
    read_bytes = 0
    for _, record in reader:
        if len(records) == most or read_bytes > _PARSED_BYTES:
            return Excerpt(records, len(records) * size_bytes / read_bytes)
        records.append(record)
        read_bytes = max(1, reader.mark[0] % 2**64)  # the high bits are the decoder's state
    return Excerpt(records, len(records), True)


def _of_array(text: str, size_bytes: int, most: int) -> Excerpt:
    """Reader does not tell how many bytes a JSON array's items have taken."""
    records: list[Record] = []
    decoder, between, end = json.JSONDecoder(), re.compile(r"[\s,]*"), 0
    while len(records) < most and text[end : end + 1] == "{":
        try:
            record, after = decoder.raw_decode(text, end)
        except json.JSONDecodeError:  # cut off
            break
        records.append(record)
        end = between.match(text, after).end()  # type: ignore[union-attr]
    if text[end : end + 1] == "]":
        return Excerpt(records, len(records), True)
    return Excerpt(records, len(records) * size_bytes / (len(text[:end].encode()) or 1))


def _of_columns(reader: Reader, size_bytes: int, most: int) -> Excerpt:
    import pyarrow
    import pyarrow.parquet

    records = [record for _, record in itertools.islice(reader, most)]
    if reader.format == "parquet":
        rows = pyarrow.parquet.read_metadata(reader.path).num_rows
    else:
        batches = list(itertools.islice(pyarrow.ipc.open_stream(pyarrow.memory_map(reader.path)), _ARROW_BATCHES))
        rows = sum(map(len, batches))
        rows *= size_bytes / sum(batch.nbytes for batch in batches) if len(batches) == _ARROW_BATCHES else 1
    return Excerpt(records, rows, rows == len(records))
