"""Reading a run's logs across its attempts."""

import codecs
import functools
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
_MERGED_LINES, _LEAST_LINES_A_RANK = 100_000, 200  # merging holds them all in memory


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
        self.path, self.offset = path, 0
        self.lines = collapsing.Lines()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def blocks(self, *, one_line: bool = False) -> Iterator[bytes]:
        if _size(self.path) <= self.offset:
            return
        with self.path.open("rb") as log:
            log.seek(self.offset)
            while block := log.readline() if one_line else log.read(_BLOCK_BYTES):
                self.offset = log.tell()
                yield block
                if one_line:
                    return

    def as_written(self, *, one_line: bool = False) -> Iterator[str]:
        return map(self._decoder.decode, self.blocks(one_line=one_line))

    def collapsed(self, *, ended: bool) -> Iterator[list[str]]:
        yield from map(self.lines.feed, self.blocks())
        if ended:
            yield self.lines.finish()


class Reader:
    """Each `read` gives what is new since the last."""

    def __init__(self, run: Run, selection: Selection, last_lines: int | None) -> None:
        self._run, self._selection = run, selection
        self._cursor = functools.cache(_Cursor)
        self._left_out: list[str] = []
        self.unfinished = ""  # the line that is still being drawn, which collapsing holds back
        if last_lines is not None:
            self._skip_to_last(last_lines)
        elif selection.all_ranks:
            self._skip_what_is_too_much_to_merge()

    def read(self, *, last: bool = False) -> Iterator[LogText]:
        """With `last`, nothing is held back."""
        while self._left_out:
            yield LogText(f"jobctl: {self._left_out.pop()}\n", from_supervisor=True)
        parts = self._parts()
        for part in parts:
            remarks = self._cursor(part.remarks) if part.remarks else None
            if remarks and not remarks.offset:  # its first line says which attempt this is
                yield from map(self._remark, remarks.as_written(one_line=True))
            yield from map(LogText, self._output(part, ended=last or part is not parts[-1]))
            if remarks:
                yield from map(self._remark, remarks.as_written())

    def _remark(self, text: str) -> LogText:
        return LogText(collapsing.without_escapes(text) if self._selection.collapse else text, from_supervisor=True)

    def _output(self, part: _Part, *, ended: bool) -> Iterator[str]:
        cursors = {rank: self._cursor(path) for rank, path in part.outputs.items()}
        if not cursors:
            return
        first = cursors[min(cursors)]
        if not self._selection.collapse:
            yield from first.as_written()
        elif self._selection.all_ranks and not self._selection.job:
            said = {
                rank: [line for lines in each.collapsed(ended=ended) for line in lines]
                for rank, each in cursors.items()
            }
            yield from (f"{line}\n" for line in collapsing.across_ranks(said))
        else:
            yield from ("\n".join(lines) + "\n" for lines in first.collapsed(ended=ended) if lines)
        self.unfinished = first.lines.unfinished

    def _parts(self) -> list[_Part]:
        run, step = self._run, self._selection.eval_step
        if self._selection.job:
            own = (job for job in jobs.read_all(run) if job.submission.step == step)
            return [_Part({0: jobs.log_path(run, job.key)}, None) for job in own]
        if step is None:
            folders = [run.attempt_dir(number) for number in files.numbers_in(run.dir / "attempts")]
        else:
            key = evaluations.read(run, step).job_key
            folders = [evaluations.job_dir(run, step, key)] if key else []
        return [
            _Part(
                {rank: attempts.rank_log(folder, rank) for rank in self._ranks(folder)},
                folder / attempts.SUPERVISOR_LOG,
            )
            for folder in folders
        ]

    def _ranks(self, folder: Path) -> list[int]:
        if not self._selection.all_ranks:
            return [self._selection.rank]
        return [int(found[1]) for name in files.names_in(folder) if (found := re.fullmatch(r"rank-(\d+)\.log", name))]

    def _skip_to_last(self, count: int) -> None:
        for index, part in enumerate(reversed(self._parts())):
            if count == 0 and part.remarks and index:
                self._cursor(part.remarks).offset = _size(part.remarks)
            tails = self._skip_within(part, count)
            count -= max((tail.lines for tail in tails), default=0)
            if any(tail.cut_short for tail in tails):
                self._left_out.append("earlier lines lie behind a long progress bar; leave out -n to see them")
                count = 0

    def _skip_what_is_too_much_to_merge(self) -> None:
        for part in self._parts():
            count = max(_LEAST_LINES_A_RANK, _MERGED_LINES // max(1, len(part.outputs)))
            if any(tail.offset for tail in self._skip_within(part, count)):
                self._left_out = ["only the end of each long log is merged; --rank R shows the whole of one"]

    def _skip_within(self, part: _Part, count: int) -> list["_Tail"]:
        tails = {path: _tail(path, count, collapsed=self._selection.collapse) for path in part.outputs.values()}
        for path, tail in tails.items():
            self._cursor(path).offset = tail.offset
        return list(tails.values())


def last_lines(path: Path, count: int) -> list[str]:
    """Collapsed, and from the file's last block alone."""
    if not os.access(path, os.R_OK):
        return []
    block, lines = files.read_tail(path, _BLOCK_BYTES), collapsing.Lines()
    found = lines.feed(block) + lines.finish()
    begins_midway = len(block) == _BLOCK_BYTES and len(found) > 1
    return [line[:_WIDEST_LAST_LINE] for line in found[begins_midway:][-count:]]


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
    """Where the last lines start. Reads backwards, so the log's size does not matter."""
    size = _size(path)
    if not size or not count:
        return _Tail(size, 0)
    overlap = len(collapsing.REDRAWN_BELOW) - 1
    found, end = 0, size - 1  # a final line break starts no line
    line_end = size
    with path.open("rb", buffering=0) as log:
        while end > 0:
            if collapsed and size - end > _SEARCHED_BYTES + 1024 * found:
                return _Tail(max(end, line_end - _BLOCK_BYTES), found + 1, cut_short=True)
            start = max(0, end - _BLOCK_BYTES)
            block = os.pread(log.fileno(), end - start, start)
            if collapsed and b"\n" in block:
                block = block.replace(collapsing.REDRAWN_BELOW, b"\r" * len(collapsing.REDRAWN_BELOW))
            index, lowest = len(block), overlap if start else 0  # the next block judges a break this near the edge
            while (index := block.rfind(b"\n", lowest, index)) != -1:
                found, line_end = found + 1, start + index
                if found == count:
                    return _Tail(line_end + 1, found)
            end = start + lowest
    return _Tail(0, found + 1)
