"""What goes into the snapshot of the code. A file is copied as it is, or left out: it is never altered."""

import os
import re
import stat
from dataclasses import dataclass, field
from pathlib import Path

from jobctl.core.store.spec import SMALL_DATA_BYTES
from jobctl.login.config import credentials, own_code
from jobctl.login.config.load import LoadedExperiment
from jobctl.login.config.schema import Experiment
from jobctl.login.snapshot.archives import Member
from jobctl.login.snapshot.project_files import any_of

_VARIABLE_FILES = (".env", ".env.*", "*.env", ".envrc")
_SAMPLES = (".example", ".sample", ".template", ".dist")
SECRET_FILES = (*_VARIABLE_FILES, ".netrc", ".git-credentials", ".pypirc", "id_rsa", "id_ed25519", "id_ecdsa")
KEY_FILES = (
    *SECRET_FILES, "id_dsa", "id_*_sk", "*.key", "*.p12", "*.pfx", "*.jks", "*.keytab", "*.ppk", "credentials",
    "credentials.json", "kaggle.json", "token", ".token", ".npmrc", ".pgpass", ".s3cfg", "rclone.conf",
)  # fmt: skip
_PROGRAMS = (".py", ".sh")
_SETTINGS = (".yaml", ".yml", ".toml", ".json", ".ini", ".cfg")


@dataclass
class Contents:
    members: list[Member] = field(default_factory=list)
    with_secrets: list[str] = field(default_factory=list)


def read(loaded: LoadedExperiment, root: Path, names: list[str]) -> Contents:
    _learn_variables(loaded, root, names)
    is_key_file = any_of(KEY_FILES).match
    named = set(entry_points(loaded.experiment))
    contents = Contents()
    for name in filter(_is_utf8, names):
        path = f"{root}/{name}"
        if is_key_file(os.path.basename(name)):
            continue
        target = link_target(root, name)
        if target and path not in named:
            contents.members.append(Member(name, os.fsencode(target), stat.S_IFLNK | 0o777))
            continue
        member = _read_file(path, name)
        if path in loaded.secrets.files or loaded.secrets.is_in(member.content, beyond_doubt=is_program(name)):
            contents.with_secrets.append(name)
            _report_secret(loaded, name, is_entry_point=path in named)
        else:
            contents.members.append(member)
    return contents


def entry_points(experiment: Experiment) -> list[str]:
    """The paths of the programs that the experiment names."""
    files = own_code.files_of(experiment)
    if experiment.script:
        return [experiment.script, *files]
    return files


def _read_file(path: str, name: str) -> Member:
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_mode & stat.S_IXUSR:
            return Member(name, file.read(), stat.S_IFREG | 0o755)
        return Member(name, file.read())


def is_program(name: str) -> bool:
    return name.endswith(_PROGRAMS)


def is_code(name: str) -> bool:
    return name.endswith((*_PROGRAMS, *_SETTINGS))


def link_target(root: Path, name: str) -> str | None:
    """A link stays one if it leads to a folder or a large file. Otherwise its content is copied."""
    if not os.path.islink(f"{root}/{name}"):
        return None
    path = root / name
    if path.is_file() and path.stat().st_size < SMALL_DATA_BYTES:
        return None
    target = path.resolve()
    if target.is_relative_to(root.resolve()) and target.is_dir():
        return os.path.relpath(target, path.parent.resolve())
    return str(target)


def read_in_place(loaded: LoadedExperiment, root: Path, contents: Contents, script: str | None) -> list[str]:
    """The files that a job would take from the project itself, and not from its copy."""
    programs = [member for member in contents.members if is_program(member.name)]
    texts = [
        *(member.content for member in programs),
        repr([loaded.experiment.command, loaded.experiment.args]).encode(errors="replace"),
    ]
    in_place = set()
    for name in contents.with_secrets:
        is_mentioned = any(os.fsencode(os.path.basename(name)) in text for text in texts)
        if is_program(name) or is_mentioned:
            in_place.add(name)
    names = {member.name for member in contents.members if not stat.S_ISLNK(member.mode)}
    for program in programs:
        for named in _absolute_paths_in(program.content, root):
            reached = _files_at(named, names) - {program.name, script, os.path.relpath(loaded.file, root)}
            if reached - in_place:
                note = f"{program.name} names {root / named}, so the run fails if that is edited before it starts"
                loaded.findings.notes.append(f"{note}; a relative path would open the snapshot's copy")
            in_place |= reached
    return sorted(in_place)


def _absolute_paths_in(content: bytes, root: Path) -> list[str]:
    """Those that lead into the project, by their names there. The project's own folder is empty."""
    pattern = re.escape(os.fsencode(root)) + rb"""((?:/[^\s"'`:;,)]*)?)(?![\w.-])"""
    return [os.fsdecode(rest).strip("/") for rest in re.findall(pattern, content)]


def _files_at(named: str, names: set[str]) -> set[str]:
    """The file of this name, or the code in the folder of this name."""
    if named in names:
        return {named}
    start = os.path.join(named, "")
    return {name for name in names if is_code(name) and name.startswith(start)}


def _learn_variables(loaded: LoadedExperiment, root: Path, names: list[str]) -> None:
    """An ignored .env is not among the names, but its values may have been pasted elsewhere."""
    is_variable_file = any_of(_VARIABLE_FILES).match
    for name in {".env", *names}:
        is_real = is_variable_file(os.path.basename(name)) and not name.endswith(_SAMPLES)
        if is_real and os.path.isfile(root / name) and os.access(root / name, os.R_OK):
            for variable, value in credentials.literal_assignments((root / name).read_text(errors="replace")):
                loaded.secrets.learn(variable, value)


def _report_secret(loaded: LoadedExperiment, name: str, *, is_entry_point: bool) -> None:
    if is_entry_point:
        remedy = "export it in your shell, and have the program read it from the environment"
        loaded.findings.add(("script",), f"{name} holds a secret, which would be copied into the record", remedy)
    else:
        loaded.findings.notes.append(f"{name} holds a secret, so it is left out of the snapshot")


def _is_utf8(name: str) -> bool:
    return name.isascii() or not any("\udc80" <= character <= "\udcff" for character in name)
