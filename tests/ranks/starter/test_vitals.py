import contextlib
import os
import signal
import subprocess
import sys

import pytest
from project import until

from jobctl.core.store import protocol
from jobctl.ranks.starter import vitals


@contextlib.contextmanager
def signs_of(monkeypatch, code, *args):
    """A function that gives the next sign of a program which never beats again."""
    monkeypatch.setattr(vitals, "_LOOK_EVERY_S", 0.1)
    watcher = vitals.Vitals()
    program = subprocess.Popen([sys.executable, "-c", code, *args])
    try:
        yield lambda: watcher.sign({"pid": program.pid})
    finally:
        os.kill(program.pid, signal.SIGKILL)


def test_a_program_that_writes_is_told_from_one_that_is_stopped(monkeypatch):
    code = "import time\nwhile True: open('/dev/null', 'wb').write(bytes(200_000)); time.sleep(0.05)"
    with signs_of(monkeypatch, code) as sign:
        assert until(lambda: sign() == protocol.WRITING)
    with signs_of(monkeypatch, "import os, signal; os.kill(os.getpid(), signal.SIGSTOP)") as sign:
        assert until(lambda: sign() == protocol.STOPPED)


@pytest.mark.full
def test_a_program_that_waits_for_a_frozen_file_system_is_said_to(slurm, monkeypatch, tmp_path):
    """`slurm` is asked for only as a sign of root."""
    image = tmp_path / "image"
    disk = tmp_path / "disk"
    disk.mkdir()
    subprocess.run(["mkfs.ext4", "-q", image, "4M"], check=True)
    subprocess.run(["mount", "-o", "loop", image, disk], check=True)
    subprocess.run(["fsfreeze", "--freeze", disk], check=True)
    try:
        with signs_of(monkeypatch, "import sys; open(sys.argv[1], 'w')", disk / "file") as sign:
            assert until(lambda: sign() == protocol.WAITS_FOR_DISK)
    finally:
        subprocess.run(["fsfreeze", "--unfreeze", disk], check=True)
        subprocess.run(["umount", "--lazy", disk], check=True)
