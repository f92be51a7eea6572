"""What a job reads from the checkout itself: its working directory, and the files that no spec holds."""

import os
import stat
from pathlib import Path

from jobctl.core.debug_log import passing_over
from jobctl.core.store import files
from jobctl.core.store.run import current_user
from jobctl.login.reproduce.differences import flat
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
    def __init__(self, draft: Draft) -> None:
        original = draft.original
        self._draft, self._root, self._copy = draft, Path(original.spec.code.root), draft.staging / "code"
        self._runs_code = bool(original.spec.program or original.spec.runs_own_code or original.spec.services)
        self.snapshot: Archive | None = original.snapshot(original.spec.code.snapshot)
        self._members = self.snapshot.members if self.snapshot else []
        changed = [] if original.is_archive else [each.name for each in self._members if self._differs(each)]
        self._is_usable = not (changed or original.is_archive or original.run.identity.user != current_user())
        if changed and not os.path.isdir(self._root):
            draft.differs("code", str(self._root), "is gone", held=True)
        elif changed:
            draft.differs("code", str(self._root), f"has changed: {code_changes.described(changed)}", held=True)
        if self.snapshot is None and self._runs_code:
            cause = f"the snapshot of the code, {original.run.snapshot(str(original.spec.code.snapshot))}, is gone"
            draft.lacks(cause, "restore it from a backup or an export, or submit the experiment anew")

    def restore(self) -> str:
        """Returns the working directory. A program that opens a relative path must find the recorded file."""
        original = self._draft.original
        workdir, settings = self._in_checkout(original.spec.workdir), flat(original.experiment)
        if self._runs_code and not self._is_usable:
            if workdir.is_relative_to(self._root) or not os.path.isdir(workdir):
                workdir = self._copy / (workdir.relative_to(self._root) if workdir.is_relative_to(self._root) else "")
                workdir.mkdir(parents=True, exist_ok=True)
            self._unpack(self._members)
            if not original.is_archive:
                self._link_the_rest()
        elif not (os.path.isdir(workdir) and self._is_usable):
            workdir = Path.cwd()
        for key in _READ_IN_PLACE:
            if isinstance(path := settings.get(key), str) and (copy := self.recorded(path)) != path:
                self._draft.set(key, copy)
        return str(workdir)

    def recorded(self, path: str) -> str:
        """The snapshot's copy of a file or folder, if the checkout's may differ."""
        live = self._in_checkout(path)
        if self._is_usable or not live.is_relative_to(self._root):
            return str(live)
        name = os.path.relpath(live, self._root)
        members = [each for each in self._members if f"{each.name}/".startswith(f"{name}/")]
        self._unpack(members)
        return str(self._copy / name) if members else str(live)

    def _in_checkout(self, path: str) -> Path:
        """If the run was a rerun itself, the path may lead into its own copy."""
        _, into_copy, name = f"{path}/".partition(f"/{self._draft.original.run.id}/{INPUTS}/code/")
        return Path(os.path.normpath(self._root / name if into_copy else path))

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
        """Large and ignored files were never copied. A file that is newer than the run was no part of it."""
        launched_at = self._draft.original.launch["at"]
        for folder, _, _ in list(os.walk(self._copy)):
            with passing_over(OSError):  # that folder of the checkout is gone
                for live in (self._root / Path(folder).relative_to(self._copy)).iterdir():
                    is_new = live.is_file() and live.stat().st_mtime > launched_at and not live.name.startswith(".")
                    if not (is_new or os.path.lexists(Path(folder, live.name))):
                        Path(folder, live.name).symlink_to(live)
