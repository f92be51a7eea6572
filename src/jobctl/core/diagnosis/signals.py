"""How shells, launchers and srun report the end of a process, and what each signal suggests."""

import re
from typing import NamedTuple

from jobctl.core.diagnosis import lines


class Meaning(NamedTuple):
    cause: str
    name: str  # as strsignal gives it
    explanation: str
    advice: str


class Exit(NamedTuple):
    """A report that a process has ended badly."""

    signal: int | None  # None if it exited with a code
    line: str
    position: int


# By Linux's numbers, since a log may be read on a laptop that has others.
HANG_UP, INTERRUPT, ILLEGAL, ABORT, BUS, ARITHMETIC, KILL, SEGFAULT, TERMINATE = 1, 2, 4, 6, 7, 8, 9, 11, 15
MAY_FOLLOW_A_FAILURE = (ABORT, TERMINATE, INTERRUPT)
_NUMBERS = {"HUP": 1, "INT": 2, "ILL": 4, "ABRT": 6, "BUS": 7, "FPE": 8, "KILL": 9, "SEGV": 11, "TERM": 15}
_FIND_THE_LIBRARY = (
    "PYTHONFAULTHANDLER=1 shows in which library; install a version that was built for this torch and CUDA"
)
MEANINGS = {
    HANG_UP: Meaning(
        "killed",
        "Hangup",
        "its terminal or SSH connection closed",
        "run it with sbatch, or in tmux, or detach it with setsid or disown; nohup does not protect torchrun",
    ),
    INTERRUPT: Meaning("killed", "Interrupt", "someone pressed Ctrl-C", "if it had hung, its traceback shows where"),
    ILLEGAL: Meaning(
        "crashed",
        "Illegal instruction",
        "a library was compiled for another kind of CPU",
        "rebuild it on this kind of node (clear ~/.cache/torch_extensions too), or install a build for this CPU",
    ),
    ABORT: Meaning(
        "crashed",
        "Aborted",
        "native code gave up",
        f"its own message, if any, is further up, such as an NCCL timeout; otherwise {_FIND_THE_LIBRARY}",
    ),
    BUS: Meaning(
        "crashed",
        "Bus error",
        "most often, shared memory (/dev/shm) is too small",
        "enlarge /dev/shm (--shm-size or --ipc=host for a container), or use fewer data-loader workers; otherwise a "
        "memory-mapped file was changed, or its disk is full",
    ),
    ARITHMETIC: Meaning("crashed", "Floating point exception", "native code divided by zero", _FIND_THE_LIBRARY),
    KILL: Meaning(
        "killed",
        "Killed",
        "most often, the kernel does that when main memory runs out",
        "give the job more main memory (--mem), or use fewer data-loader workers, less offload or a smaller model; "
        "`sacct -j JOB -o State,MaxRSS,ReqMem` or dmesg can confirm it",
    ),
    SEGFAULT: Meaning(
        "crashed",
        "Segmentation fault",
        "native code crashed",
        f"{_FIND_THE_LIBRARY}; if it was a data-loader worker, run without workers and look for a damaged file",
    ),
    TERMINATE: Meaning(
        "killed",
        "Terminated",
        "something outside asked it to end",
        "look for a time limit, a cancellation, a rank that failed first on another node, or a guard that ends "
        "processes when main memory is low; `sacct -j JOB -o State%30,MaxRSS,ReqMem` shows what SLURM knows",
    ),
}

_NAME = "|".join(meaning.name for meaning in MEANINGS.values())
_BY_NUMBER = re.compile(
    r"(?:got|caught|received|by|with|on|due to|fatal|traceback ?:) +(?:signal|sigval) ?:? *(\d+)"
    r"|received (\d+) death signal|\bsignal (\d+) \(SIG",
    re.IGNORECASE,
)
_BY_SYMBOL = re.compile(r"(?:signal:?|Signals\.|with|by|[Rr]eceived) ?SIG([A-Z]+)\b|\bSIG(SEGV|BUS|ABRT|KILL(?=\(-9))")
_BY_NAME = re.compile(
    rf"(?:killed by signal: |tasks? [\d,-]+: |Fatal Python error: |line \d+: +\d+ |Signal: |zsh: )({_NAME})"
    rf"|^(?:\[\d+\][+-]? +(?:\d+ )?)?({_NAME})(?: \(core dumped\)|:? ?\d*$| {{2,}})"
    rf"|\b({_NAME}) *\(core dumped\)|\b(segmentation fault|bus error)\b"
    r"|\] ?(Killed|Terminated)$",  # after a progress bar
    re.IGNORECASE,
)
_BY_CODE = re.compile(
    r"(?:exit ?code|return ?code|exit status|exited with (?:code|status))s? *(?:of|is|[:=])? *[({]?(-?\d+)",
    re.IGNORECASE,
)
# srun and torchrun end the other ranks once one has failed, and then list them all.
_LISTS_EVERY_RANK = re.compile(r"srun: |exitcode +: |traceback +: ")
_GIVES_UP = re.compile(r"\*\*\* STEP \S+ .*CANCELLED AT|srun: Terminating |srun: Job step aborted")
_CLOSES_THE_OTHERS = re.compile(r"closing signal SIGTERM|forcefully exiting")
_BREAKS_OFF = re.compile(r"(signal|code) ?[:=]?$")  # where a terminal has wrapped it
_SHELL_OFFSET = 128  # a shell exits with this plus the signal that killed its command
_ACCESS_VIOLATION = (0xC0000005, 0xC0000005 - 2**32)  # Windows' segmentation fault
_BYTE = 256  # a launcher that exits with -9 is seen to exit with 247


def exit_in(line: str, following: list[str], position: int) -> Exit | None:
    if _CLOSES_THE_OTHERS.search(line) or lines.is_code(line) or lines.is_data(line):
        return None
    if _BREAKS_OFF.search(line):
        line = " ".join([line, *following[:1]])
    signal = _named_signal(line)
    if signal in MEANINGS:
        return Exit(signal, line, position)
    code = _BY_CODE.search(line)
    if code and int(code[1]) != 0:
        return Exit(_signal_in_code(int(code[1])), line, position)
    if _GIVES_UP.search(line) or "ChildFailedError" in line:
        return Exit(None, line, position)
    return None


def _named_signal(line: str) -> int | None:
    number = _BY_NUMBER.search(line)
    if number:
        return int(number[number.lastindex or 0])
    symbol = _BY_SYMBOL.search(line)
    if symbol:
        return _NUMBERS.get(symbol[1] or symbol[2])
    name = _BY_NAME.search(lines.without_prefix(line).strip())
    if name is None:
        return None
    said = name[name.lastindex or 0].lower()
    return next(number for number, meaning in MEANINGS.items() if meaning.name.lower() == said)


def _signal_in_code(code: int) -> int | None:
    if code == -HANG_UP:  # far more often a program's own exit(-1)
        return None
    if code in _ACCESS_VIOLATION:
        return SEGFAULT
    for signal in (-code, code - _SHELL_OFFSET):
        if signal in MEANINGS:
            return signal
    if _BYTE - code in (BUS, KILL, SEGFAULT):
        return _BYTE - code
    return None


def first_fatal(exits: list[Exit]) -> Exit | None:
    """The first signal that was not sent because another process had failed. `exits` are in the log's order."""
    terminated = None
    has_failure_before = False
    for report in exits:
        if report.signal is None:
            has_failure_before = True
        elif report.signal == TERMINATE:
            terminated = terminated or _unless_part_of_teardown(report, exits)
        elif report.signal != KILL or not (has_failure_before and _is_among_others(report, exits)):
            return report
    return terminated


def _is_among_others(report: Exit, exits: list[Exit]) -> bool:
    """Whether it is one of a list of ranks, in which an exit that came by itself is known too."""
    if not _LISTS_EVERY_RANK.search(report.line):
        return False
    return any(other.signal is None and "ChildFailedError" not in other.line for other in exits)


def _unless_part_of_teardown(report: Exit, exits: list[Exit]) -> Exit | None:
    if _is_among_others(report, exits):
        return None
    return report


def summary(signal: int) -> str:
    meaning = MEANINGS[signal]
    return f"a process was killed by signal {signal} ({meaning.name}): {meaning.explanation}"
