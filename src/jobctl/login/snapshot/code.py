"""The snapshot of the user's code."""

import dataclasses
import os
import stat
import time
from dataclasses import dataclass
from pathlib import Path

from jobctl.core.catalog import GENERATE_TASK, references
from jobctl.core.debug_log import passing_over
from jobctl.core.project import paths, unpacking
from jobctl.core.store import in_place
from jobctl.core.store.files import Json
from jobctl.core.store.spec import SMALL_DATA_BYTES, Code, DataFile
from jobctl.core.units import short_size
from jobctl.login.config import own_code
from jobctl.login.config.document import label
from jobctl.login.config.load import LoadedExperiment
from jobctl.login.snapshot import archives, code_members, git
from jobctl.login.snapshot.archives import Archive
from jobctl.login.snapshot.code_members import KEY_FILES
from jobctl.login.snapshot.project_files import ProjectFiles, is_litter
from jobctl.login.snapshot.readers import Readers

_MOST_LEFT_OUT = 1000  # beyond those, only its date tells that a file was there
_MOST_FILES = 50_000


@dataclass(frozen=True)
class Snapshot:
    code: Code
    script: str | None
    archive: Archive | None = None
    git: Json | None = None
    diff: bytes = b""


def take(loaded: LoadedExperiment, outputs: list[Path], readers: Readers) -> Snapshot:
    """`outputs` are jobctl's own folders, which may lie inside the project."""
    script = Path(loaded.experiment.script) if loaded.experiment.script else None
    root = _root(loaded, script)
    runs_no_code = not (own_code.named_in(loaded.experiment) or loaded.experiment.services)
    if loaded.experiment.task == GENERATE_TASK and runs_no_code:  # and may be started in any folder, however large
        return Snapshot(Code(str(root), None, []), None)
    taken_at = time.time()
    sizes = _choose(loaded, root, script, outputs)
    if sizes is None:
        return Snapshot(Code(str(root), None, []), None)
    contents = code_members.read(loaded, root, list(sizes))
    names = [member.name for member in contents.members]
    copied = (f"{root}/{member.name}" for member in contents.members if not stat.S_ISLNK(member.mode))
    archive = archives.of("code", contents.members).for_readers(readers.of(copied), readers.group)
    found, diff = git.state(root, KEY_FILES, contents.with_secrets)
    script_name = os.path.relpath(script, root) if script else None
    code = Code(str(root), archive.name, _import_paths(loaded, root, names), taken_at)
    holds_settings = _holds_settings(loaded, root, names)
    if holds_settings or loaded.is_script or not runs_no_code or loaded.experiment.evaluation.commands:
        unfrozen = code_members.read_in_place(loaded, root, contents, script_name)
        stamps = [stamp_of(f"{root}/{name}") for name in unfrozen]
        code = dataclasses.replace(
            code, left_out=_left_out(root, names), read_in_place=stamps, holds_settings=holds_settings
        )
    return Snapshot(code, script_name, archive, found, os.fsencode(loaded.secrets.redact(os.fsdecode(diff))))


def _root(loaded: LoadedExperiment, script: Path | None) -> Path:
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


def _choose(loaded: LoadedExperiment, root: Path, script: Path | None, outputs: list[Path]) -> dict[str, int] | None:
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
        sizes[name] = 0 if code_members.link_target(root, name) else os.path.getsize(f"{root}/{name}")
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


def _left_out(root: Path, names: list[str]) -> list[str]:
    """The files that lie beside those of the snapshot. A job gets links to them, and to none that come later."""
    copied, found = set(names), []
    for folder in unpacking.folders_of(names, paths.name_in_project(os.getcwd(), [str(root)])):
        with passing_over(OSError):
            found += [os.path.join(folder, entry.name) for entry in os.scandir(root / folder) if entry.is_file()]
    return sorted(name for name in found if name not in copied and not is_litter(name))[:_MOST_LEFT_OUT]


def _holds_settings(loaded: LoadedExperiment, root: Path, names: list[str]) -> bool:
    """Whether a library will open a file of the project that the settings name, such as a chat template."""
    experiment = loaded.experiment
    settings = repr([experiment.training, experiment.evaluation.lm_eval, loaded.inputs.accelerate])
    return any(f"{root}/{name.partition('/')[0]}" in settings for name in names) if str(root) in settings else False


def stamp_of(path: str) -> DataFile:
    return dataclasses.replace(DataFile.at(path), sha256=in_place.sha256_of(path))


def _import_paths(loaded: LoadedExperiment, root: Path, names: list[str]) -> list[str]:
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
