"""One rank's part in a run: it reports progress, agrees on when to save, and commits checkpoints."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from jobctl.core.errors import refuse
from jobctl.core.project import paths
from jobctl.core.state import save_interval
from jobctl.core.store import attempts, checkpoints, protocol, rank_variables, requests, superseding
from jobctl.core.store.checkpoints import Checkpoint
from jobctl.core.store.rank_variables import RankVariables
from jobctl.core.store.run import Run
from jobctl.core.store.spec import SMOKE_PAUSE_STEP
from jobctl.ranks.session import shield
from jobctl.ranks.session.agreement import Agreement
from jobctl.ranks.session.journal import Journal

_LOOK_EVERY_S = 0.2
_PAUSE_AT_EXIT_S = 0.25


@dataclass(frozen=True)
class Verdict:
    """The ranks' common decision after a step."""

    save: bool = False
    by_user: bool = False  # the user has asked for this save
    stop: bool = False
    diverged: bool = False
    enough: bool = False  # training is complete before its last step


class RankContext:
    def __init__(self, rank: int, world_size: int, *, first_on_node: bool) -> None:
        variables = RankVariables.read()
        assert variables.node_dir and variables.log_dir
        self.run = Run.open(variables.run_dir)
        self.spec = paths.read_own_spec(self.run)
        self.launch = variables.launch
        self.job_id = variables.job_id
        self.attempt = variables.attempt or 0  # 0 in an evaluation job
        self.eval_step = variables.eval_step
        self.amendment = variables.amendment or 0
        self.node_dir = variables.node_dir
        self.log_dir = variables.log_dir
        self.resumed_step = variables.resume_step or 0
        self.resume_from: Path | None = None
        if variables.resume_from:
            self.resume_from = Path(variables.resume_from)

        self.rank = rank
        self.world_size = world_size
        self.first_on_node = first_on_node
        self.agreement = Agreement(rank, world_size)
        self._requests: set[str] = set()
        self._requests_read_at = 0.0
        self._saved_at = time.monotonic()
        self._time_between_faults_s = variables.time_between_faults_s
        if world_size > 1:
            _pause_at_exit()

    def begin_at(self, step: int, *, keeps_progress: bool = True) -> None:
        """Opens the journal, whose first heartbeat tells the supervisor that this rank has joined."""
        self.resumed_step = step
        beat_path = protocol.beat_path(self.node_dir, self.rank)
        if self.rank == 0 and self.attempt > 0 and keeps_progress:
            self.journal = Journal(beat_path, self.log_dir, step, attempts.last_progress(self.run, self.launch))
        else:
            self.journal = Journal(beat_path, None, step, None)

    def renumber(self, rank: int, world_size: int, *, in_environment: bool = True) -> None:
        """Takes a new number, as after other ranks have left the job. With a journal open, rank 0 stays rank 0."""
        self.rank = rank
        self.world_size = world_size
        self.agreement = Agreement(rank, world_size)
        if in_environment:
            os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size))

    def agree_after_step(
        self, step: int, *, diverged: bool = False, enough: bool = False, can_save: bool = True
    ) -> Verdict:
        """Reports a finished step, and agrees with the other ranks on what happens after it."""
        self.journal.beat.can_save = can_save
        if self.journal.first_step is None:  # start-up is no work at risk
            self._saved_at = time.monotonic()
        self.journal.reach(step)
        requested = Verdict()
        if self.rank == 0:
            requested = self._requested_verdict()
        save, by_user, stop, diverged, enough = self.agreement.on_any_rank(
            requested.save, requested.by_user, requested.stop, diverged, requested.enough or enough
        )
        return Verdict(save, by_user, stop, diverged, enough)

    @contextlib.contextmanager
    def saving(self, checkpoint: Checkpoint) -> Iterator[Path]:
        """The folder to write into. It becomes the checkpoint once every rank has left the block."""
        self.journal.beat.step = checkpoint.step
        self.journal.enter(attempts.SAVING)
        folder = checkpoints.partial_path(self.run, checkpoint.step)
        folder.mkdir(parents=True, exist_ok=True)
        yield folder
        self.commit(checkpoint)

    def commit(self, checkpoint: Checkpoint) -> None:
        """Makes a checkpoint of what has been written to its partial folder. Call on every rank."""
        self.agreement.barrier()
        if self.first_on_node:
            checkpoints.flush(checkpoints.partial_path(self.run, checkpoint.step))
        self.agreement.barrier()
        if self.rank == 0:
            self._give_its_name(checkpoint)
        self.agreement.barrier()
        if checkpoint.resumable:
            self._clear_save_requests()
        self.end_save(checkpoint)

    def end_save(self, checkpoint: Checkpoint) -> None:
        """Call when training can go on."""
        if checkpoint.resumable:
            self._saved_at = time.monotonic()
            self.journal.note_stall_of_save()
        self.journal.enter(attempts.TRAINING)

    def _give_its_name(self, checkpoint: Checkpoint) -> None:
        script_started_over = 0 < checkpoint.step < self.resumed_step
        if script_started_over:
            superseding.set_aside(self.run, f"before-attempt-{self.attempt}", lambda step: step == checkpoint.step)
        checkpoints.commit(self.run, checkpoint, self.spec.umask)

    def _clear_save_requests(self) -> None:
        answered = requests.saves(self._requests)
        for name in answered:
            requests.remove(self.run, name)
        self._requests -= answered

    def look_again(self) -> None:
        """Has the requests read anew at the next step, since this rank may just have made one itself."""
        self._requests_read_at = 0.0

    def is_halted(self) -> bool:
        """Whether jobctl itself has asked the run to halt. Call on every rank."""
        sees_request = self.rank == 0 and requests.halt(self.launch) in requests.pending(self.run)
        return self.agreement.is_true_on_any_rank(sees_request)

    def is_asked_to_stop(self) -> bool:
        """Whether this rank sees a request to stop, for work in which the ranks need not agree on a step."""
        return self._requested_verdict().stop

    def leave(self, *, stopping: bool) -> None:
        self.journal.beat.stopping = stopping
        self.journal.enter(attempts.FINISHING)

    def _requested_verdict(self) -> Verdict:
        """The verdict by the run's requests and the clock, as this rank sees them."""
        now = time.monotonic()
        if now - self._requests_read_at >= _LOOK_EVERY_S:
            self._requests = requests.pending(self.run)
            self._requests_read_at = now
        pending = self._requests

        must_make_way = requests.make_way(self.attempt) in pending
        stop = requests.is_stopping(self.launch, pending) or must_make_way or self._is_at_smoke_tests_pause()
        by_user = requests.stop(self.launch) in pending or bool(requests.saves(pending))
        save_every_s = self._save_interval_s()
        is_overdue = save_every_s is not None and now - self._saved_at >= save_every_s
        enough = requests.enough(self.launch) in pending
        return Verdict(save=stop or by_user or is_overdue, by_user=by_user, stop=stop, enough=enough)

    def _save_interval_s(self) -> float | None:
        recovery = self.spec.recovery
        stall_s = self.journal.save_stall_s
        if not recovery.learns_save_interval or stall_s is None:
            return recovery.save_every_s
        return save_interval.learned_s(stall_s, self.journal.longest_save_s, self._time_between_faults_s)

    def _is_at_smoke_tests_pause(self) -> bool:
        return self.spec.mode == "smoke" and self.attempt == 1 and self.journal.beat.step == SMOKE_PAUSE_STEP


@functools.cache
def this_rank() -> RankContext:
    """The one context of a process that joins its run for good. A script may both join and attach."""
    if not rank_variables.is_in_a_rank():
        raise refuse("this program was not started by jobctl", "start it with `jobctl submit FILE --local`")
    shield.raise_shield()
    rank = _place("RANK", "SLURM_PROCID", 0)
    rank_on_node = RankVariables.read().rank_on_node
    if rank_on_node is None:  # a launcher or the user's own srun has started this rank
        rank_on_node = _place("LOCAL_RANK", "SLURM_LOCALID", 0)
    context = RankContext(rank, _place("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", 1), first_on_node=rank_on_node == 0)
    context.begin_at(context.resumed_step)
    return context


def has_joined() -> bool:
    """Whether this process has called `this_rank`."""
    return this_rank.cache_info().currsize > 0


@functools.cache
def _pause_at_exit() -> None:
    """Lets a thread of torch's free the last collective's tensors, for which it needs the GIL.

    If it gets the GIL once Python is shutting down, the process aborts, even after `destroy_process_group`.
    """
    atexit.register(time.sleep, _PAUSE_AT_EXIT_S)


def _place(torchs_name: str, slurms_name: str, alone: int) -> int:
    return int(os.environ.get(torchs_name) or os.environ.get(slurms_name) or alone)
