"""Finding what can be removed, and removing it."""

import os
import re
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from jobctl.core.debug_log import passing_over
from jobctl.core.state import retention
from jobctl.core.state.run_state import RunState
from jobctl.core.store import checkpoints, evaluations, files, jobs
from jobctl.core.store.facts import Facts
from jobctl.core.store.run import Run
from jobctl.login.cleanup.clean_uses import Uses
from jobctl.login.snapshot import runtime

OPTIMIZER = "optimizer"
_ASIDE = re.compile(r"\.(.+)\.[0-9a-f]{8}")
_IN_FLIGHT_S = 86400  # a younger file may belong to a submission that is under way


@dataclass(frozen=True)
class Waste:
    kind: str  # optimizer | checkpoint | data | superseded | leftover | snapshot
    path: Path
    run: Run | None = None

    @property
    def parts(self) -> list[Path]:
        if self.kind != OPTIMIZER:
            return [self.path]
        return [self.path / name for name in files.names_in(self.path) if name.startswith(checkpoints.TRAINING_STATE)]


@dataclass
class Survey:
    waste: list[Waste] = field(default_factory=list)
    kept: list[tuple[str | None, Path, str]] = field(default_factory=list)  # a run's id, a path, and why
    seen: dict[Path, Facts] = field(default_factory=dict)  # by the run's folder

    def has_moved_on(self, run: Run) -> bool:
        """Whether it was resumed or given an evaluation since it was surveyed."""
        then = self.seen[run.dir]
        has_new_job = {job.key for job in jobs.read_all(run)} - {job.key for job in then.jobs}
        return bool(has_new_job) or run.last_launch() != then.launch or evaluations.read_all(run) != then.evaluations

    def add_run(self, run_state: RunState, uses: Uses, *, best_optimizer: bool) -> None:
        run = run_state.facts.run
        self.seen[run.dir] = run_state.facts
        stage = uses.awaited.get(run.id)
        if reason := retention.why_not_to_clean(run_state) or (stage and f"the later stage {stage} needs it"):
            self.kept.append((run.id, run.storage, reason))
            return
        for each in _of_run(run_state, best_optimizer):
            if user := uses.user_of(each.path, run):
                self.kept.append((run.id, each.path, f"run {user} names it"))
            elif each.parts and not each.path.is_symlink():
                self.waste.append(each)
        best = next((each for each in run_state.facts.checkpoints if each.step == run_state.best_step), None)
        if best and best.resumable and not best_optimizer and run_state.training.state == "completed":
            folder = checkpoints.path(run, best.step)
            if _is_a_trainers(folder):
                self.kept.append((run.id, folder, "the best; --best-optimizer takes its optimizer state"))

    def add_home(self, home: Path, uses: Uses, scratches: set[Path]) -> None:
        for folder in (home / "runs", *scratches):  # what a rerun that was killed had unpacked
            self.waste += [Waste("leftover", path) for path in folder.glob(".rerun.*") if _is_old_and_ours(path)]
        if unreadable := uses.unreadable.get(home):
            self.kept.append((None, home / "snapshots", f"{unreadable} cannot be read, and may name any of them"))
            return
        named = {*uses.snapshots, runtime.snapshot().name}
        for path in sorted((home / "snapshots").glob("*.zip*")):
            if path.name not in named and _is_old_and_ours(path):
                self.waste.append(Waste("snapshot", path))


def freed_bytes(waste: list[Waste]) -> list[int]:
    """By each. A file with hard links frees its room only with the last of them."""
    links, freed = Counter[tuple[int, int]](), []
    for each in waste:
        freed.append(0)
        for path in (inner for part in each.parts for inner in _files_in(part)):
            status = path.lstat()
            links[status.st_dev, status.st_ino] += 1
            freed[-1] += status.st_blocks * 512 * (links[status.st_dev, status.st_ino] == status.st_nlink)
    return freed


def remove(waste: Waste) -> bool:
    """False if it has come into use."""
    if waste.kind == "snapshot":
        return _remove_snapshot(waste.path)
    if waste.kind == OPTIMIZER:
        saved = checkpoints.read(waste.path)
        if saved and waste.run:
            checkpoints.keep_weights_only(waste.run, saved)
    elif waste.path.is_dir():
        checkpoints.discard(waste.path)
    else:
        waste.path.unlink(missing_ok=True)
    return True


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


def _of_run(run_state: RunState, best_optimizer: bool) -> Iterator[Waste]:
    run, spec, saved = run_state.facts.run, run_state.facts.spec, run_state.facts.checkpoints
    intact = {each.step for each in saved if not checkpoints.damage(checkpoints.path(run, each.step), each)}
    removed, stripped = retention.cleaned_out(run_state, intact, best_optimizer=best_optimizer)
    yield from (Waste("checkpoint", checkpoints.path(run, step), run) for step in removed)
    folders = (checkpoints.path(run, step) for step in stripped)
    yield from (Waste(OPTIMIZER, folder, run) for folder in folders if _is_a_trainers(folder))
    if not spec.program and (run.storage / "data").is_dir():  # a program's own data/ is no cache of ours
        yield Waste("data", run.storage / "data", run)
    # The evaluations beside them are part of the record.
    yield from (Waste("superseded", path, run) for path in sorted(run.storage.glob("superseded/*/checkpoint-*")))
    yield from (Waste("leftover", path, run) for path in _leftovers(run))


def _is_a_trainers(folder: Path) -> bool:
    """In a program's own checkpoint, nothing tells the optimizer from the weights."""
    return (folder / "trainer_state.json").exists()


def _leftovers(run: Run) -> Iterator[Path]:
    if files.names_in(checkpoints.partial_root(run)):
        yield checkpoints.partial_root(run)
    yield from sorted(path for path in run.checkpoints_dir.glob(".*") if _ASIDE.fullmatch(path.name))
    yield from sorted(run.storage.glob("superseded/*/.checkpoint-*"))
    for path in sorted(run.storage.glob(".*")):
        found = _ASIDE.fullmatch(path.name)
        # A model that was set aside and never replaced is the only copy.
        if found and path.is_dir() and (found[1] == "data" or (run.storage / found[1]).is_dir()):
            yield path


def _is_old_and_ours(path: Path) -> bool:
    status = path.lstat()
    return status.st_uid == os.getuid() and time.time() - status.st_mtime > _IN_FLIGHT_S


def _files_in(path: Path) -> Iterator[Path]:
    if not path.is_dir() or path.is_symlink():
        yield path
        return
    for folder, _, names in os.walk(path):
        yield from (Path(folder, name) for name in names)
