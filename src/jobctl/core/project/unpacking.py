"""Making a job's copy of the project."""

import os
import shutil
import stat
import zipfile
from pathlib import Path

from jobctl.core.debug_log import passing_over
from jobctl.core.project import copies, paths
from jobctl.core.project.copies import Copy
from jobctl.core.store.run import Run
from jobctl.core.store.spec import JobSpec


def make(run: Run, spec: JobSpec, owner: str, taken_at: float) -> Copy:
    """It takes its name only once it is whole, so half a file is never taken for one that the job wrote."""
    project = copies.project_of(run, spec)
    path = _place_for_copy(run, project, f"{copies.PREFIX}{run.id}-{owner}")
    rewritten = copies.written_so_far(run)
    with zipfile.ZipFile(run.snapshot(str(spec.code.snapshot))) as archive:
        # What the run has rewritten is linked from the project instead.
        superseded = {name for name in rewritten if os.path.lexists(project / name)}
        entries = [entry for entry in archive.infolist() if entry.filename not in superseded]
        members = {entry.filename: [entry.file_size, entry.CRC] for entry in entries}
        workdir = paths.name_in_project(spec.workdir, [str(project), spec.code.root])
        copy = Copy(owner, str(path), str(project), taken_at, members, folders_of(archive.namelist(), workdir))
        copies.write(run, copy)
        draft = draft_of(copy)
        shutil.rmtree(draft, ignore_errors=True)
        _make_folders(draft, project, copy.folders)
        for entry in entries:
            _unpack(archive, entry, draft / entry.filename, copy.unpacked_date)
    draft.rename(path)
    return copy


def folders_of(names: list[str], workdir: str | None) -> list[str]:
    folders = {""}
    for folder in {*map(os.path.dirname, names), workdir or ""}:
        while folder not in folders:
            folders.add(folder)
            folder = os.path.dirname(folder)
    return sorted(folders)


def draft_of(copy: Copy) -> Path:
    return Path(f"{copy.path}.draft")


def _place_for_copy(run: Run, project: Path, name: str) -> Path:
    """Beside the project. Failing that, inside it or under the run, among links that stand in for its neighbours."""
    project = project.resolve()
    if _is_writable(project.parent) and _is_writable(project) and project.stat().st_dev == project.parent.stat().st_dev:
        return project.with_name(name)
    if _is_writable(project):
        frame = project / name
    else:
        frame = run.storage / name
    frame.mkdir(mode=0o700, exist_ok=True)
    with passing_over(OSError):  # they cannot be listed, or were linked before
        for neighbour in set(os.listdir(project.parent)) - {project.name}:
            (frame / neighbour).symlink_to(project.with_name(neighbour))
    return frame / (project.name or "project")


def _is_writable(folder: Path) -> bool:
    return os.access(folder, os.W_OK | os.X_OK)


def _make_folders(top: Path, project: Path, folders: list[str]) -> None:
    """What the job makes in each gets the group and the default ACL that it would in the project."""
    for name in folders:
        (top / name).mkdir(mode=0o700)
        with passing_over(OSError):
            status = (project / name).stat()
            if status.st_mode & stat.S_ISGID:
                os.chown(top / name, -1, status.st_gid)
            shutil.copystat(project / name, top / name)
            (top / name).chmod(0o700 | status.st_mode & stat.S_ISGID)


def _unpack(archive: zipfile.ZipFile, entry: zipfile.ZipInfo, path: Path, date: float) -> None:
    mode = entry.external_attr >> 16
    if stat.S_ISLNK(mode):
        path.symlink_to(os.fsdecode(archive.read(entry)))
    else:
        path.write_bytes(archive.read(entry))
        if mode & stat.S_IXUSR:
            path.chmod(path.stat().st_mode | stat.S_IXUSR)
    os.utime(path, (date, date), follow_symlinks=False)
