"""The entries of every run in some homes: from the index where it holds, and else from the record and SLURM."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import jobctl
from jobctl.core.errors import InputError
from jobctl.core.reconcile.observe import observe
from jobctl.core.state.run_state import RunState
from jobctl.core.store import files, homes, jobs
from jobctl.core.store.index import FOLDERS_OF_COST_AND_OUTCOME, Index, Table
from jobctl.core.store.run import Run, has_had_no_job, is_run_dir
from jobctl.login.accounting import deleted
from jobctl.login.accounting.ledger import Entry, entry_from_json, entry_of

_RUNS_PER_QUERY = 500  # bounds the memory, and the length of sacct's command line
# A colleague's private run, one from a newer release, or a record that lacks a file or a field.
_UNREADABLE = (OSError, InputError, *files.MISREAD)
_FINAL_ENTRIES = Table("usage", f"6/{jobctl.__version__}", entry_from_json, watches=FOLDERS_OF_COST_AND_OUTCOME)


@dataclass(frozen=True)
class Unread:
    """A run that is missing from the totals."""

    dir: str
    reason: str


@dataclass
class Ledger:
    """The entries of some homes, and what is missing from them."""

    entries: dict[str, Entry] = field(default_factory=dict)  # by the run's folder, so that a copied home counts once
    unread: list[Unread] = field(default_factory=list)
    stale: bool = False

    def add(self, run_id: str, entry: Entry) -> None:
        """Of two copies of a run, the one that went further counts."""
        other = self.entries.get(run_id)
        if other is None or entry.elapsed_s > other.elapsed_s:
            self.entries[run_id] = entry

    def add_unread(self, folder: Path, error: Exception) -> None:
        if isinstance(error, OSError):
            reason = f"{error.filename}: {error.strerror}"
        elif isinstance(error, InputError):
            reason = error.problems[0].cause
        else:
            reason = f"the record in {folder} is damaged ({error!r})"
        self.unread.append(Unread(str(folder), reason))


class _FreshEntry(NamedTuple):
    run_id: str  # the name of its folder
    entry: Entry
    is_final: bool


def read(searched: list[Path]) -> Ledger:
    ledger = Ledger()
    by_real_path = {os.path.realpath(home): home for home in searched}
    for home in by_real_path.values():
        _add_home(ledger, home)
        _add_deleted_runs(ledger, home)
    return ledger


def _add_deleted_runs(ledger: Ledger, home: Path) -> None:
    for run_id in homes.deleted_ids(home):
        path = homes.deleted_file(home, run_id)
        try:
            ledger.add(run_id, deleted.read(path))
        except _UNREADABLE as error:
            ledger.add_unread(path, error)


def _add_home(ledger: Ledger, home: Path) -> None:
    index = Index(_FINAL_ENTRIES, home)
    unindexed_ids = []
    for run_id in homes.run_ids(home):
        try:
            is_indexed = index.holds(run_id)
        except OSError as error:
            folder = homes.run_dir(home, run_id)
            is_missing = isinstance(error, FileNotFoundError | NotADirectoryError)
            if not (is_missing and has_had_no_job(folder)):
                ledger.add_unread(folder, error)
            continue
        if is_indexed:
            ledger.add(run_id, index.value(run_id))
        else:
            unindexed_ids.append(run_id)
    for fresh in _read_afresh(ledger, home, unindexed_ids):
        ledger.add(fresh.run_id, fresh.entry)
        if fresh.is_final:
            index.put(fresh.run_id, fresh.entry)
    index.save()


def _read_afresh(ledger: Ledger, home: Path, run_ids: list[str]) -> Iterator[_FreshEntry]:
    """The runs whose jobs are all accounted are read one by one. SLURM is asked about the others in batches."""
    open_runs = []
    for run_id in run_ids:
        folder = homes.run_dir(home, run_id)
        try:
            run = _without_scratch(Run.open(folder))
            has_open_job = jobs.any_open(run)
        except _UNREADABLE as error:
            if isinstance(error, OSError) or is_run_dir(folder):  # else it is being written
                ledger.add_unread(folder, error)
            continue
        if has_open_job:
            open_runs.append(run)
        else:
            yield from _observe(ledger, [run])
    for start in range(0, len(open_runs), _RUNS_PER_QUERY):
        for fresh in _observe(ledger, open_runs[start : start + _RUNS_PER_QUERY]):
            # sacct may have told us less than it will tell the run's owner.
            lacks_rows = any(charge.by_clock for charge in fresh.entry.charges)
            yield fresh._replace(is_final=fresh.is_final and not lacks_rows)


def _without_scratch(run: Run) -> Run:
    """The cost is all in the record, and a colleague's scratch is often private."""
    return replace(run, identity=replace(run.identity, scratch=None))


def _observe(ledger: Ledger, runs: list[Run]) -> list[_FreshEntry]:
    """SLURM is asked once for them all, unless one cannot be read: that one is found by halving."""
    try:
        run_states = observe(runs)
        entries = [entry_of(run_state) for run_state in run_states]
    except _UNREADABLE as error:
        if len(runs) > 1:
            half = len(runs) // 2
            return _observe(ledger, runs[:half]) + _observe(ledger, runs[half:])
        if os.path.lexists(runs[0].dir):  # else it has just been deleted
            ledger.add_unread(runs[0].dir, error)
        return []
    fresh_entries = []
    for run_state, entry in zip(run_states, entries, strict=True):
        folder = run_state.facts.run.dir
        if run_state.staleness:
            ledger.stale = True
        flaw = _why_hours_may_be_low(run_state)
        if flaw:
            ledger.unread.append(Unread(str(folder), flaw))
        fresh_entries.append(_FreshEntry(folder.name, entry, run_state.is_final))
    return fresh_entries


def _why_hours_may_be_low(run_state: RunState) -> str | None:
    for key, job in run_state.job_states.items():
        if job.job.submission.is_rebuilt and not job.allocations:
            return f"the record in {run_state.facts.run.dir} is damaged: the hours of its job {key} are lost"
    return None
