"""Finding what can be removed, and removing it."""

import os
import re
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from jobctl.core.debug_log import passing_over
from jobctl.core.state import retention
from jobctl.core.state.run_state import RunState
from jobctl.core.store import checkpoints, evaluations, files, jobs, shelf, superseding
from jobctl.core.store.facts import Facts
from jobctl.core.store.run import Run
from jobctl.login.cleanup.clean_uses import Uses
from jobctl.login.snapshot import runtime

OPTIMIZER = "optimizer"
SHARED_DATA = "shared_data"
_ASIDE = re.compile(r"\.(.+)\.[0-9a-f]{8}")
_IN_FLIGHT_S = 86400  # a younger file may belong to a submission that is under way


@dataclass(frozen=True)
class Waste:
    """A file or folder that `clean` may remove."""

    kind: str  # optimizer | checkpoint | data | shared_data | superseded | leftover | snapshot
    path: Path
    run: Run | None = None

    @property
    def parts(self) -> list[Path]:
        if self.kind != OPTIMIZER:
            return [self.path]
        return checkpoints.training_state_in(self.path)


class Spared(NamedTuple):
    run_id: str | None
    path: Path
    reason: str


@dataclass
class Survey:
    """What can be removed, and what is spared although a user might expect it to go."""

    waste: list[Waste] = field(default_factory=list)
    kept: list[Spared] = field(default_factory=list)
    facts_by_folder: dict[Path, Facts] = field(default_factory=dict)

    def has_moved_on(self, run: Run) -> bool:
        """Whether the run was resumed or given an evaluation since it was surveyed."""
        surveyed = self.facts_by_folder[run.dir]
        surveyed_keys = {job.key for job in surveyed.jobs}
        if any(job.key not in surveyed_keys for job in jobs.read_all(run)):
            return True
        return run.last_launch() != surveyed.launch or evaluations.read_all(run) != surveyed.evaluations

    def add_run(self, run_state: RunState, uses: Uses, *, best_optimizer: bool) -> None:
        run = run_state.facts.run
        self.facts_by_folder[run.dir] = run_state.facts
        reason = retention.why_not_to_clean(run_state)
        if reason is None and run.id in uses.later_stage_of:
            reason = f"the later stage {uses.later_stage_of[run.id]} needs it"
        if reason:
            self.kept.append(Spared(run.id, run.storage, reason))
            return
        for waste in _waste_of_run(run_state, best_optimizer):
            other_id = uses.run_naming(waste.path, run)
            if other_id:
                self.kept.append(Spared(run.id, waste.path, f"run {other_id} names it"))
            elif waste.parts and not waste.path.is_symlink():
                self.waste.append(waste)
        if run_state.has_completed and not best_optimizer:
            self._mention_best_optimizer(run_state)

    def _mention_best_optimizer(self, run_state: RunState) -> None:
        run = run_state.facts.run
        best = run_state.facts.checkpoint_at(run_state.best_step)
        if best is None or not best.resumable:
            return
        folder = checkpoints.path(run, best.step)
        if checkpoints.is_a_trainers(folder):
            self.kept.append(Spared(run.id, folder, "the best; --best-optimizer takes its optimizer state"))

    def add_shelf(self, folder: Path, *, whole: bool, is_in_use: bool) -> None:
        """Adds the prepared data that no run will hold any more. Unless `whole`, only that of the runs surveyed.

        A shelf `is_in_use` while a run that may be working on its parts has not ended.
        """
        if not folder.is_dir() or folder.stat().st_uid != os.getuid():
            return
        removed_links = Counter[int]()  # by inode
        for waste in self.waste:
            if waste.kind == "data":
                removed_links.update(path.lstat().st_ino for path in _files_of(waste))
        for path in sorted(folder.iterdir()):
            table = shelf.table_in(path)
            is_finished = not path.name.startswith(".") and table.exists()
            if is_finished:
                status = table.stat()
                is_free = status.st_nlink - removed_links[status.st_ino] == 1
                is_waste = is_free and (whole or removed_links[status.st_ino] > 0)
            else:
                is_waste = whole and not is_in_use
            if is_waste:
                self.waste.append(Waste(SHARED_DATA, path))

    def add_home(self, home: Path, uses: Uses, scratches: set[Path]) -> None:
        for folder in (home / "runs", *scratches):  # what a rerun that was killed had unpacked
            self.waste += [Waste("leftover", path) for path in folder.glob(".rerun.*") if _is_old_and_ours(path)]
        if home in uses.unreadable:
            reason = f"{uses.unreadable[home]} cannot be read, and may name any of them"
            self.kept.append(Spared(None, home / "snapshots", reason))
            return
        names_in_use = {*uses.snapshots, runtime.snapshot().name}
        for path in sorted((home / "snapshots").glob("*.zip*")):
            if path.name not in names_in_use and _is_old_and_ours(path):
                self.waste.append(Waste("snapshot", path))


def freed_bytes(all_waste: list[Waste]) -> list[int]:
    """The room that each removal frees. A file with hard links frees its room only with the last of them."""
    removed_links = Counter[tuple[int, int]]()  # by device and inode
    sizes_bytes = []
    for waste in all_waste:
        size_bytes = 0
        for path in _files_of(waste):
            status = path.lstat()
            removed_links[status.st_dev, status.st_ino] += 1
            if removed_links[status.st_dev, status.st_ino] == status.st_nlink:
                size_bytes += status.st_blocks * 512
        sizes_bytes.append(size_bytes)
    return sizes_bytes


def remove(waste: Waste) -> bool:
    """False if it has come into use."""
    if waste.kind == "snapshot":
        return _remove_snapshot(waste.path)
    if waste.kind == SHARED_DATA and _is_held(waste.path):
        return False
    if waste.kind == OPTIMIZER:
        saved = checkpoints.read(waste.path)
        if saved and waste.run:
            checkpoints.keep_weights_only(waste.run, saved)
    elif waste.path.is_dir():
        checkpoints.discard(waste.path)
    else:
        waste.path.unlink(missing_ok=True)
    return True


def _is_held(entry_folder: Path) -> bool:
    """Whether a run has a link to the table. One that links it a moment later keeps its own all the same."""
    with passing_over(FileNotFoundError):
        return shelf.table_in(entry_folder).stat().st_nlink > 1
    return False


def _remove_snapshot(path: Path) -> bool:
    """A submission renews the date of one that it reuses, and writes one anew that it finds gone."""
    doomed = files.aside(path)
    with passing_over(FileNotFoundError):
        path.rename(doomed)
        if not _is_old_and_ours(doomed):
            doomed.rename(path)
            return False
        doomed.unlink()
    return True


def _waste_of_run(run_state: RunState, best_optimizer: bool) -> Iterator[Waste]:
    facts = run_state.facts
    run = facts.run
    intact_steps = {checkpoint.step for checkpoint in facts.checkpoints if checkpoints.is_intact(run, checkpoint)}
    steps = retention.cleaned_out(run_state, intact_steps, best_optimizer=best_optimizer)
    for step in steps.removed:
        yield Waste("checkpoint", checkpoints.path(run, step), run)
    for step in steps.without_optimizer:
        folder = checkpoints.path(run, step)
        if checkpoints.is_a_trainers(folder):
            yield Waste(OPTIMIZER, folder, run)
    if not facts.spec.program and run.data_dir.is_dir():  # a program's own data/ is no cache of ours
        yield Waste("data", run.data_dir, run)
    for path in superseding.superseded_checkpoints(run):  # the evaluations beside them are part of the record
        yield Waste("superseded", path, run)
    for path in _leftovers(run):
        yield Waste("leftover", path, run)


def _leftovers(run: Run) -> Iterator[Path]:
    if files.names_in(checkpoints.partial_root(run)):
        yield checkpoints.partial_root(run)
    yield from sorted(path for path in run.checkpoints_dir.glob(".*") if _ASIDE.fullmatch(path.name))
    yield from superseding.half_deleted_checkpoints(run)
    for path in sorted(run.storage.glob(".*")):
        aside = _ASIDE.fullmatch(path.name)
        if aside is None or not path.is_dir():
            continue
        original = run.storage / aside[1]
        # A model that was set aside and never replaced is the only copy.
        if original == run.data_dir or original.is_dir():
            yield path


def _is_old_and_ours(path: Path) -> bool:
    status = path.lstat()
    return status.st_uid == os.getuid() and time.time() - status.st_mtime > _IN_FLIGHT_S


def _files_of(waste: Waste) -> Iterator[Path]:
    for part in waste.parts:
        if not part.is_dir() or part.is_symlink():
            yield part
            continue
        for folder, _, names in os.walk(part):
            for name in names:
                yield Path(folder, name)
