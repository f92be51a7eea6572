"""Which checkpoints may go."""

from jobctl.runs.checkpoints import Checkpoint


def surplus(checkpoints: list[Checkpoint], limit: int | None, needed: set[int]) -> list[Checkpoint]:
    """`needed` has the best, the one to resume from, and those that await an evaluation.

    `limit` counts only what the user asked for, so a save for recovery never pushes one of those out.
    """
    wanted = [checkpoint.step for checkpoint in checkpoints if checkpoint.wanted]
    latest = [checkpoint.step for checkpoint in checkpoints[-1:]]
    kept = {*needed, *latest, *(wanted[-limit:] if limit else wanted)}
    return [checkpoint for checkpoint in checkpoints if checkpoint.step not in kept]
