"""superseded/: where checkpoints and scores go when training takes another course from an earlier step."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from jobctl.core.store import checkpoints, files
from jobctl.core.store.run import Run


class Move(NamedTuple):
    original: Path
    kept: Path


def set_aside(run: Run, label: str, is_outdated: Callable[[int], bool], results: Sequence[Path] = ()) -> list[Move]:
    """Moves the checkpoints and evaluations of the outdated steps, and `results`. Nothing is deleted."""
    in_storage = folder(run, label)
    in_record = run.dir / "superseded" / label
    saved = [checkpoints.path(run, each.step) for each in checkpoints.read_all(run) if is_outdated(each.step)]
    scored = [run.evaluation_dir(step) for step in files.numbers_in(run.dir / "evals") if is_outdated(step)]
    moves = [Move(path, in_storage / path.name) for path in saved]
    moves += [Move(path, in_record / "evals" / path.name) for path in scored]
    for path in filter(Path.exists, results):
        moves.append(Move(path, (in_storage if path.is_relative_to(run.storage) else in_record) / path.name))
    for move in moves:
        move.kept.parent.mkdir(parents=True, exist_ok=True)
        move.original.rename(move.kept)
    return moves


def put_back(moves: list[Move]) -> None:
    for move in moves:
        move.kept.rename(move.original)


def folder(run: Run, label: str) -> Path:
    return run.storage / "superseded" / label
