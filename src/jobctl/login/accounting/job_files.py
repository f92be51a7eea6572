"""The batch script and the logs of a job that any tool may have submitted."""

import os
import re
import stat
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from jobctl.core.backends.history import PastAllocation
from jobctl.core.debug_log import passing_over
from jobctl.core.errors import InputError
from jobctl.login.config import sbatch_lines
from jobctl.login.config.document import Origin

NOT_FOUND = "not_found"
UNREADABLE = "unreadable"
OVERWRITTEN = "overwritten"

_SYMBOL = re.compile(r"%(\d{0,2})([%AabJjNnstux])")
_LOG_FOLDER = re.compile(r"(?i).*(log|slurm|out).*")
_LOG_NAME = re.compile(r".*\.(out|err|log|txt|stdout|stderr|[oe]\d+)")
_MOST_LOG_FOLDERS = 20
_NO_ARRAY_TASK = "4294967294"
_CLOCK_SKEW_S = 300
_LAST_WRITE_S = 2  # after a job's end. A later write to a file of a fixed name may be the next job's
_NOWHERE = Origin("sbatch", Path())


class SbatchCall(NamedTuple):
    """The command line that submitted a job."""

    options: dict[str, str | None]
    script: str | None = None  # as an absolute path
    has_arguments: bool = False


@dataclass
class Logs:
    paths: list[str] = field(default_factory=list)  # stderr first
    problem: str | None = None  # why there are none


def sbatch_call(allocation: PastAllocation) -> SbatchCall | None:
    """None for a job of srun or salloc, which print to a terminal."""
    program, *words = allocation.command.split() or ["sbatch"]
    if os.path.basename(program) in ("srun", "salloc"):
        return None
    options: dict[str, str | None] = {}
    try:
        # SLURM stores the line without its quotes, so whatever follows --wrap may belong to it.
        while words and words[0].startswith("-") and "wrap" not in options:
            directive = sbatch_lines.take_option(words, _NOWHERE)
            options[directive.name] = directive.value
    except InputError:
        return SbatchCall(options)
    if not words or "wrap" in options:
        return SbatchCall(options)
    return SbatchCall(options, os.path.join(allocation.workdir, words[0]), has_arguments=len(words) > 1)


class LogFinder:
    """It reads each script, and lists each folder, only once."""

    def __init__(self) -> None:
        self._options_by_script: dict[str, dict[str, str | None]] = {}
        self._logs_by_folder: dict[str, dict[str, list[str]]] = {}  # and then by a number in their name

    def logs_of(self, allocation: PastAllocation) -> Logs:
        call = sbatch_call(allocation)
        if call is None:
            return Logs(problem=NOT_FOUND)
        logs = Logs(problem=NOT_FOUND)
        for pattern in self._patterns(allocation, call):
            path = os.path.join(allocation.workdir, _expanded(pattern, allocation))
            _add(logs, path, allocation, is_its_own=_names_one_job(pattern, allocation))
        if logs.problem == NOT_FOUND:
            for path in self._named_after(allocation, call):
                _add(logs, path, allocation, is_its_own=False, is_guess=True)
        return logs

    def _patterns(self, allocation: PastAllocation, call: SbatchCall) -> list[str]:
        stdout: str | None = allocation.stdout
        stderr: str | None = allocation.stderr
        if not stdout:
            options = self._options_in(call.script) | call.options
            stdout = options.get("output")
            stderr = options.get("error")
        if not stdout:
            stdout = "slurm-%A_%a.out" if _is_array_task(allocation) else "slurm-%j.out"
        if stderr and stderr != stdout:
            return [stderr, stdout]
        return [stdout]

    def _options_in(self, script: str | None) -> dict[str, str | None]:
        if script is None:
            return {}
        if script not in self._options_by_script:
            self._options_by_script[script] = {}
            with passing_over(OSError, InputError):
                if os.path.isfile(script):
                    directives = sbatch_lines.read(Path(script), [])
                    self._options_by_script[script] = {each.name: each.value for each in directives}
        return self._options_by_script[script]

    def _named_after(self, allocation: PastAllocation, call: SbatchCall) -> list[str]:
        """The logs nearby that have the job's id in their name, in case its script has changed or is gone."""
        folders = [allocation.workdir]
        if call.script:
            folders.append(os.path.dirname(call.script))
        paths = []
        for folder in dict.fromkeys(folders):
            if folder not in self._logs_by_folder:
                self._logs_by_folder[folder] = _logs_by_number(folder)
            paths += self._logs_by_folder[folder].get(allocation.job_id, [])
            is_also_the_arrays_id = allocation.job_id.startswith(f"{allocation.raw_id}_")
            if not is_also_the_arrays_id:
                paths += self._logs_by_folder[folder].get(allocation.raw_id, [])
        return sorted(set(paths))


def _add(logs: Logs, path: str, allocation: PastAllocation, *, is_its_own: bool, is_guess: bool = False) -> None:
    """Adds the file if this allocation was the last to write it, or else notes what is wrong with it."""
    problem = _problem_with(path, allocation, is_its_own)
    if problem is None:
        logs.paths.append(path)
        logs.problem = None
    elif logs.problem == NOT_FOUND and not is_guess:
        logs.problem = problem


def _problem_with(path: str, allocation: PastAllocation, is_its_own: bool) -> str | None:
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return NOT_FOUND
    except OSError:
        return UNREADABLE
    if not stat.S_ISREG(status.st_mode) or status.st_mtime < allocation.started_at - _CLOCK_SKEW_S:
        return NOT_FOUND
    if not is_its_own and status.st_mtime > allocation.held_until + _LAST_WRITE_S:
        return OVERWRITTEN
    if not os.access(path, os.R_OK):
        return UNREADABLE
    return None


def _is_array_task(allocation: PastAllocation) -> bool:
    return "_" in allocation.job_id


def _names_one_job(pattern: str, allocation: PastAllocation) -> bool:
    symbols = {symbol for _, symbol in _SYMBOL.findall(pattern)}
    if symbols & {"j", "J"}:
        return True
    return "A" in symbols and ("a" in symbols or not _is_array_task(allocation))


def _expanded(pattern: str, allocation: PastAllocation) -> str:
    """A file's name, by sbatch's rules."""
    if "\\" in pattern:
        return pattern.replace("\\", "")
    array_id, _, task = allocation.job_id.partition("_")
    if not task:
        array_id = allocation.raw_id
        task = _NO_ARRAY_TASK
    numbers = {"A": array_id, "a": task, "b": task[-1], "j": allocation.raw_id, "J": allocation.raw_id}
    numbers |= {"n": "0", "t": "0"}
    first_node = re.sub(r"\[(\d+)[^\]]*\]", r"\1", allocation.nodes).partition(",")[0]
    texts = {"%": "%", "N": first_node, "s": "batch", "u": allocation.user, "x": allocation.name}

    def value_of(match: re.Match[str]) -> str:
        width, symbol = match.groups()
        if symbol in texts:
            return texts[symbol]
        return numbers[symbol].zfill(min(int(width or 0), 10))

    return _SYMBOL.sub(value_of, pattern)


def _logs_by_number(folder: str) -> dict[str, list[str]]:
    """The logs in a folder and in its folders for logs, by each number such as 25, and each pair such as 25_1."""
    names = _names_in(folder)
    paths = [os.path.join(folder, name) for name in names]
    inner = [path for path in paths if _LOG_FOLDER.fullmatch(os.path.basename(path)) and not _LOG_NAME.fullmatch(path)]
    for inner_folder in inner[:_MOST_LOG_FOLDERS]:
        paths += [os.path.join(inner_folder, name) for name in _names_in(inner_folder)]
    by_number: dict[str, list[str]] = {}
    for path in filter(_LOG_NAME.fullmatch, paths):
        name = os.path.basename(path)
        for number in {*re.findall(r"(?<!\d)(?<!\d_)\d+", name), *re.findall(r"\d+_\d+", name)}:
            by_number.setdefault(number, []).append(path)
    return by_number


def _names_in(folder: str) -> list[str]:
    with passing_over(OSError):
        return sorted(os.listdir(folder))
    return []
