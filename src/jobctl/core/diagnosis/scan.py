"""Finding the lines of a log that may be a cause, at the speed of a plain search."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import BinaryIO

from jobctl.core.diagnosis.causes import CAUSES

_CHUNK_BYTES = 1 << 18
_CONTEXT_BYTES = 1 << 15
_LINE_BYTES = 2000
_TRACEBACK = b"Traceback (most recent call last)"
_NANS = (b" nan", b"=nan", b"'nan")
_WORDS = (
    b"rror:",
    b"Error",
    b"Exception",
    b"error [",
    b"Xid",
    b"Watchdog",
    b"NCCL WARN",
    b"No space",
    b"handle for GPU",
    b"Duplicate GPU",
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
_HIGHEST_RANK = 99_999

_SIGNS = [(name, re.compile("|".join(cause.signs))) for name, cause in CAUSES.items() if cause.signs]
_OURS = re.compile(r"jobctl: error \[(\w+)\]: ")
_EXCEPTION = re.compile(r"(?:^|[\s\]:])([A-Za-z_][\w.]*(?:Error|Exception|Invalid)|Exception)(?:: |$)")
_AFTERMATH = re.compile(
    r"ChildFailedError|SignalException|BrokenPipeError|EOFError|ProcessExitedException|ProcessRaisedException"
    r"|DataLoader worker|CalledProcessError.*(torchrun|launch|srun|python)|^\s+(raise|except) "
)
_HARMLESS = re.compile(r"(?i:(?<!NCCL )warn)|\[W[\d ]|\bW\d* \d*:|\bINFO\b|\bDEBUG\b")
_RETRY = re.compile(r"[Rr]etrying|will retry|[Ff]alling back")
_SWALLOWED = re.compile(r"Exception ignored|Logging error|(?i:warn)|[Rr]etrying")
_RANK = re.compile(r"\[rank ?(\d+)\]|^\s*(\d+): |\btasks? (\d+)|\[Rank (\d+)\]|\[default(\d+)\]")
_NODE = re.compile(
    r"Node failure on (\S+)|failed on node ([^\s:]+)|srun: error: (\S+): task"
    r"|\b([\w.-]+):\d+:\d+ \[\d+\]| ON (\S+) CANC"
)
_TASKS_ON_NODE = re.compile(r"srun: error: (\S+): tasks? ([\d,-]+):")
_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")


@dataclass(frozen=True)
class Clue:
    """A line of a log that may be the cause."""

    cause: str
    position: int
    evidence: list[str]  # ends with the line itself
    rank: int | None
    node: str | None
    stated: str | None = None  # what jobctl itself wrote there


@dataclass
class Findings:
    """All that a scan has found in one log."""

    clues: list[Clue] = field(default_factory=list)
    nodes: dict[int, str] = field(default_factory=dict)  # of the ranks that srun names


def scan(log: BinaryIO) -> Findings:
    findings = Findings()
    seen_shapes: set[bytes] = set()
    context = b""  # the end of the chunk before
    position = 0
    chunk = _read_chunk(log)
    while chunk:
        following = _read_chunk(log)
        if not following:  # at the end, a line that was harmless earlier may be the fatal one
            _search(context, chunk, position, set(), findings)
        elif _is_alarming(chunk, context):
            _search(context, chunk, position, seen_shapes, findings)
        context = chunk[-_CONTEXT_BYTES:]
        position += len(chunk)
        chunk = following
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


def _search(context: bytes, chunk: bytes, position: int, seen_shapes: set[bytes], findings: Findings) -> None:
    """A line's shape is the line less its digits. One among `seen_shapes` can tell nothing new."""
    telling_shapes = {shape for shape in _new_shapes(chunk, seen_shapes) if _may_matter(_decode(shape[:_LINE_BYTES]))}
    if not telling_shapes:
        return
    text = context + chunk
    counts = Counter[bytes]()
    for start, end in _lines_with_words(text, len(context)):
        shape = _shape(text[start:end])
        if shape not in telling_shapes:
            continue
        counts[shape] += 1
        if counts[shape] <= _MOST_LINES_OF_A_SHAPE or shape.startswith(b"srun: "):
            _examine(text, start, end, position + start - len(context), findings)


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


def _may_matter(shape: str) -> bool:
    return bool(_cause_of(shape) or _OURS.search(shape) or "srun: error: " in shape)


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


def _decode(text: bytes) -> str:
    return _COLOUR.sub("", text.decode(errors="replace")).rstrip()


def _examine(text: bytes, start: int, end: int, position: int, findings: Findings) -> None:
    """Adds what one line tells to the findings."""
    line = _decode(text[start : min(end, start + _LINE_BYTES)])
    findings.nodes |= _nodes_by_rank(line)
    ours = _OURS.search(line)
    if ours and ours[1] in CAUSES:
        cause: str | None = ours[1]
    else:
        cause = _cause_of(line)
    if cause is None or sum(clue.cause == cause for clue in findings.clues) >= _MOST_CLUES_OF_A_CAUSE:
        return
    rank = _first_group(_RANK, line)
    frames: list[str] | None = []
    if _EXCEPTION.search(line):
        frames = _traceback_before(text[max(0, start - _CONTEXT_BYTES) : start], rank)
    if frames is None:
        return
    if cause == "user_code" and not frames and not ours:  # it only mentions an exception
        return
    stated = None
    if ours:
        stated = line[ours.end() :]
    rank_number = int(rank) if rank else None
    findings.clues.append(Clue(cause, position, [*frames, line], rank_number, _node_named_in(line), stated))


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


def _node_named_in(line: str) -> str | None:
    if " CANCELLED AT " in line:  # that line names a survivor
        return None
    return _first_group(_NODE, line)


def _cause_of(line: str) -> str | None:
    if _RETRY.search(line) or line.startswith("  sample "):  # the worker shows the data there
        return None
    for name, sign in _SIGNS:
        match = sign.search(line)
        if match is None:
            continue
        if _HARMLESS.search(line[: match.start()]):
            return None
        return name
    exception = _EXCEPTION.search(line)
    if exception and not _AFTERMATH.search(line) and not _HARMLESS.search(line[: exception.start()]):
        return "user_code"
    return None


def _traceback_before(before: bytes, rank: str | None) -> list[str] | None:
    """The innermost frame above an exception's line: empty if there is none, None if the program went on."""
    if b'File "' not in before and _TRACEBACK not in before:
        return []
    lines = [line for line in _decode(before).split("\n")[-400:] if _first_group(_RANK, line) == rank]
    frame: list[str] = []
    for index in reversed(range(len(lines))):
        line = lines[index]
        if not frame and re.search(r'File ".*", line \d+', line):
            frame = lines[index : index + 2]
        elif "Traceback (most recent call last)" in line:
            heading = " ".join(lines[max(0, index - 1) : index + 1])
            if _announces_swallowing(heading):
                return None
            return frame or [line]
        elif _EXCEPTION.search(line) and not re.search(r"(^|:) {3,}", line):
            break
    return frame


def _announces_swallowing(heading: str) -> bool:
    """An unrelated warning often stands just above a fatal traceback, so it must also lead into it."""
    above = heading.partition("Traceback")[0].rstrip()
    if "Exception ignored" in above or "Logging error" in above:
        return True
    leads_into_it = above.endswith(":") and not above.endswith("]:")
    return leads_into_it and _SWALLOWED.search(above) is not None


def _first_group(pattern: re.Pattern[str], line: str) -> str | None:
    """The text of whichever alternative matched."""
    match = pattern.search(line)
    if match is None:
        return None
    return next(group for group in match.groups() if group)
