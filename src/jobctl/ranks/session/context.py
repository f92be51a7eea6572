"""One rank's part in a run: it reports progress, agrees on when to save, and commits checkpoints."""

import contextlib
import functools
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from jobctl.core.errors import refuse
from jobctl.core.project import paths
from jobctl.core.store import attempts, checkpoints, protocol, requests, superseding
from jobctl.core.store.checkpoints import Checkpoint
from jobctl.core.store.run import Run
from jobctl.core.store.spec import SMOKE_PAUSE_STEP
from jobctl.ranks.session import shield
from jobctl.ranks.session.agreement import Agreement
from jobctl.ranks.session.journal import Journal

_LOOK_EVERY_S = 0.2


@dataclass(frozen=True)
class Verdict:
    """The same on every rank."""

    save: bool = False
    by_user: bool = False
    stop: bool = False
    diverged: bool = False
    enough: bool = False  # training is complete before its last step


class RankContext:
    def __init__(self) -> None:
        env = os.environ
        if "JOBCTL_NODE_DIR" not in env:
            raise refuse("this program was not started by jobctl", "start it with `jobctl submit FILE --local`")
        shield.raise_shield()
        self.run = Run.open(Path(env["JOBCTL_RUN_DIR"]))
        self.launch = int(env["JOBCTL_LAUNCH"])
        self.attempt = int(env.get("JOBCTL_ATTEMPT", 0))  # 0 in an evaluation job
        self.spec = paths.read_own_spec(self.run)
        self.rank, self.world_size = int(env["RANK"]), int(env["WORLD_SIZE"])
        self.eval_step = int(env["JOBCTL_EVAL_STEP"]) if "JOBCTL_EVAL_STEP" in env else None
        self.amendment = int(env.get("JOBCTL_AMENDMENT", 0))
        self.first_on_node = (env.get("JOBCTL_RANK_ON_NODE") or env["LOCAL_RANK"]) == "0"
        self.node_dir, self.log_dir = Path(env["JOBCTL_NODE_DIR"]), Path(env["JOBCTL_LOG_DIR"])
        self.job_id = env.get("JOBCTL_JOB_ID")
        self.resume_from = Path(env["JOBCTL_RESUME_FROM"]) if "JOBCTL_RESUME_FROM" in env else None
        self.resumed_step = int(env.get("JOBCTL_RESUME_STEP", 0))
        self.agreement = Agreement(self.rank, self.world_size)
        records = self.rank == 0 and self.attempt > 0
        self.journal = Journal(
            protocol.beat_path(self.node_dir, self.rank),
            self.log_dir if records else None,
            self.resumed_step,
            attempts.last_progress(self.run, self.launch) if records else None,
        )
        self._requests: set[str] = set()
        self._looked_at, self._saved_at = 0.0, time.monotonic()

    def renumber(self, rank: int, world_size: int) -> None:
        """After other ranks have left the job. Rank 0 stays rank 0."""
        self.rank = rank
        self.world_size = world_size
        self.agreement = Agreement(rank, world_size)
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size))

    def agree_after_step(self, step: int, *, diverged: bool = False, enough: bool = False) -> Verdict:
        """Reports a finished step, and settles with the other ranks what happens after it."""
        self.journal.beat.can_save = True
        self.journal.reach(step)
        wish = self._wish() if self.rank == 0 else Verdict()
        return Verdict(*self.agreement.on_any_rank(wish.save, wish.by_user, wish.stop, diverged, wish.enough or enough))

    @contextlib.contextmanager
    def saving(self, checkpoint: Checkpoint) -> Iterator[Path]:
        """The folder to write into. It becomes the checkpoint once every rank has left the block."""
        self.journal.beat.step = checkpoint.step
        self.journal.enter(attempts.SAVING)
        folder = checkpoints.partial_path(self.run, checkpoint.step)
        folder.mkdir(parents=True, exist_ok=True)
        yield folder
        self.agreement.on_any_rank()
        if self.first_on_node:
            checkpoints.flush(folder)
        self.agreement.on_any_rank()
        if self.rank == 0:
            if 0 < checkpoint.step < self.resumed_step:  # a script that has started over
                label = f"before-attempt-{self.attempt}"
                superseding.set_aside(self.run, label, lambda step: step == checkpoint.step)
            checkpoints.commit(self.run, checkpoint, self.spec.umask)
        self.agreement.on_any_rank()
        if checkpoint.resumable:
            self._saved_at = time.monotonic()
            for name in requests.saves(self._requests):
                requests.remove(self.run, name)
            self._requests -= requests.saves(self._requests)
        self.journal.enter(attempts.TRAINING)

    def look_again(self) -> None:
        """This rank may just have made a request itself."""
        self._looked_at = 0.0

    def is_halted(self) -> bool:
        """Call on every rank."""
        return self.agreement.on_any_rank(self.rank == 0 and requests.halt(self.launch) in requests.pending(self.run))[
            0
        ]

    def is_asked_to_stop(self) -> bool:
        """By this rank's own look at the requests, for work in which the ranks need not agree on a step."""
        return self._wish().stop

    def leave(self, *, stopping: bool) -> None:
        self.journal.beat.stopping = stopping
        self.journal.enter(attempts.FINISHING)

    def _wish(self) -> Verdict:
        now = time.monotonic()
        if now - self._looked_at >= _LOOK_EVERY_S:
            self._requests, self._looked_at = requests.pending(self.run), now
        user_stops = requests.stop(self.launch) in self._requests
        stop = requests.is_stopping(self.launch, self._requests) or requests.make_way(self.attempt) in self._requests
        stop |= self.spec.mode == "smoke" and self.attempt == 1 and self.journal.beat.step == SMOKE_PAUSE_STEP
        by_user = user_stops or bool(requests.saves(self._requests))
        every_s = self.spec.recovery.save_every_s
        overdue = every_s is not None and now - self._saved_at >= every_s
        enough = requests.enough(self.launch) in self._requests
        return Verdict(save=stop or by_user or overdue, by_user=by_user, stop=stop, enough=enough)


@functools.cache
def this_rank() -> RankContext:
    """A script may both join and attach."""
    return RankContext()
