"""Every command on a terminal of 80 columns, in a pipe, and under NO_COLOR."""

import contextlib
import os
import pty
import re
import shutil
import subprocess
import sys

import click
import pytest
from project import REPOSITORY
from rich.cells import cell_len

from jobctl.cli import main

RUN = "my3687rjuwl"
COMMANDS = [
    "status", f"show {RUN}", f"watch {RUN}", f"logs {RUN} -n 1", f"why {RUN}", f"wait {RUN}", f"cancel {RUN}",
    f"eval {RUN}", f"save {RUN}", f"shell {RUN}", f"compare {RUN}", f"diff {RUN} {RUN}", f"rerun {RUN} --dry-run",
    f"report {RUN}", f"export {RUN}", "usage", "clean --dry-run", "list", "init fresh", "estimate llama.json",
    "plan exp.yaml", "prefetch exp.yaml", "submit exp.yaml --local --wait", "run exp.yaml", "show nope",
    "submit exp.yaml resources.gpus=many", f"tag {RUN} baseline", f"delete {RUN} --yes",
]  # fmt: skip
COLOUR = re.compile(r"\x1b\[(?:\d+;)*(?:[349][0-8]|10[0-7])[;m]")
# A path, a command, or a line of a script or a log, which is there to be copied.
UNBROKEN = re.compile(r"(^|[\s\"])/\S+/|^\s*(command|then) |^#|^  \| |^\d{4}-\d\d-\d\d \S+ jobctl: ")


@pytest.fixture
def printed(project, monkeypatch):
    shutil.copytree(REPOSITORY / "tests/core/store/format-1", project.home / "runs")
    shutil.copy(REPOSITORY / "jobs/samples/llama.json", project.dir)
    project.script("print('hello')")
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("TERM", "xterm-256color")

    def invoke(command, terminal=False, **variables):
        reading, writing = pty.openpty() if terminal else os.pipe()
        argv = [sys.executable, "-m", "jobctl", *command.split()]
        shown = b""
        with subprocess.Popen(argv, stdout=writing, stderr=writing, env=os.environ | variables):
            os.close(writing)
            with contextlib.suppress(OSError):  # how a terminal says that it has ended
                while True:
                    block = os.read(reading, 1 << 16)
                    if not block:
                        break
                    shown += block
        os.close(reading)
        return shown.decode()

    return invoke


def too_wide(text):
    return [line for line in text.splitlines() if cell_len(line.rstrip()) > 80 and not UNBROKEN.search(line)]


@pytest.mark.parametrize("command", COMMANDS)
def test_output_fits_80_columns_and_respects_no_color(printed, command):
    shown = printed(command, terminal=True, NO_COLOR="1")
    assert shown.strip()
    assert not re.search("Usage:|Traceback", shown)
    assert not COLOUR.search(shown)
    assert too_wide(click.unstyle(shown)) == []


@pytest.mark.full
@pytest.mark.parametrize("command", COMMANDS)
def test_a_pipe_gets_no_escape_sequence(printed, command):
    assert "\x1b" not in printed(command)


@pytest.mark.parametrize("command", ["status", "watch"])
def test_a_terminal_gets_colours_and_a_pipe_none(printed, command):
    assert COLOUR.search(printed(command, terminal=True))
    assert "\x1b" not in printed(command)


def test_every_help_fits_80_columns():
    context = click.Context(main, info_name="jobctl")
    for name in main.list_commands(context):
        command = main.get_command(context, name)
        assert too_wide(command.get_help(click.Context(command, context, name))) == []
