"""The words that pass between the supervisor, the rank starter and the program."""

from dataclasses import dataclass
from pathlib import Path

PREFIX = "jobctl-rank "
STARTED, BEAT, SIGNALLED, FROZEN, ENDED = "started", "beat", "signalled", "frozen", "ended"
WROTE, READ_CHECKPOINT = "wrote", "read-checkpoint"  # of a script
HELLO, TERMINATE, FREEZE, DUMP, KILL = "hello", "terminate", "freeze", "dump", "kill"
STACKS_HEADING = "jobctl: no progress, so this rank prints its Python stacks and is aborted"


@dataclass
class Beat:
    """What a program that has joined says of itself."""

    phase: str
    step: int
    count: int = 0
    can_save: bool = False
    stopping: bool = False
    batch_marks: int = 0  # micro-batches begun, plus those ended. Unlike `count`, it is alike on all ranks


def beat_path(node_dir: Path, rank: int) -> Path:
    return node_dir / f"beat-{rank}"
