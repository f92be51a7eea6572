"""Reading a run's logs across its attempts."""

import codecs
import functools
import itertools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from jobctl.core.store import attempts, evaluations, files, jobs
from jobctl.core.store.run import Run
from jobctl.login.report import collapsing

_BLOCK_BYTES = 1 << 16
_WIDEST_LAST_LINE = 500
_SEARCHED_BYTES = 2 << 20  # for the last lines, so that a bar that was redrawn for days costs no time
_SEARCHED_BYTES_PER_LINE = 1024  # more, for each line that is found
_MERGED_LINES = 100_000  # merging holds them all in memory
_LEAST_LINES_PER_RANK = 200
_RANK_LOG = re.compile(r"rank-(\d+)\.log")


@dataclass(frozen=True)
class LogText:
    text: str
    from_supervisor: bool = False  # a remark on the output, not part of it


@dataclass(frozen=True)
class Selection:
    rank: int = 0
    eval_step: int | None = None
    job: bool = False  # the batch script's own output
    collapse: bool = False  # progress bars
    all_ranks: bool = False  # merged, which needs `collapse`


class _Part(NamedTuple):
    """The logs of one attempt or job."""

    outputs: dict[int, Path]  # by rank
    remarks: Path | None


class _Cursor:
    """How far one file has been read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.offset = 0
        self.lines = collapsing.Lines()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def blocks(self) -> Iterator[bytes]:
        if _size(self.path) <= self.offset:
            return
        with self.path.open("rb") as log:
            log.seek(self.offset)
            while True:
                block = log.read(_BLOCK_BYTES)
                if not block:
                    return
                self.offset = log.tell()
                yield block

    def first_line(self) -> str:
        with self.path.open("rb") as log:
            line = log.readline()
        self.offset = len(line)
        return self._decoder.decode(line)

    def as_written(self) -> Iterator[str]:
        for block in self.blocks():
            yield self._decoder.decode(block)

    def collapsed(self, *, ended: bool) -> Iterator[list[str]]:
        """The new lines, a block at a time. Once the log has `ended`, its unfinished line follows."""
        for block in self.blocks():
            yield self.lines.feed(block)
        if ended:
            yield self.lines.finish()


class Reader:
    """A reader of one run's logs. Each `read` gives what is new since the last."""

    def __init__(self, run: Run, selection: Selection, last_lines: int | None) -> None:
        self._run = run
        self._selection = selection
        self._cursor = functools.cache(_Cursor)
        self._left_out: list[str] = []
        self.unfinished = ""  # the line that is still being drawn, which collapsing holds back
        if last_lines is not None:
            self._skip_to_last(last_lines)
        elif selection.all_ranks:
            self._skip_what_is_too_much_to_merge()

    def read(self, *, last: bool = False) -> Iterator[LogText]:
        """The new output and remarks. With `last`, nothing is held back."""
        while self._left_out:
            yield LogText(f"jobctl: {self._left_out.pop()}\n", from_supervisor=True)
        parts = self._parts()
        for part in parts:
            remarks = self._cursor(part.remarks) if part.remarks else None
            if remarks and remarks.offset == 0 and _size(remarks.path):  # its first line says which attempt this is
                yield self._remark(remarks.first_line())
            for text in self._output(part, ended=last or part is not parts[-1]):
                yield LogText(text)
            if remarks:
                for text in remarks.as_written():
                    yield self._remark(text)

    def _remark(self, text: str) -> LogText:
        if self._selection.collapse:
            text = collapsing.without_escapes(text)
        return LogText(text, from_supervisor=True)

    def _output(self, part: _Part, *, ended: bool) -> Iterator[str]:
        cursors = {rank: self._cursor(path) for rank, path in part.outputs.items()}
        if not cursors:
            return
        first = cursors[min(cursors)]
        if not self._selection.collapse:
            yield from first.as_written()
        elif self._selection.all_ranks and not self._selection.job:
            lines_by_rank = {
                rank: list(itertools.chain.from_iterable(cursor.collapsed(ended=ended)))
                for rank, cursor in cursors.items()
            }
            for line in collapsing.across_ranks(lines_by_rank):
                yield f"{line}\n"
        else:
            for lines in first.collapsed(ended=ended):
                if lines:
                    yield "\n".join(lines) + "\n"
        self.unfinished = first.lines.unfinished

    def _parts(self) -> list[_Part]:
        if self._selection.job:
            selected = [job for job in jobs.read_all(self._run) if job.submission.step == self._selection.eval_step]
            return [_Part({0: jobs.log_path(self._run, job.key)}, remarks=None) for job in selected]
        parts = []
        for folder in self._log_folders():
            outputs = {rank: attempts.rank_log(folder, rank) for rank in self._ranks(folder)}
            parts.append(_Part(outputs, remarks=folder / attempts.SUPERVISOR_LOG))
        return parts

    def _log_folders(self) -> list[Path]:
        run = self._run
        step = self._selection.eval_step
        if step is None:
            return _folders_of_training(run)
        job_key = evaluations.read(run, step).job_key
        if not job_key:
            return []
        return [evaluations.job_dir(run, step, job_key)]

    def _ranks(self, folder: Path) -> list[int]:
        if not self._selection.all_ranks:
            return [self._selection.rank]
        matches = (_RANK_LOG.fullmatch(name) for name in files.names_in(folder))
        return [int(match[1]) for match in matches if match]

    def _skip_to_last(self, count: int) -> None:
        for index, part in enumerate(reversed(self._parts())):
            is_newest = index == 0
            if count == 0 and part.remarks and not is_newest:  # none of its output is shown either
                self._cursor(part.remarks).offset = _size(part.remarks)
            tails = self._skip_within(part, count)
            count -= max((tail.lines for tail in tails), default=0)
            if any(tail.cut_short for tail in tails):
                self._left_out.append("earlier lines lie behind a long progress bar; leave out -n to see them")
                count = 0

    def _skip_what_is_too_much_to_merge(self) -> None:
        for part in self._parts():
            count = max(_LEAST_LINES_PER_RANK, _MERGED_LINES // max(1, len(part.outputs)))
            if any(tail.offset for tail in self._skip_within(part, count)):
                self._left_out = ["only the end of each long log is merged; --rank R shows the whole of one"]

    def _skip_within(self, part: _Part, count: int) -> list["_Tail"]:
        tails = {path: _tail(path, count, collapsed=self._selection.collapse) for path in part.outputs.values()}
        for path, tail in tails.items():
            self._cursor(path).offset = tail.offset
        return list(tails.values())


def _folders_of_training(run: Run) -> list[Path]:
    """Each attempt's, and before a launch's first that of the job that prepared its data."""
    folders = [run.attempt_dir(number) for number in run.attempt_numbers()]
    for launch in run.prepared_launches():
        later = [run.attempt_dir(attempt.number) for attempt in attempts.read_all(run) if attempt.launch >= launch]
        place = min((folders.index(folder) for folder in later if folder in folders), default=len(folders))
        folders.insert(place, run.preparation_dir(launch))
    return folders


def last_lines(path: Path, count: int) -> list[str]:
    """A log's last lines, collapsed, and from the file's last block alone."""
    if not os.access(path, os.R_OK):
        return []
    block = files.read_tail(path, _BLOCK_BYTES)
    splitter = collapsing.Lines()
    lines = splitter.feed(block) + splitter.finish()
    if len(block) == _BLOCK_BYTES and len(lines) > 1:  # the first may begin midway
        lines = lines[1:]
    return [line[:_WIDEST_LAST_LINE] for line in lines[-count:]]


def _size(path: Path) -> int:
    try:
        return os.path.getsize(path)
    except FileNotFoundError:
        return 0


class _Tail(NamedTuple):
    offset: int
    lines: int
    cut_short: bool = False


def _tail(path: Path, count: int, *, collapsed: bool) -> _Tail:
    """The start of the last lines. It reads backwards, so the log's size does not matter."""
    size = _size(path)
    if not size or not count:
        return _Tail(size, 0)
    breaks = 0
    earliest_break = size
    end = size - 1  # a final line break starts no line
    with path.open("rb", buffering=0) as log:
        while end > 0:
            if collapsed and size - end > _SEARCHED_BYTES + _SEARCHED_BYTES_PER_LINE * breaks:
                return _Tail(max(end, earliest_break - _BLOCK_BYTES), breaks + 1, cut_short=True)
            start = max(0, end - _BLOCK_BYTES)
            block = os.pread(log.fileno(), end - start, start)
            if collapsed and b"\n" in block:
                block = block.replace(collapsing.REDRAWN_BELOW, b"\r" * len(collapsing.REDRAWN_BELOW))
            # A break this near the block's start may end a redrawing, which the next block will show.
            margin = 0
            if start > 0:
                margin = len(collapsing.REDRAWN_BELOW) - 1
            for index in _breaks_backwards(block, margin):
                breaks += 1
                earliest_break = start + index
                if breaks == count:
                    return _Tail(earliest_break + 1, breaks)
            end = start + margin
    return _Tail(0, breaks + 1)


def _breaks_backwards(block: bytes, lowest_index: int) -> Iterator[int]:
    index = block.rfind(b"\n", lowest_index)
    while index != -1:
        yield index
        index = block.rfind(b"\n", lowest_index, index)
