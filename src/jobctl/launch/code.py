"""The snapshot of the user's code."""

import os
import stat
from collections.abc import Iterator
from pathlib import Path

from jobctl.catalog import GENERATE_TASK, references
from jobctl.experiment import own_code
from jobctl.experiment.document import label
from jobctl.experiment.load import Loaded
from jobctl.experiment.secrets import literal_assignments
from jobctl.launch import archives, git
from jobctl.launch.archives import Archive, Member
from jobctl.launch.project_files import ProjectFiles, any_of
from jobctl.lean import dataclass
from jobctl.runs.files import Json
from jobctl.runs.spec import SMALL_DATA_BYTES, Code
from jobctl.units import short_size

_VARIABLE_FILES = (".env", ".env.*", "*.env", ".envrc")
SECRET_FILES = (*_VARIABLE_FILES, ".netrc", ".git-credentials", ".pypirc", "id_rsa", "id_ed25519", "id_ecdsa")
_MOST_FILES = 50_000


@dataclass(frozen=True)
class Snapshot:
    code: Code
    script: str | None
    archive: Archive | None = None
    git: Json | None = None
    diff: bytes = b""


def take(loaded: Loaded, outputs: list[Path]) -> Snapshot:
    """`outputs` are jobctl's own folders, which may lie inside the project."""
    script = Path(loaded.experiment.script) if loaded.experiment.script else None
    root = _root(loaded, script)
    runs_no_code = not (own_code.named_in(loaded.experiment) or loaded.experiment.services)
    if loaded.experiment.task == GENERATE_TASK and runs_no_code:  # and may be started in any folder, however large
        return Snapshot(Code(str(root), None, []), None)
    sizes = _choose(loaded, root, script, outputs)
    if sizes is None:
        return Snapshot(Code(str(root), None, []), None)
    archive = archives.of("code", _members(loaded, root, list(sizes), script))
    found, diff = git.state(root, SECRET_FILES)
    code = Code(str(root), archive.name, _import_paths(loaded, root, list(sizes)))
    return Snapshot(
        code, os.path.relpath(script, root) if script else None, archive, found, loaded.secrets.redact(diff)
    )


def inputs_of(loaded: Loaded) -> object:
    """What decides the snapshot, among the runs of one file."""
    experiment = loaded.experiment
    large = [source.name for source in loaded.inputs.sources() if source.size_bytes >= SMALL_DATA_BYTES]
    models = [name for name in (experiment.model.name, experiment.model.tokenizer_path) if name and os.path.isabs(name)]
    return experiment.script, experiment.module, experiment.code, own_code.named_in(experiment), large, models


def _root(loaded: Loaded, script: Path | None) -> Path:
    """The repository that holds the program. Without one: the experiment's folder, or the program's."""
    if loaded.experiment.code.root:
        return Path(loaded.experiment.code.root)
    home = loaded.file.parent
    script = script or next(
        (file for file in map(Path, own_code.files_of(loaded.experiment)) if not file.is_relative_to(home)), None
    )
    if script and not script.is_relative_to(home):
        shared = Path(os.path.commonpath([home, script]))
        home = shared if shared == Path.cwd() != Path.home() else script.parent
    elif (module := loaded.experiment.module) and not _holds(home, module) and _holds(Path.cwd(), module):
        home = Path.cwd()
    top = git.top_level(home)
    # A folder that its repository ignores, as under a home directory kept in git, stands alone.
    return top if top and (top == home or git.listed_files(home)) else home


def _holds(folder: Path, module: str) -> bool:
    first = module.partition(".")[0]
    return any(os.path.exists(folder / above / name) for above in (".", "src") for name in (first, f"{first}.py"))


def _choose(loaded: Loaded, root: Path, script: Path | None, outputs: list[Path]) -> dict[str, int] | None:
    """The size of each file to copy, or None after a problem."""
    experiment, findings = loaded.experiment, loaded.findings
    if not root.is_dir() or (script and not script.is_relative_to(root)):
        if not findings.spoils("script"):
            findings.add(
                ("code", "root"),
                f"code.root, {label(root)}, is not a folder that holds the program",
                "name a folder above the program",
            )
        return None
    for each in own_code.named_in(experiment):
        if (file := references.file_of(each.name)) and not Path(file).is_relative_to(root):
            cause = f"{label(Path(file))} lies outside {root}, the folder whose code the job gets"
            findings.add(each.path, cause, "set code.root to a folder above it")
            return None
    sources = loaded.inputs.sources()
    large = [file.path for source in sources if source.size_bytes >= SMALL_DATA_BYTES for file in source.files]
    models = [name for name in (experiment.model.name, experiment.model.tokenizer_path) if name and os.path.isabs(name)]
    sizes = {}
    for name in ProjectFiles(root, [*map(str, outputs), *large, *models], experiment.code.exclude):
        sizes[name] = 0 if _link_target(root, name) else os.path.getsize(f"{root}/{name}")
        if len(sizes) > _MOST_FILES:
            break
    named = [*([str(script)] if script else []), *own_code.files_of(experiment)]
    for file in filter(os.path.isfile, named):  # ignored or not
        sizes[os.path.relpath(file, root)] = os.path.getsize(file)
    if len(sizes) <= _MOST_FILES and sum(sizes.values()) <= experiment.code.max_size_mb * 1e6:
        return sizes
    largest = ", ".join(
        f"{name} ({short_size(sizes[name])})" for name in sorted(sizes, key=lambda name: -sizes[name])[:5]
    )
    excess = f"{_MOST_FILES} files" if len(sizes) > _MOST_FILES else f"{experiment.code.max_size_mb} MB"
    cause = f"the code in {root} is {short_size(sum(sizes.values()))}, past the limit of {excess}; largest: {largest}"
    findings.add(("code",), cause, "list them in .gitignore or code.exclude, or set code.root or code.max_size_mb")
    return None


def _link_target(root: Path, name: str) -> str | None:
    """A link stays one if it leads to a folder or a large file. Otherwise its content is copied."""
    if not os.path.islink(f"{root}/{name}"):
        return None
    path = root / name
    if path.is_file() and path.stat().st_size < SMALL_DATA_BYTES:
        return None
    target = path.resolve()
    return (
        os.path.relpath(target, path.parent.resolve())
        if target.is_relative_to(root.resolve()) and target.is_dir()
        else str(target)
    )


def _members(loaded: Loaded, root: Path, names: list[str], script: Path | None) -> Iterator[Member]:
    variable_file, secret_file = any_of(_VARIABLE_FILES), any_of(SECRET_FILES)
    # An ignored .env is not among the names, but its values may have been pasted elsewhere.
    for name in {".env", *names}:
        if (
            variable_file.match(os.path.basename(name))
            and os.path.isfile(root / name)
            and os.access(root / name, os.R_OK)
        ):
            for variable, value in literal_assignments((root / name).read_text(errors="replace")):
                loaded.secrets.learn(variable, value)
    for name in names:
        path = f"{root}/{name}"
        if secret_file.match(os.path.basename(name)) or not _is_utf8(name):
            continue
        if path != str(script) and (target := _link_target(root, name)):
            yield Member(name, os.fsencode(target), stat.S_IFLNK | 0o777)
            continue
        with open(path, "rb") as file:
            content, is_program = file.read(), os.fstat(file.fileno()).st_mode & stat.S_IXUSR
        redacted = loaded.secrets.redact(content)
        if redacted != content and loaded.is_script and not name.endswith((".yaml", ".yml")):
            loaded.findings.notes.append(
                f"{name} holds a secret, which the job's copy lacks; read it from the environment"
            )
        yield Member(name, redacted, stat.S_IFREG | (0o755 if is_program else 0o644))


def _is_utf8(name: str) -> bool:
    return name.isascii() or not any("\udc80" <= character <= "\udcff" for character in name)


def _import_paths(loaded: Loaded, root: Path, names: list[str]) -> list[str]:
    """Ahead of site-packages, so that an editable install of the project yields to the snapshot."""
    names_a_module = any(not references.file_of(each.name) for each in own_code.named_in(loaded.experiment))
    if not (loaded.is_script or names_a_module):
        return []
    starts = [loaded.file.parent, Path.cwd()] if loaded.experiment.module or names_a_module else []
    folders = [os.path.relpath(folder, root) for folder in [*starts, root] if folder.is_relative_to(root)]
    sources = [os.path.normpath(os.path.join(folder, "src")) for folder in folders]
    return list(
        dict.fromkeys([*folders, *(path for path in sources if any(name.startswith(f"{path}/") for name in names))])
    )
