"""The entries of every run in some homes: from the index where it holds, and else from the record and SLURM."""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from jobctl.core.errors import InputError
from jobctl.core.reconcile.observe import observe
from jobctl.core.state.run_state import RunState
from jobctl.core.store import files, jobs
from jobctl.core.store.run import Run
from jobctl.login.accounting import ledger, ledger_index
from jobctl.login.accounting.ledger import Entry
from jobctl.login.accounting.ledger_index import Stamp

_RUNS_PER_QUERY = 500  # bounds the memory, and the length of sacct's command line
# A colleague's private run, one from a newer release, or a record that lacks a file or a field.
_UNREADABLE = (OSError, InputError, *files.MISREAD)


@dataclass(frozen=True)
class Unread:
    """A run that is missing from the totals."""

    dir: str
    reason: str


@dataclass
class Ledger:
    entries: dict[str, Entry] = field(default_factory=dict)  # by the run's folder, so that a copied home counts once
    unread: list[Unread] = field(default_factory=list)
    stale: bool = False


def read(homes: list[Path]) -> Ledger:
    found = Ledger()
    for home in {os.path.realpath(home): home for home in homes}.values():
        _add_home(found, home)
    return found


def _add_home(found: Ledger, home: Path) -> None:
    began_at, root = time.time(), str(home / "runs")
    stored, index, changed = ledger_index.read(home), {}, {}
    for name in files.names_in(home / "runs"):
        try:
            stamp = ledger_index.stamp_of(f"{root}/{name}")
        except OSError as error:
            missing = isinstance(error, FileNotFoundError | NotADirectoryError)
            has_no_job_yet = (
                missing and error.filename.endswith("/jobs") and not os.path.isdir(f"{root}/{name}/attempts")
            )
            if not has_no_job_yet:
                found.unread.append(_unread(Path(root, name), error))
            continue
        if (known := stored.get(name)) and known.holds(stamp, began_at):
            index[name] = known
            _enter(found, name, known.entry)
        else:
            changed[name] = stamp
    for name, entry, is_final in _read_afresh(found, Path(root), changed):
        _enter(found, name, entry)
        if is_final and (known := ledger_index.indexed(entry, changed[name], began_at)):
            index[name] = known
    if index != stored:
        ledger_index.write(home, index)


def _enter(found: Ledger, name: str, entry: Entry) -> None:
    """Of two copies of a run, the one that went further counts."""
    other = found.entries.get(name)
    if other is None or sum(each.elapsed_s for each in entry.charges) > sum(each.elapsed_s for each in other.charges):
        found.entries[name] = entry


def _read_afresh(found: Ledger, root: Path, changed: dict[str, Stamp]) -> Iterator[tuple[str, Entry, bool]]:
    """Each run's folder and entry, and whether that is final."""
    open_runs = []
    for name in changed:
        try:
            run = _without_scratch(Run.open(root / name))
            if jobs.any_open(run):
                open_runs.append(run)
                continue
        except _UNREADABLE as error:
            if isinstance(error, OSError) or os.path.exists(root / name / "run.json"):  # else it is being written
                found.unread.append(_unread(root / name, error))
            continue
        for run_state, entry in _observe(found, [run]):
            yield name, entry, _is_final(run_state)
    for start in range(0, len(open_runs), _RUNS_PER_QUERY):
        for run_state, entry in _observe(found, open_runs[start : start + _RUNS_PER_QUERY]):
            # sacct may have told us less than it will tell the run's owner.
            is_final = _is_final(run_state) and not any(charge.by_clock for charge in entry.charges)
            yield run_state.facts.run.dir.name, entry, is_final


def _without_scratch(run: Run) -> Run:
    """The cost is all in the record, and a colleague's scratch is often private."""
    return replace(run, identity=replace(run.identity, scratch=None))


def _observe(found: Ledger, runs: list[Run]) -> list[tuple[RunState, Entry]]:
    """SLURM is asked once for them all, unless one cannot be read: that one is found by halving."""
    try:
        seen = [(run_state, ledger.entry_of(run_state)) for run_state in observe(runs)]
    except _UNREADABLE as error:
        if half := len(runs) // 2:
            return _observe(found, runs[:half]) + _observe(found, runs[half:])
        if os.path.lexists(runs[0].dir):  # else it has just been deleted
            found.unread.append(_unread(runs[0].dir, error))
        return []
    found.stale |= any(run_state.staleness for run_state, _ in seen)
    for run_state, _ in seen:
        if flaw := _why_hours_may_be_low(run_state):
            found.unread.append(Unread(str(run_state.facts.run.dir), flaw))
    return seen


def _why_hours_may_be_low(run_state: RunState) -> str | None:
    for key, job in run_state.job_states.items():
        if job.job.submission.is_rebuilt and not job.allocations:
            return f"the record in {run_state.facts.run.dir} is damaged: the hours of its job {key} are lost"
    return None


def _is_final(run_state: RunState) -> bool:
    """A launch that still waits for its job can be cancelled with no trace in jobs/ or launches/."""
    is_whole = not (run_state.facts.damage or any(job.submission.is_rebuilt for job in run_state.facts.jobs))
    has_ended = bool(run_state.facts.training_jobs) and run_state.settled
    return is_whole and has_ended and all(job.is_final for job in run_state.facts.jobs)


def _unread(folder: Path, error: Exception) -> Unread:
    if isinstance(error, OSError):
        return Unread(str(folder), f"{error.filename}: {error.strerror}")
    if isinstance(error, InputError):
        return Unread(str(folder), error.problems[0].cause)
    return Unread(str(folder), f"the record in {folder} is damaged ({error!r})")
