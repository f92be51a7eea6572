"""Finding the lines of a log that may be a cause, at the speed of a plain search."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import BinaryIO

from jobctl.core.diagnosis import lines, signals
from jobctl.core.diagnosis.clues import Clue, Trust, clue_in
from jobctl.core.diagnosis.signals import Exit

_CHUNK_BYTES = 1 << 18
_CONTEXT_BYTES = 1 << 15
_LINE_BYTES = 2000
_FOLLOWING_BYTES = 4000
_LAST_LINES = 40  # which are read whether or not they hold one of the words
_TRACEBACK = lines.TRACEBACK.encode()
_NANS = (b" nan", b"=nan", b"'nan")
_WORDS = (
    b"rror:",
    b"Error",
    b"ERROR",
    b"Exception",
    b"error [",
    b"error while",
    b"Assertion",
    b"what():",
    b"Xid",
    b"Watchdog",
    b"NCCL WARN",
    b"No space",
    b"handle for GPU",
    b"Duplicate GPU",
    b"exitcode",
    b"Killed",
    b"core dumped",
    b"aught signal",
)
# Who says "error:" of a failure, unlike a metric's name. The first byte is a far quicker search, where it is absent.
_SPEAKERS = (
    (b"E", b"Error:"),
    (b":", b": error:"),
    (b"]", b"] error:"),
    (b"C", b"CUDA error:"),
    (b"H", b"HIP error:"),
    (b"C", b"NCCL error"),
    (b"J", b"JSON parse error"),
    (b"N", b"error: No "),
    (b"D", b"error: Disk quota"),
)
_MOST_SHAPES = 50_000
_MOST_LINES_OF_A_SHAPE = 3  # that are examined in one chunk
_MOST_CLUES_OF_A_CAUSE = 20
_MOST_EXITS = 200
_HIGHEST_RANK = 99_999

_TASKS_ON_NODE = re.compile(r"srun: error: (\S+): tasks? ([\d,-]+):")


@dataclass
class Findings:
    """All that a scan has found in one log, in the log's order."""

    clues: list[Clue] = field(default_factory=list)
    exits: list[Exit] = field(default_factory=list)
    nodes: dict[int, str] = field(default_factory=dict)  # of the ranks that srun names


def scan(log: BinaryIO) -> Findings:
    findings = Findings()
    seen_shapes: set[bytes] = set()
    context = b""  # the end of the chunk before
    position = 0
    chunk = _read_chunk(log)
    while chunk:
        following = _read_chunk(log)
        if not following:
            _search_end(context, chunk, position, findings)
        elif _is_alarming(chunk, context):
            spans = _telling_lines(context, chunk, seen_shapes)
            if spans:
                text = context + chunk + following[:_FOLLOWING_BYTES]
                for span in spans:
                    _examine(text, span, position - len(context), findings)
        context = chunk[-_CONTEXT_BYTES:]
        position += len(chunk)
        chunk = following
    findings.clues.sort(key=lambda clue: clue.position)
    findings.exits.sort(key=lambda report: report.position)
    return findings


def _read_chunk(log: BinaryIO) -> bytes:
    return (log.read(_CHUNK_BYTES) + log.readline(_LINE_BYTES)).replace(b"\r", b"\n")


def _is_alarming(chunk: bytes, context: bytes) -> bool:
    """Every failure prints one of these near its cause. Each short word costs most of a second per gigabyte."""
    if _TRACEBACK in context or (b"T" in chunk and _TRACEBACK in chunk):
        return True
    if b"rror:" in chunk and any(letter in chunk and word in chunk for letter, word in _SPEAKERS):
        return True
    if b"nan" in chunk and any(word in chunk for word in _NANS):
        return True
    return b"X" in chunk and b"NVRM: Xid" in chunk


def _search_end(context: bytes, chunk: bytes, position: int, findings: Findings) -> None:
    """At the end, a line that was harmless earlier may be the fatal one, and a fatal one need not look like it."""
    text = context + chunk
    last_spans = _last_lines(text)
    for span in sorted({*_telling_lines(context, chunk, set()), *last_spans}):
        _examine(text, span, position - len(context), findings, is_at_end=span in last_spans)


def _last_lines(text: bytes) -> list[tuple[int, int]]:
    spans: list[tuple[int, int]] = []
    end = len(text)
    while end > 0 and len(spans) < _LAST_LINES:
        start = text.rfind(b"\n", 0, end) + 1
        if start < end:
            spans.append((start, end))
        end = start - 1
    return spans


def _telling_lines(context: bytes, chunk: bytes, seen_shapes: set[bytes]) -> list[tuple[int, int]]:
    """Where the chunk's lines that are worth reading start and end, counted from the start of the context.

    A line's shape is the line less its digits. One among `seen_shapes` can tell nothing new.
    """
    shapes = _new_shapes(chunk, seen_shapes)
    if not shapes:
        return []
    text = context + chunk
    counts = Counter[bytes]()
    spans = []
    for start, end in _lines_with_words(text, len(context)):
        shape = _shape(text[start:end])
        if shape not in shapes:
            continue
        counts[shape] += 1
        if counts[shape] <= _MOST_LINES_OF_A_SHAPE or shape.startswith(b"srun: "):
            spans.append((start, end))
    return spans


def _new_shapes(chunk: bytes, seen_shapes: set[bytes]) -> set[bytes]:
    """The chunk's shapes that hold one of the words and were not seen before. They are added to `seen_shapes`."""
    all_shapes = set(_without_repeats(_shape(chunk)).split(b"\n"))
    unseen = b"\n".join(all_shapes - seen_shapes)
    shapes = {unseen[start:end] for start, end in _lines_with_words(unseen, 0)}
    if len(seen_shapes) < _MOST_SHAPES:
        seen_shapes.update(shape for shape in shapes if len(shape) < 400)
    return shapes


def _shape(text: bytes) -> bytes:
    return text.translate(None, b"0123456789")


def _without_repeats(shapes: bytes) -> bytes:
    """A flood repeats one cycle of lines. Comparing bytes costs far less than splitting them all."""
    period = shapes.find(shapes[:_LINE_BYTES], 1)
    if period > 0 and shapes[period - 1 : period] == b"\n" and shapes.startswith(memoryview(shapes)[period:]):
        return shapes[:period]
    return shapes


def _lines_with_words(text: bytes, begin: int) -> list[tuple[int, int]]:
    """The start and end of each line after `begin` that holds one of the words."""
    spans = set()
    for word in (*_WORDS, *_NANS):
        place = text.find(word, begin)
        while place != -1:
            start = text.rfind(b"\n", 0, place) + 1
            end = text.find(b"\n", place)
            if end == -1:
                end = len(text)
            spans.add((start, end))
            place = text.find(word, end)
    return sorted(spans)


def _examine(text: bytes, span: tuple[int, int], offset: int, findings: Findings, *, is_at_end: bool = False) -> None:
    """Adds what one line tells to the findings. `offset` is the place of `text` in the log."""
    start, end = span
    line = lines.decode(text[start : min(end, start + _LINE_BYTES)])
    findings.nodes |= _nodes_by_rank(line)
    following = lines.decode(text[end + 1 : end + _FOLLOWING_BYTES]).split("\n")

    report = signals.exit_in(line, following, offset + start)
    if report and (is_at_end or len(findings.exits) < _MOST_EXITS):
        findings.exits.append(report)

    clue = clue_in(line, text[max(0, start - _CONTEXT_BYTES) : start], following, offset + start)
    if clue is None or (clue.trust is not Trust.SURE and not is_at_end):
        return
    alike = [other for other in findings.clues if other.cause == clue.cause and other.is_vague == clue.is_vague]
    if is_at_end or len(alike) < _MOST_CLUES_OF_A_CAUSE:
        findings.clues.append(clue)


def _nodes_by_rank(line: str) -> dict[int, str]:
    """Empty unless srun says in this line which tasks a node had."""
    match = _TASKS_ON_NODE.search(line)
    if match is None:
        return {}
    node, spans = match.groups()
    nodes = {}
    for first, last in re.findall(r"(\d+)(?:-(\d+))?", spans):
        for rank in range(int(first), min(int(last or first), _HIGHEST_RANK) + 1):
            nodes[rank] = node
    return nodes
