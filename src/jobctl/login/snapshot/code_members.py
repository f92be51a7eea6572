"""What goes into the snapshot of the code. A file is copied as it is, or left out: it is never altered."""

import os
import re
import stat
from dataclasses import dataclass, field
from pathlib import Path

from jobctl.core.store.spec import SMALL_DATA_BYTES
from jobctl.login.config import credentials, own_code
from jobctl.login.config.load import LoadedExperiment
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
    is_key_file, contents = any_of(KEY_FILES).match, Contents()
    entry_points = {loaded.experiment.script, *own_code.files_of(loaded.experiment)}
    for name in filter(_is_utf8, names):
        path = f"{root}/{name}"
        if is_key_file(os.path.basename(name)):
            continue
        if path not in entry_points and (target := link_target(root, name)):
            contents.members.append(Member(name, os.fsencode(target), stat.S_IFLNK | 0o777))
            continue
        with open(path, "rb") as file:
            content, is_executable = file.read(), os.fstat(file.fileno()).st_mode & stat.S_IXUSR
        if path in loaded.secrets.files or loaded.secrets.is_in(content, beyond_doubt=is_program(name)):
            contents.with_secrets.append(name)
            _report_secret(loaded, name, is_entry_point=path in entry_points)
        else:
            contents.members.append(Member(name, content, stat.S_IFREG | (0o755 if is_executable else 0o644)))
    return contents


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
    texts = [*(member.content for member in programs), repr(loaded.experiment.args).encode(errors="replace")]
    found = {
        name
        for name in contents.with_secrets
        if is_program(name) or any(os.fsencode(os.path.basename(name)) in text for text in texts)
    }
    names = {member.name for member in contents.members if not stat.S_ISLNK(member.mode)}
    absolute = re.compile(re.escape(os.fsencode(root)) + rb"""((?:/[^\s"'`:;,)]*)?)(?![\w.-])""")
    for program in programs:
        for rest in absolute.findall(program.content):
            named = os.fsdecode(rest).strip("/")
            below = {name for name in names if is_code(name) and f"/{name}".startswith(f"/{named}/".replace("//", "/"))}
            reached = ({named} & names or below) - {program.name, script, os.path.relpath(loaded.file, root)}
            if reached - found:
                note = f"{program.name} names {root / named}, so the run fails if that is edited before it starts"
                loaded.findings.notes.append(f"{note}; a relative path would open the snapshot's copy")
            found |= reached
    return sorted(found)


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
