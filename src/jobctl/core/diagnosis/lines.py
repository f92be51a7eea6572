"""Reading single lines of a log: who wrote one, whether it reports an error, and which lines belong to it."""

import re

_EXCEPTION = re.compile(r"(?:^|[\s\]:])([A-Za-z_][\w.]*(?:Error|Exception|Invalid)|Exception)(?: ?: |:?$)")
# Who else reports an error: SLURM, compilers, loggers, NCCL, CUDA's asserts, C++ and the kernel.
_REPORT = re.compile(
    r"Error\b|Exception\b|\berror(:| \[| while)|\bERROR\b|\bfatal: |NCCL error|\b(NCCL|\.(h|cc):\d+) WARN\b"
    r"|Assertion\b|what\(\):|NVRM: Xid|Watchdog|handle for GPU|Duplicate GPU|No space left|[ =']nan\b"
)
_WARNING = re.compile(r"(?i:warn)|\[W[\d ]|\bW\d* (\d*:|tensorflow)|\bINFO\b|\bDEBUG\b")
_RETRY = re.compile(r"[Rr]etrying|will retry|[Ff]alling back")
_SWALLOWED = re.compile(r"Exception ignored|Logging error|(?i:warn)|[Rr]etrying")
_RANK = re.compile(r"\[rank ?(\d+)\]|^\s*(\d+): |\btasks? (\d+)|\[Rank (\d+)\]|\[default(\d+)\]")
_PREFIX = re.compile(r"^(\s*\d+: |\[[a-z]+ ?\d+(\|\d+)?\]: ?)+")
_FRAME = re.compile(r'File ".*", line \d+')
_CODE = re.compile(r"\s*(raise|except|assert) ")
_QUOTED_CODE = re.compile(r"\s*│|-+> *\d+ |\s+\d+ {2,}\S")  # as rich and notebooks show it, with the lines around it
_RAISED = re.compile(r"[a-z](Error|Exception): \S")
_DATA = re.compile(r"""\s*\[?\{?["']\w+["']: ?["'\[]""")
_NEW_RECORD = re.compile(
    r"""\s*(Traceback|File "|During handling|The above exception|[\w.]+(Error|Exception):|\[?\d+[-/:]\d+[-/:]\d"""
    r"|\[?[IWE]\d{4} |\{|\d+%\||(srun|sbatch|slurmstepd|jobctl)\b"
    r"|error: \*\*\*|\S*sh: |\S+: line \d+: |\S+Warning: |.*NCCL (INFO|WARN))"
)
_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_MOST_CONTINUATIONS = 6
TRACEBACK = "Traceback (most recent call last)"


def decode(text: bytes) -> str:
    return _COLOUR.sub("", text.decode(errors="replace")).rstrip()


def rank_of(line: str) -> int | None:
    rank = first_group(_RANK, line)
    if rank is None:
        return None
    return int(rank)


def without_prefix(line: str) -> str:
    """The line less the rank that srun or torch has put before it."""
    return _PREFIX.sub("", line)


def names_exception(line: str) -> bool:
    return _EXCEPTION.search(line) is not None


def starts_with_exception(line: str) -> bool:
    return _EXCEPTION.match(without_prefix(line).strip()) is not None


def reports_error(line: str) -> bool:
    return bool(_REPORT.search(line) or _EXCEPTION.search(line))


def is_warning(line: str) -> bool:
    """A warning may quote an error, and an error may go on to mention a warning."""
    report = _REPORT.search(line)
    if report is None:
        return _WARNING.search(line) is not None
    return _WARNING.search(line, 0, report.start()) is not None


def is_retried(line: str) -> bool:
    return _RETRY.search(line) is not None


def is_data(line: str) -> bool:
    return _DATA.match(without_prefix(line)) is not None


def is_code(line: str) -> bool:
    """Whether it is part of a traceback's stack. Another rank's error may have been written into such a line."""
    text = without_prefix(line)
    if _QUOTED_CODE.match(text):
        return True
    return bool(_CODE.match(text) or _FRAME.search(text)) and not _RAISED.search(text)


def continuation(line: str, following: list[str]) -> list[str]:
    """The later lines of a message that has several, or that a terminal has wrapped. Other ranks' are left out."""
    rank = _rank_in_prefix(line)
    writer = rank
    rest: list[str] = []
    for later in following:
        if _PREFIX.match(later):  # a wrapped line has no prefix, and belongs to the line above
            writer = _rank_in_prefix(later)
        text = without_prefix(later)
        if writer != rank or not text.strip():
            continue
        if _NEW_RECORD.match(text) or len(rest) == _MOST_CONTINUATIONS:
            break
        rest.append(later)
    return rest


def _rank_in_prefix(line: str) -> str | None:
    prefix = _PREFIX.match(line)
    if prefix is None:
        return None
    return prefix[0].strip()


def traceback_before(before: bytes, rank: int | None) -> list[str] | None:
    """The innermost frame above an exception's line: empty if there is none, None if the program went on."""
    if b'File "' not in before and TRACEBACK.encode() not in before:
        return []
    lines = [line for line in decode(before).split("\n")[-400:] if rank_of(line) == rank]
    frame: list[str] = []
    for index in reversed(range(len(lines))):
        line = lines[index]
        if not frame and _FRAME.search(line):
            frame = lines[index : index + 2]
        elif TRACEBACK in line:
            heading = " ".join(lines[max(0, index - 1) : index + 1])
            if _announces_swallowing(heading):
                return None
            return frame or [line]
        elif names_exception(line) and not re.search(r"(^|:) {3,}", line):
            break
    return frame


def _announces_swallowing(heading: str) -> bool:
    """An unrelated warning often stands just above a fatal traceback, so it must also lead into it."""
    above = heading.partition("Traceback")[0].rstrip()
    if "Exception ignored" in above or "Logging error" in above:
        return True
    leads_into_it = above.endswith(":") and not above.endswith("]:")
    return leads_into_it and _SWALLOWED.search(above) is not None


def first_group(pattern: re.Pattern[str], line: str) -> str | None:
    """The text of whichever alternative matched."""
    match = pattern.search(line)
    if match is None:
        return None
    return next(group for group in match.groups() if group)
