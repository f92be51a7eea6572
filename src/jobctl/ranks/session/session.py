"""The session that `jobctl.join()` gives a script."""

from __future__ import annotations

import atexit
import contextlib
from collections.abc import Iterator
from pathlib import Path

from jobctl.core.store.checkpoints import Checkpoint
from jobctl.ranks.session.context import Verdict, this_rank


class Session:
    def __init__(self) -> None:
        context = this_rank()
        self._context = context
        self._verdict = Verdict()
        self.rank: int = context.rank
        self.world_size: int = context.world_size
        self.resume_from: Path | None = context.resume_from
        """The checkpoint to load, or None at the very start."""
        self.step: int = context.resumed_step
        """The last step that `resume_from` includes, or 0."""
        self.model_dir: Path = context.run.model_dir
        atexit.register(context.journal.write_progress)

    def heartbeat(self) -> None:
        """Tells the watchdog that this rank is at work. Any rank may call it at any time."""
        self._context.journal.stay_alive()

    def should_save(self, step: int, *, loss: float | None = None, max_steps: int | None = None) -> bool:
        """Call on every rank after each step. All get the same answer; on True, write a `checkpoint`."""
        journal = self._context.journal
        if loss is not None:
            journal.log(step, {"loss": float(loss)})
        if max_steps:
            journal.max_steps = max_steps
        self._verdict = self._context.agree_after_step(step)
        return self._verdict.save or self._verdict.enough

    @contextlib.contextmanager
    def checkpoint(self, step: int) -> Iterator[Path]:
        """Enter on every rank, and write into the folder. If the run must stop, leaving it exits the program."""
        context = self._context
        verdict = self._verdict
        self._verdict = Verdict()
        # A script's own periodic save may fall on the same step as ours, so all count as the user's.
        is_only_for_recovery = verdict.save and not verdict.by_user and not verdict.enough
        evaluate = context.spec.evaluating is not None and not is_only_for_recovery
        with context.saving(Checkpoint(step, context.launch, self.world_size, evaluate=evaluate)) as folder:
            yield folder
        if verdict.stop or verdict.enough:
            context.leave(stopping=not verdict.enough)
            raise SystemExit(0)
