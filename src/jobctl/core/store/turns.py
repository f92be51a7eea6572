"""Commands that take turns at something, such as submitting one sweep. A turn is a folder that names its holder."""

import contextlib
import hashlib
import os
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from jobctl.core.debug_log import passing_over
from jobctl.core.errors import JobctlError
from jobctl.core.store import files
from jobctl.core.store.run import Run, current_user

_RENEW_EVERY_S = 10
_ABANDONED_AFTER_S = 120  # unrenewed, by a holder on another machine
_PATIENCE_S = 600


def at_group(home: Path, file: str) -> AbstractContextManager[None]:
    """For submitting or cancelling the sweep or pipeline of one experiment file."""
    name = hashlib.sha256(os.fsencode(f"{current_user()}:{file}")).hexdigest()[:16]
    return _taking_turn(home / "groups" / f".turn-{name}", f"another submission of {file}")


def at_checkpoints(run: Run) -> AbstractContextManager[None]:
    """For `clean` and `delete`, and for the commands that pick a checkpoint and then queue a job for it."""
    return _taking_turn(run.dir / ".turn", f"another `resume`, `eval`, `clean` or `delete` of {run.id}")


def at_tags(run: Run) -> AbstractContextManager[None]:
    return _taking_turn(run.dir / ".turn-tags", f"another `tag` of {run.id}")


def at_copy(run: Run, owner: str) -> AbstractContextManager[None]:
    return _taking_turn(run.dir / f".turn-{owner}", f"another delivery of what {run.id} has written")


def at_tracker(run: Run) -> AbstractContextManager[None]:
    return _taking_turn(run.dir / ".turn-tracker", f"another evaluation of {run.id}")


@contextlib.contextmanager
def _taking_turn(folder: Path, rival: str) -> Iterator[None]:
    """Waits for whoever holds the turn, unless they have died. `rival` says what that may be."""
    holder = f"{os.getpid()}@{os.uname().nodename}@{os.urandom(4).hex()}"
    deadline = time.monotonic() + _PATIENCE_S
    while not _take_or_go_without(folder, holder):
        if time.monotonic() > deadline:
            raise JobctlError(f"{rival} is still at work\n  try again when it has ended")
        _drop_if_abandoned(folder)
        time.sleep(0.1)
    done = threading.Event()
    threading.Thread(target=_keep_renewing, args=(folder / holder, done), daemon=True).start()
    try:
        yield
    finally:
        done.set()
        _drop(folder / holder)


def _take_or_go_without(folder: Path, holder: str) -> bool:
    """On a full disk, `cancel` and `clean` must still work, and their rivals get nowhere."""
    try:
        return _take(folder, holder)
    except OSError as error:
        if files.is_disk_full(error):
            return True
        raise


def _take(folder: Path, holder: str) -> bool:
    """Renaming onto a folder succeeds only if it is empty."""
    draft = files.aside(folder)
    draft.mkdir(parents=True)
    try:
        (draft / holder).touch()
        with passing_over(OSError):
            draft.rename(folder)
            return True
        return False
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _keep_renewing(holder: Path, done: threading.Event) -> None:
    while not done.wait(_RENEW_EVERY_S):
        with passing_over(OSError):
            os.utime(holder)


def _drop_if_abandoned(folder: Path) -> None:
    for name in files.names_in(folder):
        pid, host, _ = name.split("@")
        with passing_over(FileNotFoundError):
            is_stale = time.time() - (folder / name).stat().st_mtime > _ABANDONED_AFTER_S
            if is_stale or has_died(host, int(pid)):
                _drop(folder / name)


def _drop(holder: Path) -> None:
    holder.unlink(missing_ok=True)
    with passing_over(OSError):  # the next holder has it already
        holder.parent.rmdir()


def has_died(host: str, pid: int) -> bool:
    """False for a process on another machine, of which nothing is known."""
    return host == os.uname().nodename and not os.path.exists(f"/proc/{pid}/cwd")
