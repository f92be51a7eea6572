"""Links both ways while a job runs: to what the snapshot left out, and from the project to what the job writes."""

import os
import stat

from jobctl.core.debug_log import passing_over
from jobctl.core.project import copies
from jobctl.core.project.copies import Copy
from jobctl.core.store.run import Run
from jobctl.core.store.spec import Code

CACHE = "__pycache__"


class Linker:
    """Keeps the links between one copy and its project up to date."""

    def __init__(self, run: Run, code: Code, copy: Copy) -> None:
        self._run = run
        self._copy = copy
        self._left_out = {*code.left_out, *copies.written_so_far(run)}
        self._seen_in_copy: set[str] = set()  # so that what the job removes stays removed
        self._linked_into_project: set[str] = set()

    def link(self) -> None:
        for folder in self._copy.folders:
            in_copy = _names_in(self._copy.path, folder)
            in_project = _names_in(self._copy.project, folder)
            self._seen_in_copy |= in_copy
            for name in in_project - self._seen_in_copy:
                self._link_into_copy(name)
            for name in in_copy - in_project:
                if self._is_withdrawn_signal(name):
                    os.unlink(self._in_copy(name))
                else:
                    self._link_into_project(name)
        for name in list(self._linked_into_project):
            self._withdraw_if_gone(name)

    def _link_into_copy(self, name: str) -> None:
        original = os.path.join(self._copy.project, name)
        with passing_over(OSError):  # it has just gone, or the job has just made its own
            if not self._was_added_by_user(name, os.lstat(original)) and not is_link_to(original, self._in_copy(name)):
                os.symlink(original, self._in_copy(name))

    def _was_added_by_user(self, name: str, status: os.stat_result) -> bool:
        """Whether the file is an edit since the submission, which the job must not see."""
        is_new = stat.S_ISREG(status.st_mode) and status.st_mtime >= self._copy.taken_at
        is_signal = copies.is_signal(name, status.st_size) or "." not in os.path.basename(name)  # with a word in it
        if not is_new or is_signal or name in self._left_out:
            return False
        return not copies.is_output(self._run.home, os.path.join(self._copy.project, name))

    def _is_withdrawn_signal(self, name: str) -> bool:
        """An empty file of the snapshot, such as PAUSE, that is gone from the project."""
        if name not in self._copy.members:
            return False
        size_bytes, _ = self._copy.members[name]
        if not copies.is_signal(name, size_bytes):
            return False
        with passing_over(OSError):
            return os.path.isdir(self._copy.project) and os.lstat(self._in_copy(name)).st_size == 0
        return False

    def _link_into_project(self, name: str) -> None:
        if name in self._copy.members or name in self._copy.folders or os.path.islink(self._in_copy(name)):
            return
        with passing_over(OSError):  # it still goes there at the end
            os.symlink(self._in_copy(name), os.path.join(self._copy.project, name))
            self._linked_into_project.add(name)

    def _withdraw_if_gone(self, name: str) -> None:
        link = os.path.join(self._copy.project, name)
        if not os.path.lexists(self._in_copy(name)):
            self._linked_into_project.remove(name)
            if is_link_to(link, self._in_copy(name)):
                os.unlink(link)

    def _in_copy(self, name: str) -> str:
        return os.path.join(self._copy.path, name)


def is_link_to(path: str | os.PathLike[str], target: str | os.PathLike[str]) -> bool:
    return os.path.islink(path) and os.readlink(path) == os.fspath(target)


def _names_in(top: str, folder: str) -> set[str]:
    try:
        names = os.listdir(os.path.join(top, folder))
    except OSError:
        return set()
    return {os.path.join(folder, name) for name in names if name != CACHE and not name.startswith(copies.PREFIX)}
