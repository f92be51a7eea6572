"""superseded/: where checkpoints and scores go when training takes another course from an earlier step."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from jobctl.core.store import checkpoints
from jobctl.core.store.run import Run


class Move(NamedTuple):
    original: Path
    kept: Path


def set_aside(run: Run, label: str, is_outdated: Callable[[int], bool], results: Sequence[Path] = ()) -> list[Move]:
    """Moves the checkpoints and evaluations of the outdated steps, and `results`. Nothing is deleted."""
    in_storage = folder(run, label)
    in_record = run.dir / "superseded" / label
    moves = []
    for checkpoint in checkpoints.read_all(run):
        if is_outdated(checkpoint.step):
            path = checkpoints.path(run, checkpoint.step)
            moves.append(Move(path, in_storage / path.name))
    for step in run.evaluated_steps():
        if is_outdated(step):
            path = run.evaluation_dir(step)
            moves.append(Move(path, in_record / "evals" / path.name))
    for path in results:
        if not path.exists():
            continue
        if path.is_relative_to(run.storage):
            moves.append(Move(path, in_storage / path.name))
        else:
            moves.append(Move(path, in_record / path.name))
    for move in moves:
        move.kept.parent.mkdir(parents=True, exist_ok=True)
        move.original.rename(move.kept)
    return moves


def put_back(moves: list[Move]) -> None:
    for move in moves:
        move.kept.rename(move.original)


def folder(run: Run, label: str) -> Path:
    return run.storage / "superseded" / label


def superseded_checkpoints(run: Run) -> list[Path]:
    return sorted(run.storage.glob("superseded/*/checkpoint-*"))


def half_deleted_checkpoints(run: Run) -> list[Path]:
    return sorted(run.storage.glob("superseded/*/.checkpoint-*"))
