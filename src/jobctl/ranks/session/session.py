"""What `jobctl.join()` gives a script."""

import atexit
import contextlib
from collections.abc import Iterator
from pathlib import Path

from jobctl.core.store.checkpoints import Checkpoint
from jobctl.ranks.session.participant import Verdict, own_participant


class Session:
    def __init__(self) -> None:
        self._participant = participant = own_participant()
        self._verdict = Verdict()
        self.rank: int = participant.rank
        self.world_size: int = participant.world_size
        self.resume_from: Path | None = participant.resume_from
        """The checkpoint to load, or None at the very start."""
        self.step: int = participant.resumed_step
        """The last step that `resume_from` includes, or 0."""
        self.model_dir: Path = participant.run.model_dir
        atexit.register(participant.journal.write_progress)

    def heartbeat(self) -> None:
        """Tells the watchdog that this rank is at work. Any rank may call it at any time."""
        self._participant.journal.stay_alive()

    def should_save(self, step: int, *, loss: float | None = None, max_steps: int | None = None) -> bool:
        """Call on every rank after each step. All get the same answer; on True, write a `checkpoint`."""
        journal = self._participant.journal
        if loss is not None:
            journal.log(step, {"loss": float(loss)})
        journal.max_steps = max_steps or journal.max_steps
        self._verdict = self._participant.confer(step)
        return self._verdict.save or self._verdict.enough

    @contextlib.contextmanager
    def checkpoint(self, step: int) -> Iterator[Path]:
        """Enter on every rank, and write into the folder. If the run must stop, leaving it exits the program."""
        participant, verdict = self._participant, self._verdict
        self._verdict = Verdict()
        # A script's own periodic save may fall on the same step as ours, so all count as the user's.
        evaluate = participant.spec.evaluating is not None and (verdict.by_user or verdict.enough or not verdict.save)
        with participant.saving(Checkpoint(step, participant.launch, self.world_size, evaluate=evaluate)) as folder:
            yield folder
        if verdict.stop or verdict.enough:
            participant.leave(stopping=not verdict.enough)
            raise SystemExit(0)
