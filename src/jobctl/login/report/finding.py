"""Picking runs by their state, tags, name, model and date, without opening them all."""

import fnmatch
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from jobctl.core.debug_log import passing_over
from jobctl.core.errors import InputError
from jobctl.core.reconcile.observe import observe
from jobctl.core.state.run_state import RunState
from jobctl.core.store import files, homes, tags
from jobctl.core.store.index import FOLDERS_OF_COST_AND_OUTCOME, Index, Table
from jobctl.core.store.run import Run

_RUNS_AT_ONCE = 500  # bounds the memory


class Labels(NamedTuple):
    """What a run is found by, apart from its state."""

    user: str
    name: str
    created_at: float
    model: str
    tags: list[str]


class Filter(NamedTuple):
    """A run must have one of the states, and all of the tags. None and () let any run pass."""

    states: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    name: str | None = None
    model: str | None = None
    since: float | None = None
    user: str | None = None

    def admits(self, labels: Labels) -> bool:
        if self.user is not None and labels.user != self.user:
            return False
        if self.since is not None and labels.created_at < self.since:
            return False
        has_tags = all(tag in labels.tags for tag in self.tags)
        return has_tags and _fits(labels.name, self.name) and _fits(labels.model, self.model)

    def admits_state(self, state: str) -> bool:
        return not self.states or state in self.states


_LABELS = Table("labels", "1", Labels._make, watches=("launches",))
_FINAL_STATES = Table("states", "1", str, watches=FOLDERS_OF_COST_AND_OUTCOME)


def among(runs: list[Run], wanted: Filter) -> list[RunState]:
    run_states = observe([run for run in runs if wanted.admits(_labels_of(run))])
    return [run_state for run_state in run_states if wanted.admits_state(run_state.training.state)]


def in_home(home: Path, wanted: Filter) -> Iterator[RunState]:
    """Newest first. Only the runs that may pass are opened."""
    all_ids = homes.run_ids(home)
    run_ids = _ids_by_labels(home, all_ids, wanted)
    if not wanted.states:
        yield from _observed(home, run_ids)
        return
    index = Index(_FINAL_STATES, home)
    known_states = {}
    unindexed_ids = set()
    for run_id in all_ids:
        with passing_over(OSError):  # it has had no job, or is private
            if index.holds(run_id):
                known_states[run_id] = index.value(run_id)
            else:
                unindexed_ids.add(run_id)
    run_ids = [run_id for run_id in run_ids if run_id not in known_states or known_states[run_id] in wanted.states]
    for run_state in _observed(home, run_ids):
        run_id = run_state.facts.run.dir.name
        if run_state.is_final and run_id in unindexed_ids:
            index.put(run_id, run_state.training.state)
        if wanted.admits_state(run_state.training.state):
            yield run_state
    index.save()


def _observed(home: Path, run_ids: list[str]) -> Iterator[RunState]:
    runs = homes.newest_among({home: run_ids})
    while True:
        batch = list(itertools.islice(runs, _RUNS_AT_ONCE))
        if not batch:
            return
        yield from observe(batch)


def _ids_by_labels(home: Path, run_ids: list[str], wanted: Filter) -> list[str]:
    index = Index(_LABELS, home)
    admitted = []
    for run_id in run_ids:
        # Passed over: a run still being written, a colleague's private one, one from a newer release.
        with passing_over(InputError, FileNotFoundError, NotADirectoryError, PermissionError):
            if index.holds(run_id):
                labels = index.value(run_id)
            else:
                labels = _labels_of(Run.open(homes.run_dir(home, run_id)))
                index.put(run_id, labels)
            if wanted.admits(labels):
                admitted.append(run_id)
    index.save()
    return admitted


def _labels_of(run: Run) -> Labels:
    record: files.Json = {}
    with passing_over(InputError, PermissionError):  # it can still be found by its name, date and state
        record = run.read_launch(run.last_launch())
    model = record.get("experiment", {}).get("model", {}).get("name") or ""
    return Labels(
        run.identity.user, run.identity.name, run.identity.created_at, model, tags.read(run).applied_to(record)
    )


def _fits(text: str, pattern: str | None) -> bool:
    """A pattern with * or ? must fit all of the text, and any other a part of it. Case is ignored."""
    if pattern is None:
        return True
    text = text.lower()
    pattern = pattern.lower()
    if "*" in pattern or "?" in pattern:
        return fnmatch.fnmatchcase(text, pattern)
    return pattern in text
