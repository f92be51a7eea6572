"""The words that pass between the supervisor, the rank starter and the program."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

# A rank starter's reports. Each is one line: PREFIX, then JSON with the rank's number and one of these as "sign".
PREFIX = "jobctl-rank "
STARTED = "started"
BEAT = "beat"
SIGNALLED = "signalled"  # it has received SIGTERM
FROZEN = "frozen"  # its answer to FREEZE
ENDED = "ended"
WROTE = "wrote"  # a user's script has written something
READ_CHECKPOINT = "read-checkpoint"  # a user's script has read a checkpoint of its own
# Of a program that has joined, while it sends no heartbeat.
STOPPED = "stopped"
WRITING = "writing"
WAITS_FOR_DISK = "waits-for-disk"

# The supervisor's orders, one to a line.
HELLO = "hello"  # shows that the site passes input on to the tasks
TERMINATE = "terminate"
FREEZE = "freeze"
DUMP = "dump"  # print the Python stacks, and abort
KILL = "kill"
SIGNAL = "signal-"  # and a number: for a batch script's own shell

HOOK_FOLDER = "jobctl-hook"
TRAINING_MARK = "training"  # in that folder while a trainer is joined; sitecustomize.py has this name too
FAILED_COMMANDS = "failed-commands.txt"  # in the attempt's folder: lines of an exit code and a batch script's command

STACKS_HEADING = "jobctl: no progress, so this rank prints its Python stacks and is aborted"


@dataclass
class Beat:
    """The heartbeat of a program that has joined its run."""

    phase: str
    step: int
    count: int = 0
    can_save: bool = False
    stopping: bool = False
    batch_marks: int = 0  # micro-batches begun, plus those ended. Unlike `count`, it is alike on all ranks
    awaits_kill: bool = False  # it has saved, and must not run any more of its program
    has_left: bool = False  # its `train()` is over, and it is a plain script again
    pid: int | None = None


def beat_path(node_dir: Path, rank: int) -> Path:
    return node_dir / f"beat-{rank}"


def hook_dir(node_dir: Path) -> Path:
    return node_dir / HOOK_FOLDER


def first_beat_path(node_dir: Path) -> Path:
    """That of the lowest rank on the node. Until a rank has joined, the path leads to nothing."""
    ranks = [int(path.name.removeprefix("beat-")) for path in node_dir.glob("beat-*")]
    return beat_path(node_dir, min(ranks, default=0))
