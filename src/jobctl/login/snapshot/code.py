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
    experiment = loaded.experiment
    root = _root(loaded)
    empty = Snapshot(Code(str(root), None, []), None)
    runs_own_code = bool(own_code.named_in(experiment) or experiment.services)
    if experiment.task == GENERATE_TASK and not runs_own_code:  # and may be started in any folder, however large
        return empty
    taken_at = time.time()
    if not _holds_the_code(root, loaded):
        return empty
    sizes = _sizes_of_files(loaded, root, outputs)
    if not _is_within_limits(sizes, root, loaded):
        return empty
    contents = code_members.read(loaded, root, list(sizes))
    names = [member.name for member in contents.members]
    copied = [f"{root}/{member.name}" for member in contents.members if not stat.S_ISLNK(member.mode)]
    archive = archives.named_by_content("code", contents.members).for_readers(readers.mode_for(copied), readers.group)
    script = os.path.relpath(experiment.script, root) if experiment.script else None
    code = Code(str(root), archive.name, _import_paths(loaded, root, names), taken_at)
    holds_settings = _holds_settings(loaded, root, names)
    if holds_settings or loaded.is_script or runs_own_code or experiment.evaluation.commands:
        stamps = [stamp_of(f"{root}/{name}") for name in code_members.read_in_place(loaded, root, contents, script)]
        left_out = _left_out(root, names)
        code = dataclasses.replace(code, left_out=left_out, read_in_place=stamps, holds_settings=holds_settings)
    git_state, diff = git.state(root, KEY_FILES, contents.with_secrets)
    return Snapshot(code, script, archive, git_state, os.fsencode(loaded.secrets.redact(os.fsdecode(diff))))


def _root(loaded: LoadedExperiment) -> Path:
    """The repository that holds the program. Without one: the experiment's folder, or the program's."""
    if loaded.experiment.code.root:
        return Path(loaded.experiment.code.root)
    folder = _folder_of_program(loaded)
    repository = git.top_level(folder)
    # A folder that its repository ignores, as under a home directory kept in git, stands alone.
    if repository and (repository == folder or git.listed_files(folder)):
        return repository
    return folder


def _folder_of_program(loaded: LoadedExperiment) -> Path:
    experiment = loaded.experiment
    folder = loaded.file.parent
    if (experiment.command or loaded.is_batch_script) and folder.is_relative_to(Path.cwd()):
        if Path.cwd() != Path.home():  # their relative paths start there
            return Path.cwd()
    programs = [experiment.script] if experiment.script else own_code.files_of(experiment)
    outside = [Path(program) for program in programs if not Path(program).is_relative_to(folder)]
    if outside:
        common = Path(os.path.commonpath([folder, outside[0]]))
        if common == Path.cwd() and common != Path.home():
            return common
        return outside[0].parent
    module = experiment.module
    if module and not _holds_module(folder, module) and _holds_module(Path.cwd(), module):
        return Path.cwd()
    return folder


def _holds_module(folder: Path, module: str) -> bool:
    first = module.partition(".")[0]
    return any(os.path.exists(folder / name) for name in (first, f"{first}.py", f"src/{first}", f"src/{first}.py"))


def _holds_the_code(root: Path, loaded: LoadedExperiment) -> bool:
    """Reports it if not."""
    findings = loaded.findings
    script = loaded.experiment.script
    if not root.is_dir() or (script and not Path(script).is_relative_to(root)):
        if not findings.has_problem("script"):
            cause = f"code.root, {label(root)}, is not a folder that holds the program"
            findings.add(("code", "root"), cause, "name a folder above the program")
        return False
    for named in own_code.named_in(loaded.experiment):
        file = references.file_of(named.name)
        if file and not Path(file).is_relative_to(root):
            cause = f"{label(Path(file))} lies outside {root}, the folder whose code the job gets"
            findings.add(named.path, cause, "set code.root to a folder above it")
            return False
    return True


def _sizes_of_files(loaded: LoadedExperiment, root: Path, outputs: list[Path]) -> dict[str, int]:
    """Of each file to copy, by its name in the project. It stops counting past the limit."""
    experiment = loaded.experiment
    skipped = [*map(str, outputs), *experiment.model.local_folders]
    for source in loaded.inputs.sources():
        if source.size_bytes >= SMALL_DATA_BYTES:
            skipped += [file.path for file in source.files]
    sizes = {}
    for name in ProjectFiles(root, skipped, experiment.code.exclude):
        sizes[name] = 0 if code_members.link_target(root, name) else os.path.getsize(f"{root}/{name}")
        if len(sizes) > _MOST_FILES:
            break
    for file in code_members.entry_points(experiment):  # ignored or not
        if os.path.isfile(file):
            sizes[os.path.relpath(file, root)] = os.path.getsize(file)
    return sizes


def _is_within_limits(sizes: dict[str, int], root: Path, loaded: LoadedExperiment) -> bool:
    """Reports it if not."""
    most_mb = loaded.experiment.code.max_size_mb
    total_bytes = sum(sizes.values())
    if len(sizes) > _MOST_FILES:
        limit = f"{_MOST_FILES} files"
    elif total_bytes > most_mb * 1e6:
        limit = f"{most_mb} MB"
    else:
        return True
    by_size = sorted(sizes, key=lambda name: -sizes[name])
    largest = ", ".join(f"{name} ({short_size(sizes[name])})" for name in by_size[:5])
    cause = f"the code in {root} is {short_size(total_bytes)}, past the limit of {limit}; largest: {largest}"
    loaded.findings.add(
        ("code",), cause, "list them in .gitignore or code.exclude, or set code.root or code.max_size_mb"
    )
    return False


def _left_out(root: Path, names: list[str]) -> list[str]:
    """The files that lie beside those of the snapshot. A job gets links to them, and to none that come later."""
    present = set()
    for folder in unpacking.folders_of(names, paths.name_in_project(os.getcwd(), [str(root)])):
        with passing_over(OSError):
            present |= {os.path.join(folder, entry.name) for entry in os.scandir(root / folder) if entry.is_file()}
    return sorted(name for name in present - set(names) if not is_litter(name))[:_MOST_LEFT_OUT]


def _holds_settings(loaded: LoadedExperiment, root: Path, names: list[str]) -> bool:
    """Whether a library will open a file of the project that the settings name, such as a chat template."""
    experiment = loaded.experiment
    settings = repr([experiment.training, experiment.evaluation.lm_eval, loaded.inputs.accelerate])
    if str(root) not in settings:
        return False
    return any(f"{root}/{name.partition('/')[0]}" in settings for name in names)


def stamp_of(path: str) -> DataFile:
    return dataclasses.replace(DataFile.at(path), sha256=in_place.sha256_of(path))


def _import_paths(loaded: LoadedExperiment, root: Path, names: list[str]) -> list[str]:
    """Ahead of site-packages, so that an editable install of the project yields to the snapshot."""
    names_a_module = any(not references.file_of(named.name) for named in own_code.named_in(loaded.experiment))
    if not (loaded.is_script or names_a_module):
        return []
    starts = [root]
    if loaded.experiment.module or names_a_module:
        starts = [loaded.file.parent, Path.cwd(), root]
    folders = [os.path.relpath(folder, root) for folder in starts if folder.is_relative_to(root)]
    for folder in list(folders):
        source_folder = os.path.normpath(os.path.join(folder, "src"))
        if any(name.startswith(f"{source_folder}/") for name in names):
            folders.append(source_folder)
    return list(dict.fromkeys(folders))
