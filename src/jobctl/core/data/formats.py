"""Reading data files record by record, with each one's line, from the start or from a mark."""

import csv
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

from jobctl.core.data import Record, bad, compression, excerpt, excess, json_arrays
from jobctl.core.limits import LONGEST_ROW_CHARACTERS

FORMATS = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".txt": "text",
    ".parquet": "parquet",
    ".arrow": "arrow",
}
Mark = tuple[int, int]  # an offset in the file, and the lines or rows before it
_EXCELS_DELIMITER = re.compile(r'"?sep=(.)"?\1*\s*', re.I)
_MOST_TITLE_LINES = 10


def format_of(path: str) -> str | None:
    name = path.lower().removesuffix(compression.suffix_of(path))
    for suffix, kind in FORMATS.items():
        if name.endswith(suffix):
            return kind
    return None


class _Line(NamedTuple):
    number: int
    text: str


class Reader:
    """Yields (where, record). `mark` is where a new reader would go on after the last of them."""

    def __init__(
        self,
        path: str,
        label: str,
        options: Record,
        forms: Sequence[Sequence[str]] = (),
        start: Mark = (0, 0),
        headers: Sequence[Sequence[str]] = (),
    ) -> None:
        """`forms` name the columns of a table that has no header. A line with one of `headers` ends a title."""
        self.path = path
        self.label = label
        self.options = options
        self.forms = forms
        self.format = options.get("format") or format_of(path)
        self.assumed_header: Sequence[str] | None = None
        self.header_line: int | None = None  # if a title stands above it
        self._headers = [{name.lower() for name in header} for header in headers]
        self._start_offset, self._start_count = start
        self._count = 0  # of the lines or rows that have been read
        self._file: IO[str] | None = None

    @property
    def mark(self) -> Mark:
        if self._file is None:
            return 0, self._count
        return self._file.tell(), self._count

    @property
    def lines_read(self) -> int:
        """For a format that has lines. Unlike `mark`, it costs nothing."""
        return self._count

    def __iter__(self) -> Iterator[tuple[str, Record]]:
        if self.format in ("parquet", "arrow"):
            from jobctl.core.data import columnar  # which needs pyarrow

            for number, record in columnar.rows(self.path, self.label, self.format, self._start_count):
                self._count = number
                yield f"{self.label}: row {self._count}", record
            return
        with compression.opened(self.path, self.label) as self._file:
            yield from getattr(self, f"_read_{self.format}")()

    @property
    def _where(self) -> str:
        return f"{self.label}:{self._count}"

    def _lines(self) -> Iterator[str]:
        assert self._file is not None
        # Iterating the file itself would forbid tell().
        while True:
            line = self._file.readline(LONGEST_ROW_CHARACTERS + 1)
            if not line:
                return
            self._count += 1
            if len(line) > LONGEST_ROW_CHARACTERS:
                raise excess.too_long(self._where)
            _require_utf8(line, self.label, self._count)
            yield line

    def _skip_to_start(self) -> None:
        assert self._file is not None
        if self._start_offset:
            self._file.seek(self._start_offset)
            self._count = self._start_count

    def _filled_lines(self) -> Iterator[str]:
        self._skip_to_start()
        return (line for line in self._lines() if line.strip())

    def _read_text(self) -> Iterator[tuple[str, Record]]:
        for line in self._filled_lines():
            yield self._where, {"text": line.rstrip("\r\n")}

    def _read_jsonl(self) -> Iterator[tuple[str, Record]]:
        for line in self._filled_lines():
            try:
                record = json.loads(line.removeprefix("\ufeff"))  # of a file that was joined to another
            except RecursionError:
                raise excess.too_deep(self._where) from None
            except json.JSONDecodeError as error:
                remedy = "write one whole JSON object on each line, or one array in a .json file"
                cause = f"this line is not JSON: {error.msg} at column {error.pos + 1}"
                raise bad(self._where, cause, remedy) from None
            except ValueError:
                raise bad(self._where, "this line has a number of thousands of digits", "quote it") from None
            yield self._where, _as_record(record, self._where)

    def _read_json(self) -> Iterator[tuple[str, Record]]:
        assert self._file is not None
        file = self._file
        if not json_arrays.holds_array(file):
            yield from self._read_jsonl()
            return
        self._file = None  # marks now count the items
        for line, item in json_arrays.items(file, self.label, _require_utf8):
            self._count += 1
            if self._count > self._start_count:
                yield f"{self.label}:{line}", _as_record(item, f"{self.label}:{line}")

    def _read_csv(self) -> Iterator[tuple[str, Record]]:
        first_line, delimiter = self._go_to_first_row()
        # A space that starts a value is kept, as a completion's must be, unless the header is spaced so too.
        is_spaced = re.fullmatch(rf"\w+(?:{re.escape(delimiter)} \w+)+", first_line.strip()) is not None
        rows = self._table_rows(delimiter, skips_spaces=is_spaced and self._may_have_header)
        first_row = next(rows, None)
        if first_row is None:
            return
        where, cells = first_row
        names, is_header = self._column_names(cells, where)
        if self._start_offset:
            self._skip_to_start()
        elif not is_header:
            yield where, _named(names, cells, where)
        for where, cells in rows:
            yield where, _named(names, cells, where)

    @property
    def _may_have_header(self) -> bool:
        return self.options.get("header") in (None, True)

    _read_tsv = _read_csv

    def _go_to_first_row(self) -> tuple[str, str]:
        """Passes Excel's sep= line and a title. Returns the row's line and the table's delimiter."""
        assert self._file is not None
        filled = (_Line(self._count, text) for text in self._lines() if text.strip(" \t\r\n,;"))
        top = list(itertools.islice(filled, _MOST_TITLE_LINES))
        delimiter = self.options.get("delimiter")
        if top:
            excels_line = _EXCELS_DELIMITER.fullmatch(top[0].text)
            if excels_line:
                delimiter = delimiter or excels_line[1]
                del top[0]
        first = self._first_row_among(top, delimiter)
        self._file.seek(0)
        self._count = 0
        for _ in range(first.number - 1):
            next(self._lines())
        return first.text, delimiter or self._delimiter_of(first.text)

    def _first_row_among(self, top: list[_Line], delimiter: str | None) -> _Line:
        """The header, if a title stands above it. Else the first line."""
        if not top:
            return _Line(self._count + 1, "")
        if not self._may_have_header or not _is_title(top[0].text):
            return top[0]
        header = next((line for line in top if self._is_header(line.text, delimiter)), top[0])
        if header != top[0]:
            self.header_line = header.number
        return header

    def _delimiter_of(self, line: str) -> str:
        if self.format == "tsv":
            return "\t"
        unquoted = re.sub(r'"[^"]*"', "", line)
        return max(",;\t", key=unquoted.count)

    def _is_header(self, line: str, delimiter: str | None) -> bool:
        names = {cell.strip(' "\r\n').lower() for cell in line.split(delimiter or self._delimiter_of(line))}
        return any(header <= names for header in self._headers)

    def _table_rows(self, delimiter: str, *, skips_spaces: bool) -> Iterator[tuple[str, list[str]]]:
        csv.field_size_limit(LONGEST_ROW_CHARACTERS)
        quoting: Any = csv.QUOTE_MINIMAL
        if self.options.get("quoted") is False:
            quoting = csv.QUOTE_NONE
        rows = csv.reader(
            self._lines(), delimiter=delimiter, quoting=quoting, skipinitialspace=skips_spaces, strict=True
        )
        while True:
            where = f"{self.label}:{self._count + 1}"
            try:
                cells = next(rows, None)
            except csv.Error as error:
                remedy = 'double each " inside a quoted value; if quotes are plain text here, set quoted: false'
                raise bad(where, f"the quotes of this row do not add up: {error}", remedy) from None
            if cells is None:
                return
            if any(cell.strip() for cell in cells):
                yield where, cells

    def _column_names(self, cells: list[str], where: str) -> tuple[Sequence[str], bool]:
        """The names, and whether these cells are them."""
        header = self.options.get("header")
        if isinstance(header, list):
            return header, False
        by_position = next((form for form in self.forms if len(form) == len(cells)), None)
        if header is False:
            return by_position or [f"column{number}" for number in range(1, len(cells) + 1)], False
        known = set(itertools.chain.from_iterable(self.forms))
        names = [_column_name(cell, known) for cell in cells]
        is_prose = all(names) and any(name.count(" ") > 1 or name.isdecimal() for name in names)
        looks_like_data = is_prose and known.isdisjoint(names)
        if header is None and self.format == "tsv" and by_position and looks_like_data:
            self.assumed_header = by_position
            return by_position, False
        for name in names:
            if name and names.count(name) > 1:
                raise bad(where, f"two columns are named {name}", "rename one, or set header: false")
        return names, True


def _column_name(cell: str, known: set[str]) -> str:
    """A name that jobctl knows may be capitalised."""
    name = cell.strip()
    if name.lower() in known:
        return name.lower()
    return name


def _is_title(line: str) -> bool:
    """Whether the line fills one cell. A comma before a space is the title's own."""
    unquoted = re.sub(r'"[^"]*"', "", line)
    return not re.search(r"[;\t]|,\S", unquoted.rstrip(" \t\r\n,;"))


def _require_utf8(text: str, label: str, first_line: int) -> None:
    place = text.find("\0")
    if place < 0 and not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            place = error.start
    if place >= 0:
        line = first_line + text.count("\n", 0, place)
        raise bad(f"{label}:{line}", "this line is not UTF-8", "save the file as UTF-8")


def _as_record(value: Any, where: str) -> Record:
    if not isinstance(value, dict):
        shown = "a JSON array" if isinstance(value, list) else excerpt(value)
        raise bad(where, f"this is {shown}, not a JSON object", "write one object a line, or one array in a .json file")
    if excess.is_too_deep(value):
        raise excess.too_deep(where)
    return value


def _named(names: Sequence[str], cells: list[str], where: str) -> Record:
    lacks_values = any(names[len(cells) :])
    has_more_values = any(cell.strip() for cell in cells[len(names) :])
    if lacks_values or has_more_values:
        cause = f"this row has {len(cells)} values, but the columns are {', '.join(names)}"
        raise bad(where, cause, "quote values that hold the delimiter, and remove any title above the header")
    return {name: cell for name, cell in zip(names, cells, strict=False) if name}
