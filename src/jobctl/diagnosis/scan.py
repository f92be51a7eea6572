"""Finding the lines of a log that may be a cause, at the speed of a plain search."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import BinaryIO

from jobctl.diagnosis.causes import CAUSES

_CHUNK_BYTES = 1 << 20
_CONTEXT_BYTES = 1 << 16
_LINE_BYTES = 2000
# Every failure prints one of the first words near its cause. Only such parts are searched for the rest.
_ALARMS = (b"rror", b"xception", b"nan", b"Xid", b"Watchdog")
_WORDS = (*_ALARMS, b"DUE TO", b"NCCL WARN", b"No space", b"uota ex", b"GPU", b"oom", b"ERROR", b"imed out")
_CROWDED = 200  # lines in a chunk, past which it pays to drop the repeats first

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
_NODE = re.compile(r"Node failure on (\S+)|srun: error: (\S+): task|\b([\w.-]+):\d+:\d+ \[\d+\]| ON (\S+) CANC")
_TASKS_ON_NODE = re.compile(r"srun: error: (\S+): tasks? ([\d,-]+):")
_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")


@dataclass(frozen=True)
class Clue:
    cause: str
    position: int
    evidence: list[str]  # ends with the line itself
    rank: int | None
    node: str | None
    stated: str | None = None  # what jobctl itself wrote there


@dataclass
class Findings:
    clues: list[Clue] = field(default_factory=list)
    nodes: dict[int, str] = field(default_factory=dict)  # of the ranks that srun names


def scan(log: BinaryIO) -> Findings:
    findings = Findings()
    seen: set[bytes] = set()
    context, position = b"", 0
    chunk = _read_chunk(log)
    while chunk:
        following = _read_chunk(log)
        if not following or any(word in chunk for word in _ALARMS):
            text = context + chunk
            for start, end in _suspect_lines(text, len(context), seen):
                _examine(text, start, end, position + start - len(context), findings)
        context, position, chunk = chunk[-_CONTEXT_BYTES:], position + len(chunk), following
    return findings


def _read_chunk(log: BinaryIO) -> bytes:
    return (log.read(_CHUNK_BYTES) + log.readline(_LINE_BYTES)).replace(b"\r", b"\n")


def _shape(text: bytes) -> bytes:
    return text.translate(None, b"0123456789")


def _suspect_lines(text: bytes, begin: int, seen: set[bytes]) -> Iterator[tuple[int, int]]:
    """Lines with one of the words. Of those that differ only in their numbers, a flood gives the first."""
    spans = _spans(text, begin, _CROWDED)
    if spans is not None:
        yield from spans
        return
    shapes = set(_shape(text[begin:]).split(b"\n")) - seen
    fresh = b"\n".join(shapes)
    wanted = {fresh[start:end] for start, end in _spans(fresh, 0, None) or []}
    if len(seen) < 50_000:
        seen.update(shape for shape in wanted if len(shape) < 400)
    wanted = {shape for shape in wanted if _may_matter(shape)}
    for start, end in (_spans(text, begin, None) or []) if wanted else []:
        if (shape := _shape(text[start:end])) in wanted:
            wanted.remove(shape)
            yield start, end


def _may_matter(line: bytes) -> bool:
    text = line[:_LINE_BYTES].decode(errors="replace")
    return bool(_EXCEPTION.search(text) or _OURS.search(text) or any(sign.search(text) for _, sign in _SIGNS))


def _spans(text: bytes, begin: int, limit: int | None) -> list[tuple[int, int]] | None:
    """None if there are more than `limit`."""
    spans = set()
    for word in _WORDS:
        found = text.find(word, begin)
        while found != -1:
            end = text.find(b"\n", found)
            end = len(text) if end == -1 else end
            spans.add((text.rfind(b"\n", 0, found) + 1, end))
            if limit and len(spans) > limit:
                return None
            found = text.find(word, end)
    return sorted(spans)


def _decode(text: bytes) -> str:
    return _COLOUR.sub("", text.decode(errors="replace")).rstrip()


def _examine(text: bytes, start: int, end: int, position: int, findings: Findings) -> None:
    line = _decode(text[start : min(end, start + _LINE_BYTES)])
    if tasks := _TASKS_ON_NODE.search(line):
        for first, last in re.findall(r"(\d+)(?:-(\d+))?", tasks[2]):
            findings.nodes |= dict.fromkeys(range(int(first), min(int(last or first), 99_999) + 1), tasks[1])
    ours = _OURS.search(line)
    cause = ours[1] if ours and ours[1] in CAUSES else _cause_of(line)
    if cause is None or sum(clue.cause == cause for clue in findings.clues) >= 20:
        return
    rank = _first_group(_RANK, line)
    frames = _traceback_before(text[max(0, start - _CONTEXT_BYTES) : start], rank) if _EXCEPTION.search(line) else []
    if frames is None or (cause == "user_code" and not frames and not ours):
        return
    node = None if " CANCELLED AT " in line else _first_group(_NODE, line)  # that line names a survivor
    stated = line[ours.end() :] if ours else None
    findings.clues.append(Clue(cause, position, [*frames, line], int(rank) if rank else None, node, stated))


def _cause_of(line: str) -> str | None:
    if _RETRY.search(line):
        return None
    for name, sign in _SIGNS:
        if found := sign.search(line):
            return None if _HARMLESS.search(line[: found.start()]) else name
    exception = _EXCEPTION.search(line)
    if exception and not _AFTERMATH.search(line) and not _HARMLESS.search(line[: exception.start()]):
        return "user_code"
    return None


def _traceback_before(before: bytes, rank: str | None) -> list[str] | None:
    """The innermost frame above an exception's line: empty if there is none, None if the program went on."""
    lines = [line for line in _decode(before).split("\n")[-400:] if _first_group(_RANK, line) == rank]
    frame: list[str] = []
    for index in range(len(lines) - 1, -1, -1):
        line = lines[index]
        if not frame and re.search(r'File ".*", line \d+', line):
            frame = lines[index : index + 2]
        elif "Traceback (most recent call last)" in line:
            heading = " ".join(lines[max(0, index - 1) : index + 1])
            return None if _announces_swallowing(heading) else frame or [line]
        elif _EXCEPTION.search(line) and not re.search(r"(^|:) {3,}", line):
            break
    return frame


def _announces_swallowing(heading: str) -> bool:
    """An unrelated warning often stands just above a fatal traceback, so it must also lead into it."""
    above = heading.partition("Traceback")[0].rstrip()
    return (
        "Exception ignored" in above
        or "Logging error" in above
        or (above.endswith(":") and not above.endswith("]:") and bool(_SWALLOWED.search(above)))
    )


def _first_group(pattern: re.Pattern[str], line: str) -> str | None:
    found = pattern.search(line)
    return next(filter(None, found.groups())) if found else None
