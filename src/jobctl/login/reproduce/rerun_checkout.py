"""What a job reads from the checkout itself: its working directory, and the files that no spec holds."""

import os
import stat
from pathlib import Path

from jobctl.core.debug_log import passing_over
from jobctl.core.store import files
from jobctl.login.report.comparison import flatten
from jobctl.login.reproduce.rerun_original import INPUTS, Draft
from jobctl.login.snapshot import code_changes
from jobctl.login.snapshot.archives import Archive, Member

_READ_IN_PLACE = (
    "training.chat_template_path",
    "training.generation_config",
    "evaluation.lm_eval.include_path",
    "accelerate.deepspeed_config.deepspeed_config_file",
)


class Checkout:
    """The original's project folder, and the rerun's own copy of whatever may have changed in it."""

    def __init__(self, draft: Draft) -> None:
        original = draft.original
        spec = original.spec
        self._draft = draft
        self._root = Path(spec.code.root)
        self._copy = draft.staging / "code"
        self._runs_code = bool(spec.program or spec.runs_own_code or spec.services)
        self.snapshot: Archive | None = original.snapshot(spec.code.snapshot)
        self._members = self.snapshot.members if self.snapshot else []

        changed = []
        if not original.is_archive:
            changed = [member.name for member in self._members if self._differs(member)]
        self._is_usable = not (changed or original.is_archive or original.is_colleagues)
        if changed and not os.path.isdir(self._root):
            draft.note_difference("code", str(self._root), "is gone", held=True)
        elif changed:
            draft.note_difference("code", str(self._root), f"has changed: {code_changes.described(changed)}", held=True)
        if self.snapshot is None and self._runs_code:
            cause = f"the snapshot of the code, {original.run.snapshot(str(spec.code.snapshot))}, is gone"
            draft.add_problem(cause, "restore it from a backup or an export, or submit the experiment anew")

    def restore(self) -> str:
        """Unpacks what the job reads, and returns its working directory."""
        workdir = self._restore_workdir()
        settings = flatten(self._draft.original.experiment)
        for key in _READ_IN_PLACE:
            path = settings.get(key)
            if isinstance(path, str):
                recorded_path = self.path_as_recorded(path)
                if recorded_path != path:
                    self._draft.set(key, recorded_path)
        return str(workdir)

    def path_as_recorded(self, path: str) -> str:
        """The path of a file or folder, in the snapshot's copy if the checkout's may differ."""
        live = self._in_checkout(path)
        if self._is_usable or not live.is_relative_to(self._root):
            return str(live)
        name = os.path.relpath(live, self._root)
        members = [member for member in self._members if member.name == name or member.name.startswith(f"{name}/")]
        if not members:
            return str(live)
        self._unpack(members)
        return str(self._copy / name)

    def _restore_workdir(self) -> Path:
        """A working directory in which a program that opens a relative path finds the recorded file."""
        original = self._draft.original
        workdir = self._in_checkout(original.spec.workdir)
        if self._is_usable and os.path.isdir(workdir):
            return workdir
        if self._is_usable or not self._runs_code:
            return Path.cwd()

        if workdir.is_relative_to(self._root):
            workdir = self._copy / workdir.relative_to(self._root)
        elif not os.path.isdir(workdir):
            workdir = self._copy
        workdir.mkdir(parents=True, exist_ok=True)
        self._unpack(self._members)
        if not original.is_archive:
            self._link_the_rest()
        return workdir

    def _in_checkout(self, path: str) -> Path:
        """The path in the checkout itself. If the run was a rerun, its paths may lead into its own copy."""
        _, into_copy, name = f"{path}/".partition(f"/{self._draft.original.run.id}/{INPUTS}/code/")
        if into_copy:
            return Path(os.path.normpath(self._root / name))
        return Path(os.path.normpath(path))

    def _differs(self, member: Member) -> bool:
        path = self._root / member.name
        if stat.S_ISLNK(member.mode):
            return not os.path.islink(path)
        try:
            content = path.read_bytes()
        except OSError:
            return True
        return content != member.content

    def _unpack(self, members: list[Member]) -> None:
        for member in members:
            path = self._copy / member.name
            if os.path.lexists(path):
                continue
            if stat.S_ISLNK(member.mode):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.symlink_to(os.fsdecode(member.content))
            else:
                files.write_bytes(path, member.content)
                if member.mode & stat.S_IXUSR:
                    path.chmod(path.stat().st_mode | stat.S_IXUSR)

    def _link_the_rest(self) -> None:
        """Links the large and ignored files, which were never copied. One that is newer than the run is left out."""
        launched_at = self._draft.original.launch["at"]
        for folder, _, _ in list(os.walk(self._copy)):
            with passing_over(OSError):  # that folder of the checkout is gone
                for live in (self._root / Path(folder).relative_to(self._copy)).iterdir():
                    is_new = live.is_file() and live.stat().st_mtime > launched_at and not live.name.startswith(".")
                    link = Path(folder, live.name)
                    if not is_new and not os.path.lexists(link):
                        link.symlink_to(live)
