"""Making a table in parts, on all the CPUs of the job, and together with any other job that wants the same table."""

import contextlib
import hashlib
import json
import math
import multiprocessing
import os
import random
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import datasets

from jobctl.core.debug_log import passing_over
from jobctl.core.store import files, shelf
from jobctl.core.store.files import Json
from jobctl.core.store.shelf import Entry
from jobctl.core.units import counted
from jobctl.ranks.session.context import RankContext
from jobctl.ranks.starter import processes
from jobctl.ranks.worker import heartbeats, ranks

_LEAST_PART_BYTES = 500_000  # under a second of tokenizing
_PARTS_OF_ONE_SIZE = 512
_JOINING = "joining"
_LOOK_EVERY_S = 0.1
_SLOWEST_LOOK_S = 5
_TICK_EVERY_S = 1
_REPORT_EVERY_S = 30

Tick = Callable[[], None]  # to be called as work goes on
MakePart = Callable[[Path, Tick], None]  # fills the file that it is given


class Key(NamedTuple):
    """All that shapes a table."""

    inputs: Any
    is_shared: bool = True  # False where that is not known in full, so that no other run may take the table


class _OvertakenError(Exception):
    """Another job has finished the table, or `clean` has removed its parts."""


def part_bytes(bytes_before: int) -> int:
    """The size of a part that starts here. Later parts are larger, so that no data has more than a few thousand."""
    return max(_LEAST_PART_BYTES, bytes_before // _PARTS_OF_ONE_SIZE)


def cpus_of_rank(context: RankContext) -> int:
    """The CPUs that this rank may keep busy, beside the other ranks of its node."""
    ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    usable = len(os.sched_getaffinity(0))
    limits = [usable, math.ceil((os.cpu_count() or 1) / ranks_here)]
    if context.job_id is None:
        shape = context.spec.shape(evaluating=context.eval_step is not None)
        limits.append(int(shape.srun.get("cpus-per-task") or math.ceil(usable / ranks_here)))
    elif "SLURM_CPUS_PER_TASK" in os.environ:
        limits.append(int(os.environ["SLURM_CPUS_PER_TASK"]))
    else:
        limits.append(int(os.environ.get("SLURM_CPUS_ON_NODE", 1)) // ranks_here)
    users_limit = context.spec.training.get("dataset_num_proc")
    if users_limit:
        limits.append(users_limit)
    return max(1, min(limits))


class Workshop:
    """The work on one table. Call its methods on every rank."""

    def __init__(self, context: RankContext, entry: Entry, activity: str) -> None:
        self._context = context
        self._entry = entry
        self._activity = activity
        self._reported_at = time.monotonic()
        self._made_by_worker = multiprocessing.get_context("fork").RawArray("i", cpus_of_rank(context))
        self._worker = 0  # this process's place in that
        self._part_names: set[str] = set()
        self._has_joined = False

    def make(self, parts: Mapping[str, MakePart]) -> list[Path]:
        """The files of these parts, once all are there. A part's name must say what it holds."""
        self._part_names.update(parts)
        unclaimed, claimed = ranks.on_first(lambda: self._entry.survey(list(parts)))
        left = len(unclaimed) + len(claimed)
        if 0 < left < len(parts):
            self._say(f"{len(parts) - left} of {len(parts)} parts are there already")
        with contextlib.ExitStack() as helpers:
            if left > 1:
                for worker in range(1, min(len(self._made_by_worker), left)):
                    helpers.enter_context(self._helper(worker, parts))
                with passing_over(_OvertakenError), ranks.alone():
                    self._make_unclaimed(parts, reports=True)
            are_all_there = ranks.on_first(lambda: self._see_to_the_rest(parts))
        if not are_all_there:
            raise _OvertakenError
        return [self._entry.part(name) for name in parts]

    def on_first(self, work: Callable[[], Any]) -> Any:
        """As `ranks.on_first`, for work that reads the parts."""

        def result_unless_overtaken() -> list[Any]:
            with passing_over(_OvertakenError), self._minding_others():
                return [work()]
            return []

        results = ranks.on_first(result_unless_overtaken)
        if not results:
            raise _OvertakenError
        return results[0]

    def join(self, write_table: Callable[[Path], Json]) -> None:
        """Has one process, of all the jobs, write the table from its parts."""

        def join_or_wait() -> None:
            began = time.monotonic()
            while self._entry.is_being_made:
                if self._entry.claim(_JOINING):
                    with self._holding(_JOINING) as tick, heartbeats.while_busy(tick):
                        self._entry.finish(write_table)
                    self._has_joined = True
                    return
                self._wait_for([_JOINING], began)

        self.on_first(join_or_wait)

    def say_done(self, elapsed_s: float) -> None:
        made = sum(self._made_by_worker)
        if not (made or self._has_joined):
            self._say("another job has done that")
        elif len(self._part_names) > 1 and self._context.world_size == 1:
            self._say(f"done in {elapsed_s:.1f} s, with {made} of {len(self._part_names)} parts made here")
        else:
            self._say(f"done in {elapsed_s:.1f} s")

    @contextlib.contextmanager
    def _helper(self, worker: int, parts: Mapping[str, MakePart]) -> Iterator[None]:
        """A forked process, which has the tokenizer and the user's code without loading them."""
        process = multiprocessing.get_context("fork").Process(target=self._help, args=(worker, parts))
        process.start()
        try:
            yield
        finally:
            process.kill()
            process.join()

    def _help(self, worker: int, parts: Mapping[str, MakePart]) -> None:
        self._worker = worker
        processes.die_with_parent()
        datasets.disable_progress_bars()
        # The part of a helper that fails or is killed falls to a rank, which then raises the error itself.
        with passing_over(Exception), ranks.alone():
            self._make_unclaimed(parts, reports=False)

    def _make_unclaimed(self, parts: Mapping[str, MakePart], *, reports: bool) -> list[str]:
        """Works until each part is finished or claimed. Returns those that others are still at."""
        is_crowded = False
        chance = random.Random(os.urandom(8))  # the module's own generator is part of a checkpoint
        while True:
            if not self._entry.is_being_made:
                raise _OvertakenError
            unclaimed, claimed = self._entry.survey(list(parts))
            if reports:
                self._report(len(parts) - len(unclaimed) - len(claimed), len(parts))
            if not unclaimed:
                return claimed
            name = unclaimed[0]
            if is_crowded:
                name = chance.choice(unclaimed)
            with self._minding_others():
                is_crowded = not self._entry.claim(name)
                if not is_crowded:
                    self._make_claimed(name, parts[name])

    def _make_claimed(self, name: str, make_part: MakePart) -> None:
        with self._holding(name) as tick:
            if self._entry.part(name).exists():  # it was finished since the survey
                return
            with self._entry.writing(name) as draft:
                make_part(draft, tick)
                self._made_by_worker[self._worker] += 1
        shelf.note_progress(self._context.log_dir)

    def _see_to_the_rest(self, parts: Mapping[str, MakePart]) -> bool:
        """Waits for the others' parts, and takes over those that they abandon. False if it was overtaken."""
        began = time.monotonic()
        with passing_over(_OvertakenError):
            while True:
                claimed = self._make_unclaimed(parts, reports=True)
                if not claimed:
                    return self._entry.is_being_made
                self._wait_for(claimed, began)
        return False

    def _wait_for(self, claimed: list[str], began: float) -> None:
        # A holder that makes no progress loses its claim, so this cannot hide a hang from the watchdog.
        self._context.journal.pulse()
        for name in claimed:
            self._entry.release_if_abandoned(name)
        waited_s = time.monotonic() - began
        time.sleep(min(max(_LOOK_EVERY_S, waited_s / 20), _SLOWEST_LOOK_S))

    @contextlib.contextmanager
    def _holding(self, name: str) -> Iterator[Tick]:
        """The function that keeps the claim alive. The claim is released with the block."""
        ticked_at = -math.inf

        def tick() -> None:
            nonlocal ticked_at
            if time.monotonic() - ticked_at >= _TICK_EVERY_S:
                ticked_at = time.monotonic()
                self._entry.renew(name)
                self._context.journal.pulse()

        try:
            yield tick
        finally:
            self._entry.release(name)

    @contextlib.contextmanager
    def _minding_others(self) -> Iterator[None]:
        """Whoever finishes the table removes its parts, from under those who are still at them."""
        try:
            yield
        except OSError as error:
            if self._entry.is_being_made:
                raise
            raise _OvertakenError from error

    def _report(self, finished: int, total: int) -> None:
        if time.monotonic() - self._reported_at >= _REPORT_EVERY_S:
            self._reported_at = time.monotonic()
            self._say(f"{finished} of {counted(total, 'part')}")

    def _say(self, news: str) -> None:
        if self._context.rank == 0:
            print(f"{self._activity}: {news}")


def obtain(
    context: RankContext, target: Path, activity: str, key: Callable[[], Key], make: Callable[[Workshop], None]
) -> None:
    """Gives the run a table under the name `target`: its own, one from the shelf, or else a new one.

    Call on every rank. So are `key` and `make`, which has the parts made and then joined.
    """
    if ranks.on_first(lambda: files.exists(target)):
        return
    began = time.monotonic()
    its_key = key()
    entry = Entry(Path(ranks.on_first(lambda: str(_place_of(context, its_key)))))

    def take_or_begin() -> bool:
        with heartbeats.while_busy(context.journal.pulse):  # without hard links, it is copied
            if entry.take(target):
                return True
        entry.begin()
        return False

    workshop = Workshop(context, entry, activity)
    while not ranks.on_first(take_or_begin):
        with passing_over(_OvertakenError):
            make(workshop)
    workshop.say_done(time.monotonic() - began)


def _place_of(context: RankContext, key: Key) -> Path:
    folder = None
    if key.is_shared:
        folder = shelf.open_shared(context.run)
    if key.is_shared and folder is None:
        place = shelf.shared_folder(context.run)
        print(f"jobctl: warning: prepared data is not shared among your runs, since {place} is not yours alone")
    # Another release of jobctl may make other rows, and cut them into other parts.
    digest = hashlib.sha256(json.dumps([context.spec.runtime, key.inputs], sort_keys=True).encode()).hexdigest()
    return (folder or shelf.own_folder(context.run)) / digest[:32]
