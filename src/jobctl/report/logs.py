"""Reading a run's logs across its attempts."""

import codecs
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from jobctl.runs import attempts, evaluations, files, jobs
from jobctl.runs.run import Run

_BLOCK_BYTES = 1 << 16


@dataclass(frozen=True)
class LogText:
    text: str
    from_supervisor: bool = False  # a remark on the output, not part of it


@dataclass(frozen=True)
class Selection:
    rank: int = 0
    eval_step: int | None = None
    job: bool = False  # the batch script's own output


class Reader:
    """Each `read` gives what is new since the last."""

    def __init__(self, run: Run, selection: Selection, last_lines: int | None) -> None:
        self._run, self._selection = run, selection
        self._offsets: dict[Path, int] = {}
        self._decoders: dict[Path, codecs.IncrementalDecoder] = {}
        if last_lines is not None:
            self._skip_to_last(last_lines)

    def read(self) -> Iterator[LogText]:
        for output, remarks in self._logs():
            if remarks and remarks not in self._offsets:  # its first line says which attempt this is
                yield from self._read_new(remarks, from_supervisor=True, one_line=True)
            yield from self._read_new(output, from_supervisor=False)
            if remarks:
                yield from self._read_new(remarks, from_supervisor=True)

    def _logs(self) -> list[tuple[Path, Path | None]]:
        run, step = self._run, self._selection.eval_step
        if self._selection.job:
            return [(jobs.log_path(run, job.key), None) for job in jobs.read_all(run) if job.submission.step == step]
        if step is None:
            folders = [run.attempt_dir(number) for number in files.numbers_in(run.dir / "attempts")]
        else:
            key = evaluations.read(run, step).job_key
            folders = [evaluations.job_dir(run, step, key)] if key else []
        return [
            (attempts.rank_log(folder, self._selection.rank), folder / attempts.SUPERVISOR_LOG) for folder in folders
        ]

    def _read_new(self, path: Path, *, from_supervisor: bool, one_line: bool = False) -> Iterator[LogText]:
        offset = self._offsets.get(path, 0)
        if _size(path) <= offset:
            return
        decoder = self._decoders.setdefault(path, codecs.getincrementaldecoder("utf-8")("replace"))
        with path.open("rb") as log:
            log.seek(offset)
            while block := log.readline() if one_line else log.read(_BLOCK_BYTES):
                self._offsets[path] = log.tell()
                yield LogText(decoder.decode(block), from_supervisor)
                if one_line:
                    return

    def _skip_to_last(self, count: int) -> None:
        for index, (output, remarks) in enumerate(reversed(self._logs())):
            if count == 0 and remarks and index:
                self._offsets[remarks] = _size(remarks)
            self._offsets[output], found = _start_of_last_lines(output, count)
            count -= found


def _size(path: Path) -> int:
    try:
        return os.path.getsize(path)
    except FileNotFoundError:
        return 0


def _start_of_last_lines(path: Path, count: int) -> tuple[int, int]:
    """The offset, and how many lines follow it. Reads backwards, so the log's size does not matter."""
    size = _size(path)
    if not size or not count:
        return size, 0
    found, end = 0, size - 1  # a final line break starts no line
    with path.open("rb") as log:
        while end > 0:
            start = log.seek(max(0, end - _BLOCK_BYTES))
            block = log.read(end - start)
            index = len(block)
            while (index := block.rfind(b"\n", 0, index)) != -1:
                found += 1
                if found == count:
                    return start + index + 1, found
            end = start
    return 0, found + 1
