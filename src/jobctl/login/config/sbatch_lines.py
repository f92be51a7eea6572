"""A batch script's #SBATCH lines, read as sbatch reads them."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

from jobctl.core.errors import InputError, Problem
from jobctl.core.limits import LARGEST_SETTINGS_BYTES
from jobctl.login.config.document import Origin, label

_SUFFIXES = (".sbatch", ".slurm", ".sh", ".bash", ".sl", ".slrm", ".job", ".batch", ".sub", ".py")
_OF_EXPERIMENTS = (".yaml", ".yml", ".json")
# sbatch's options, up to SLURM 24.11.
_WITH_VALUE = """
    account acctg-freq array batch bb bbf begin chdir cluster-constraint clusters comment constraint container
    container-id core-spec cores-per-socket cpu-freq cpus-per-gpu cpus-per-task deadline delay-boot dependency
    distribution error exclude export export-file extra extra-node-info gid gpu-bind gpu-freq gpus gpus-per-node
    gpus-per-socket gpus-per-task gres gres-flags hint input job-name licenses mail-type mail-user mcs-label mem
    mem-bind mem-per-cpu mem-per-gpu mincpus network nodefile nodelist nodes ntasks ntasks-per-core ntasks-per-gpu
    ntasks-per-node ntasks-per-socket open-mode output partition power prefer priority profile qos reservation segment
    signal sockets-per-node switches thread-spec threads-per-core time time-min tmp tres-bind tres-per-task uid
    wait-all-nodes wckey wrap kill-on-invalid-dep
""".split()  # noqa: SIM905
# A value, if there is one, follows an "=".
_WITHOUT_VALUE = """
    contiguous exclusive get-user-env hold ignore-pbs nice no-kill no-requeue oom-kill-step overcommit oversubscribe
    parsable propagate quiet reboot requeue resv-ports spread-job stepmgr test-only use-min-nodes verbose wait
""".split()  # noqa: SIM905
KNOWN = (*_WITH_VALUE, *_WITHOUT_VALUE)
_OTHER_NAMES = {"tasks-per-node": "ntasks-per-node", "cluster": "clusters"}
_SHORT = {
    "A": "account", "a": "array", "B": "extra-node-info", "b": "begin", "C": "constraint", "c": "cpus-per-task",
    "D": "chdir", "d": "dependency", "e": "error", "F": "nodefile", "G": "gpus", "H": "hold", "i": "input",
    "J": "job-name", "k": "no-kill", "L": "licenses", "M": "clusters", "m": "distribution", "N": "nodes",
    "n": "ntasks", "O": "overcommit", "o": "output", "p": "partition", "Q": "quiet", "q": "qos", "S": "core-spec",
    "s": "oversubscribe", "t": "time", "v": "verbose", "W": "wait", "w": "nodelist", "x": "exclude",
}  # fmt: skip


class Directive(NamedTuple):
    name: str  # the long one, whole
    value: str | None
    origin: Origin


def is_batch_script(path: Path) -> bool:
    if path.suffix in _OF_EXPERIMENTS or not path.is_file():
        return False
    if path.suffix in _SUFFIXES:
        return True
    with path.open("rb") as file:
        start = file.read(4096)
    return start.startswith(b"#!") or b"#SBATCH" in start


def read(path: Path, problems: list[Problem]) -> list[Directive]:
    """The options in their order. Like sbatch, it stops at the first line that is a command."""
    name = label(path)
    directives = []
    for number, line in enumerate(_lines_of(path), 1):
        if line.strip() and not line.lstrip().startswith("#"):
            break
        if not line.startswith("#SBATCH"):
            continue
        origin = Origin(f"{name}:{number}", path.parent, str(path))
        try:
            directives += _directives_in(line.removeprefix("#SBATCH"), origin)
        except InputError as error:
            problems.extend(error.problems)
    return directives


def _lines_of(path: Path) -> list[str]:
    name = label(path)
    with path.open("rb") as file:
        content = file.read(LARGEST_SETTINGS_BYTES + 1)
    if len(content) > LARGEST_SETTINGS_BYTES or b"\0" in content:
        cause = f"this is no batch script: it is not UTF-8 text, or it is past {LARGEST_SETTINGS_BYTES >> 20} MiB"
        raise InputError(Problem(f"{name}:1", cause, "is it the right file? If so, save it as UTF-8"))
    if b"\r\n" in content:
        line = content[: content.index(b"\r\n")].count(b"\n") + 1
        cause = "this script has Windows line endings (CRLF), which sbatch refuses and the shell misreads"
        raise InputError(Problem(f"{name}:{line}", cause, f"convert it with: sed -i 's/\\r$//' {shlex.quote(name)}"))
    if b"\r" in content.partition(b"\n")[0]:
        cause = "this script's lines end in CR alone, so it would be read as one line"
        raise InputError(Problem(f"{name}:1", cause, f"convert it with: sed -i 's/\\r/\\n/g' {shlex.quote(name)}"))
    if content.startswith(b"\xef\xbb\xbf"):
        cause = "this script begins with a byte-order mark, so its #! line does not count"
        raise InputError(Problem(f"{name}:1", cause, "save it as UTF-8 without a BOM"))
    if path.suffix == ".py" and b"\n#SBATCH" not in content:
        cause = "this is a program, and neither an experiment nor a batch script"
        raise InputError(Problem(f"{name}:1", cause, f"put its command after --, as in: -- python {shlex.quote(name)}"))
    if not content.startswith(b"#!"):
        cause = "a batch script must begin with a shebang, which names its interpreter"
        raise InputError(Problem(f"{name}:1", cause, "make #!/bin/bash its first line"))
    return content.decode(errors="replace").split("\n")


def _directives_in(text: str, origin: Origin) -> list[Directive]:
    try:
        words = shlex.split(text, comments=True)
    except ValueError:
        raise InputError(Problem(origin.where, "a quote on this #SBATCH line is never closed", "close it")) from None
    directives = []
    while words:
        if words[0] in ("hetjob", "packjob", ":"):
            cause = "jobctl cannot supervise a heterogeneous job"
            raise InputError(Problem(origin.where, cause, "ask for nodes of one kind, or submit it with sbatch"))
        directives.append(take_option(words, origin))
    return directives


def take_option(words: list[str], origin: Origin) -> Directive:
    """Removes the first option from `words`, with its value."""
    name, value = _option_in(words.pop(0), origin)
    takes_next_word = name in _WITH_VALUE or (name not in KNOWN and words and not words[0].startswith("-"))
    if value is None and takes_next_word:
        if not words:
            raise InputError(Problem(origin.where, f"--{name} has no value", f"write --{name}=VALUE"))
        value = words.pop(0)
    return Directive(name, value, origin)


def _option_in(word: str, origin: Origin) -> tuple[str, str | None]:
    """The option's name, and its value if that is in the same word."""
    long_option = re.fullmatch(r"--([A-Za-z][\w-]*)(?:=(.*))?", word, re.S)
    if long_option:
        return _whole_name(long_option[1], origin), long_option[2]
    if word[:1] == "-" and word[1:2] in _SHORT:
        return _SHORT[word[1]], word[2:] or None
    cause = f"{word!r} on this #SBATCH line is not an option of sbatch"
    raise InputError(Problem(origin.where, cause, "write --name=value, with no space around the ="))


def _whole_name(written: str, origin: Origin) -> str:
    """sbatch takes any start of a name that fits only one. A name that is unknown here may be a site's own."""
    name = _OTHER_NAMES.get(written, written)
    fitting = [known for known in KNOWN if known.startswith(name)]
    if name in KNOWN or not fitting:
        return name
    if len(fitting) > 1:
        raise InputError(
            Problem(origin.where, f"--{name} could mean several options", f"write --{' or --'.join(fitting)}")
        )
    return fitting[0]
