"""Cutting a source into pieces that can be read apart, and that give its records in order when put together."""

import functools
import hashlib
import json
import os
import pickle
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pyarrow

from jobctl.core.data import compression
from jobctl.core.data.formats import Mark, format_of
from jobctl.core.data.recipe import Recipe
from jobctl.core.store import files, shelf
from jobctl.core.store.files import Json
from jobctl.core.store.spec import DataFile, DataSource
from jobctl.ranks.failure import Failure
from jobctl.ranks.session.context import RankContext
from jobctl.ranks.worker import ranks
from jobctl.ranks.worker.data import workshop
from jobctl.ranks.worker.data.sources import RawRecord, SourcePass
from jobctl.ranks.worker.data.workshop import Key, Tick, Workshop

_BY_LINE = ("jsonl", "text")
_COARSEST_DATE_S = 2
_SPOOLED = pyarrow.schema([("record", pyarrow.large_binary())])

Piece = Callable[[], Iterator[RawRecord]]
_Whole = Callable[[Tick], Iterable[RawRecord]]


class Survey(NamedTuple):
    """What one quick pass over a file's bytes has found."""

    sha256: str
    size_bytes: int
    marks: list[Mark]  # where pieces begin, if each line is a record
    stamp: list[int] | None  # of a file that is read in place, and so may change


def survey(context: RankContext, source: DataSource) -> list[Survey]:
    """Each file's. Large files are surveyed once for all runs, for as long as they stay untouched."""

    def survey_copies() -> list[Survey]:
        return [_survey_file(file.found_in(context.node_dir), None, context.journal.pulse) for file in source.files]

    if all(file.snapshot for file in source.files):
        return [Survey(*found) for found in ranks.on_first(survey_copies)]
    change_dates = ranks.on_first(lambda: [_settled_change_date(file) for file in source.files])
    stamps = ranks.on_first(lambda: [_stamp(file.path) for file in source.files])
    inputs = ["survey", [file.path for file in source.files], stamps, change_dates]
    target = context.run.data_dir / f"survey-{hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:16]}.arrow"

    def survey_one(index: int, draft: Path, tick: Tick) -> None:
        found = _survey_file(Path(source.files[index].path), stamps[index], tick)
        draft.write_text(json.dumps(found))

    def make(shop: Workshop) -> None:
        parts = shop.make({str(index): functools.partial(survey_one, index) for index in range(len(stamps))})

        def write_note(table: Path) -> Json:
            table.touch()  # the note says it all
            return {"files": [json.loads(part.read_text()) for part in parts]}

        shop.join(write_note)

    workshop.obtain(context, target, f"hashing {os.path.basename(source.name)}", lambda: Key(inputs), make)
    note = ranks.on_first(lambda: files.read_required(shelf.note_beside(target)))
    return [Survey(*found) for found in note["files"]]


def _stamp(path: str | Path) -> list[int]:
    status = os.stat(path)
    return [status.st_size, status.st_mtime_ns, status.st_ino]


def _settled_change_date(file: DataFile) -> int:
    """Unlike the date of a file's content, that of its inode cannot be set back."""
    # A file that was written just now could be written again, and keep its dates.
    if abs(time.time() - os.stat(file.path).st_ctime) < _COARSEST_DATE_S:
        time.sleep(_COARSEST_DATE_S)
    return os.stat(file.path).st_ctime_ns


def _require_unchanged(path: str | Path, stamp: list[int] | None) -> None:
    """What was read of a file that has changed must not be kept under its old hash."""
    if stamp is None or _stamp(path) == stamp:
        return
    raise Failure("input_changed", f"{path} has changed while it was read")


def _survey_file(path: Path, stamp: list[int] | None, tick: Tick) -> Survey:
    digest = hashlib.sha256()
    marks = [(0, 0)]
    offset = 0
    lines = 0
    last_byte = b""
    with path.open("rb") as file:
        while True:
            size = workshop.part_bytes(offset)
            block = file.read(size) + file.readline(size)
            if not block:
                break
            if last_byte == b"\n":
                marks.append((offset, lines))
            digest.update(block)
            offset += len(block)
            lines += _count_line_ends(last_byte, block)
            last_byte = block[-1:]
            tick()
    _require_unchanged(path, stamp)
    return Survey(digest.hexdigest(), offset, marks, stamp)


def _count_line_ends(byte_before: bytes, block: bytes) -> int:
    """As the reader counts them: LF, CR and CR LF are one each."""
    count = block.count(b"\n")
    if b"\r" in block:
        count += block.count(b"\r") - block.count(b"\r\n")
    if byte_before == b"\r" and block.startswith(b"\n"):
        count -= 1
    return count


def format_in(source: DataSource, file: DataFile) -> list[str | None]:
    """The format that the file is read as, and its compression."""
    return [source.options.get("format") or format_of(file.path), compression.suffix_of(file.path)]


class Cutter:
    """The pieces of one source. Call its methods on every rank."""

    def __init__(self, context: RankContext, source: DataSource, recipe: Recipe, surveys: list[Survey]) -> None:
        self._context = context
        self._source = source
        self._recipe = recipe
        self._surveys = surveys

    def pieces(self, shop: Workshop) -> list[Piece]:
        """A large file that cannot be entered midway is first read by one process, which spools its records."""
        if not self._source.files:
            return self.pieces_through(shop, lambda records, _: records)
        indices = range(len(self._source.files))
        large = [index for index in indices if self._needs_spool(index)]
        spooled = _spool(shop, {f"spool-{index}": functools.partial(self._ticking_file, index) for index in large})
        pieces: list[Piece] = []
        for index in indices:
            if self._needs_spool(index):
                pieces += spooled[f"spool-{index}"]
            elif self._is_by_line(index):
                pieces += self._ranges_of_lines(index)
            else:
                pieces.append(self._whole_file(index))
        return pieces

    def all_records(self) -> Iterator[RawRecord]:
        if not self._source.files:
            yield from self._pass_over(self._source)
        for index in range(len(self._source.files)):
            yield from self._whole_file(index)()

    def pieces_through(
        self, shop: Workshop, in_order: Callable[[Iterator[RawRecord], Tick], Iterable[RawRecord]]
    ) -> list[Piece]:
        """The pieces of what `in_order` makes of all the records, which it gets in one process."""
        return _spool(shop, {"spool": lambda tick: in_order(ticking(self.all_records(), tick), tick)})["spool"]

    def _is_by_line(self, index: int) -> bool:
        kind, compressed = format_in(self._source, self._source.files[index])
        return kind in _BY_LINE and not compressed

    def _needs_spool(self, index: int) -> bool:
        is_large = self._surveys[index].size_bytes > workshop.part_bytes(0)
        return is_large and not self._is_by_line(index)

    def _pass_over(self, source: DataSource) -> SourcePass:
        return SourcePass(source, self._recipe, self._context.node_dir, streamed=False)

    def _whole_file(self, index: int) -> Piece:
        file = self._source.files[index]

        def records() -> Iterator[RawRecord]:
            yield from self._pass_over(replace(self._source, files=[file]))
            _require_unchanged(file.path, self._surveys[index].stamp)

        return records

    def _ticking_file(self, index: int, tick: Tick) -> Iterator[RawRecord]:
        return ticking(self._whole_file(index)(), tick)

    def _ranges_of_lines(self, index: int) -> list[Piece]:
        marks = self._surveys[index].marks
        last_lines = [*(lines_before for _, lines_before in marks[1:]), None]
        return [functools.partial(self._lines, index, *bounds) for bounds in zip(marks, last_lines, strict=True)]

    def _lines(self, index: int, start: Mark, last_line: int | None) -> Iterator[RawRecord]:
        file = self._source.files[index]
        reader = self._recipe.reader(str(file.found_in(self._context.node_dir)), file.path, start)
        folder = os.path.dirname(file.path)
        for where, record in reader:
            if last_line is not None and reader.lines_read > last_line:
                break
            yield RawRecord(record, where, folder)
        _require_unchanged(file.path, self._surveys[index].stamp)


def ticking(records: Iterable[RawRecord], tick: Tick) -> Iterator[RawRecord]:
    for raw in records:
        tick()
        yield raw


def _spool(shop: Workshop, wholes: Mapping[str, _Whole]) -> dict[str, list[Piece]]:
    """The pieces of each, by its name."""
    paths = shop.make({name: functools.partial(_write_spool, whole) for name, whole in wholes.items()})
    counts = shop.on_first(lambda: [_count_batches(path) for path in paths])
    pieces: dict[str, list[Piece]] = {}
    for name, path, count in zip(wholes, paths, counts, strict=True):
        pieces[name] = [functools.partial(_read_batch, path, number) for number in range(count)]
    return pieces


def _write_spool(whole: _Whole, draft: Path, tick: Tick) -> None:
    """One batch for each piece. Pickled, since a record may hold a date or an image."""
    with pyarrow.ipc.new_file(str(draft), _SPOOLED) as spool:
        batch = []
        size_bytes = 0
        batch_began_at = 0
        for raw in whole(tick):
            batch.append(pickle.dumps(tuple(raw)))
            size_bytes += len(batch[-1])
            if size_bytes - batch_began_at >= workshop.part_bytes(batch_began_at):
                spool.write_batch(pyarrow.record_batch([batch], schema=_SPOOLED))
                batch = []
                batch_began_at = size_bytes
        spool.write_batch(pyarrow.record_batch([batch], schema=_SPOOLED))


def _count_batches(path: Path) -> int:
    with path.open("rb") as file:
        return int(pyarrow.ipc.open_file(file).num_record_batches)


def _read_batch(path: Path, number: int) -> Iterator[RawRecord]:
    with path.open("rb") as file:
        batch = pyarrow.ipc.open_file(file).get_batch(number)
    for pickled in batch["record"].to_pylist():
        yield RawRecord(*pickle.loads(pickled))
