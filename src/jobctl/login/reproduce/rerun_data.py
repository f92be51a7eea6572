"""A rerun's data: small sources from their snapshots, and large ones where they lie, if they are unchanged."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from jobctl.core.locations import is_local
from jobctl.core.store import files, hub_commits, in_place
from jobctl.core.store.spec import DataFile, DataSource
from jobctl.login.config.inputs import Inputs
from jobctl.login.reproduce.differences import data_sets, sources_by_key
from jobctl.login.reproduce.rerun_original import Draft, Original
from jobctl.login.snapshot.archives import Archive


@dataclass(frozen=True)
class DataEntry:
    """A source of data, and where the experiment names it."""

    source: DataSource
    key: str  # that names its path
    split_key: str | None

    @property
    def section(self) -> str:
        """data.train or data.eval, say."""
        return ".".join(self.key.split(".")[:2])

    @property
    def snapshot_name(self) -> str | None:
        """The snapshot that holds a local source, if it was small enough for one."""
        return self.source.files[0].snapshot

    def files(self) -> dict[str, DataFile]:
        """The source's files by their names in a copy, which sort as their paths do."""
        paths = [os.path.normpath(file.path) for file in self.source.files]
        top = os.path.commonpath([os.path.dirname(path) for path in paths])
        return {os.path.relpath(path, top): file for path, file in zip(paths, self.source.files, strict=True)}


class Flaw(NamedTuple):
    """Why a file cannot be trusted where it lay."""

    path: str
    problem: str

    def __str__(self) -> str:
        return f"{self.path} {self.problem}"


def data_entries(original: Original) -> Iterator[DataEntry]:
    for key, sources in data_sets(original.spec).items():
        written: Any = original.experiment
        for part in key.split(".", 2):
            written = written.get(part, {})
        for index, source in enumerate(sources):
            if isinstance(written, list):
                yield _entry(source, f"{key}.{index}", written[index])
            else:
                yield _entry(source, key, written)


def restore(draft: Draft) -> list[Archive]:
    """Points the draft at the recorded data, and returns the snapshots that the new run needs."""
    original = draft.original
    entries = [entry for entry in data_entries(original) if not draft.replaces(entry.key)]
    for entry in entries:
        _check_recorded(draft, entry)
    local = [(entry, original.snapshot(entry.snapshot_name)) for entry in entries if entry.source.files]
    # An override within train or eval has all of that read again from its paths, so small data needs one too.
    sections_read_again = {
        entry.section for entry, snapshot in local if draft.touches(entry.section) or _is_lost(draft, entry, snapshot)
    }
    needed = []
    for number, (entry, snapshot) in enumerate(local):
        if entry.key in original.source.packed:
            _read_from(draft, entry, original.source.unpack(entry.key, draft.staging))
        elif snapshot is None:
            _check_in_place(draft, entry)
        else:
            _note_changes(draft, entry)
            if entry.section in sections_read_again:
                folder = draft.staging / "data" / str(number)
                _unpack(entry, snapshot, folder)
                _read_from(draft, entry, folder)
            else:
                needed.append(snapshot)
    return needed


def as_it_was_read(original: Original, source: DataSource) -> DataSource:
    """The source at the commit that the original's job found."""
    commit = original.facts.commit_of(hub_commits.source_repository(source))
    if commit and commit != source.revision:
        return replace(source, revision=commit)
    return source


def compare_replaced(draft: Draft, inputs: Inputs) -> None:
    """Notes where a path that the user gives holds other data, and not a copy of the recorded data."""
    original = draft.original
    new_sets = sources_by_key(original.spec.task, inputs.train_data, inputs.eval_data)
    for key, sources in data_sets(original.spec).items():
        old_files = _all_files(sources)
        if old_files and draft.touches(key):
            problem = _first_mismatch(original, old_files, _all_files(new_sets.get(key, [])))
            if problem:
                draft.note_difference("data", key, problem)


def first_flaw(original: Original, source: DataSource) -> Flaw | None:
    for file in source.files:
        problem = _mismatch(original, file, file.path)
        if problem:
            return Flaw(file.path, problem)
    return None


def _entry(source: DataSource, key: str, written: Any) -> DataEntry:
    if not isinstance(written, dict):
        return DataEntry(source, key, split_key=None)
    split_key = f"{key}.split" if "split" in written else None
    return DataEntry(source, f"{key}.name", split_key)


def _all_files(sources: list[DataSource]) -> list[DataFile]:
    data_files = []
    for source in sources:
        data_files += source.files
    return data_files


def _check_recorded(draft: Draft, entry: DataEntry) -> None:
    source = entry.source
    if not source.files and is_local(source.name):
        draft.add_problem(f"{entry.key}: no earlier stage wrote {source.name}", f"add {entry.key}=PATH")
    elif hub_commits.source_repository(as_it_was_read(draft.original, source)).may_move:
        draft.note_difference("data", source.name, "its commit on the hub was not recorded; today's is used")


def _is_lost(draft: Draft, entry: DataEntry, snapshot: Archive | None) -> bool:
    """Whether the data is no longer where the original's spec has it."""
    return entry.key in draft.original.source.packed or (snapshot is None and bool(entry.snapshot_name))


def _read_from(draft: Draft, entry: DataEntry, folder: Path) -> None:
    names = list(entry.files())
    if len(names) == 1:
        draft.set(entry.key, folder / names[0])
    else:
        draft.set(entry.key, folder)
    if entry.split_key:  # the copy has only that split
        draft.set(entry.split_key, None)


def _unpack(entry: DataEntry, snapshot: Archive, folder: Path) -> None:
    contents = {member.name: member.content for member in snapshot.members}
    for name, file in entry.files().items():
        files.write_bytes(folder / name, contents[file.member])


def _note_changes(draft: Draft, entry: DataEntry) -> None:
    if not draft.original.is_archive and first_flaw(draft.original, entry.source):
        change = "has changed" if os.path.exists(entry.source.files[0].path) else "is gone"
        draft.note_difference("data", entry.source.name, change, held=True)


def _check_in_place(draft: Draft, entry: DataEntry) -> None:
    is_there = all(os.access(file.path, os.R_OK) for file in entry.source.files)
    flaw = first_flaw(draft.original, entry.source)
    if flaw and draft.force and is_there:
        draft.note_difference("data", entry.key, f"{flaw}, and is used as it is")
    elif flaw:
        remedy = f"add {entry.key}=PATH for a copy of it"
        if is_there:
            remedy += ", or --force to use it as it is"
        elif draft.original.is_archive:
            remedy += ", or export the run again with --with-inputs"
        draft.add_problem(f"{entry.key}: {flaw}, and the run has no copy", remedy)
        return
    if entry.snapshot_name:  # which is lost, so that one is taken anew
        draft.set(entry.key, entry.source.name)


def _first_mismatch(original: Original, old_files: list[DataFile], new_files: list[DataFile]) -> str | None:
    for old, new in zip(old_files, new_files, strict=False):
        problem = _mismatch(original, old, new.path)
        if problem:
            return problem
    if len(old_files) != len(new_files):
        return "has other files"
    return None


def _mismatch(original: Original, file: DataFile, path: str) -> str | None:
    """How the file at `path` differs from the one that the original read, if it does."""
    if not os.access(path, os.R_OK):
        return original.words_for_missing
    hashed_in_job = files.read_json(original.run.launch_dir(original.facts.launch) / in_place.HASHES) or {}
    recorded = vars(file) | hashed_in_job.get(file.path, {})
    now = os.stat(path)
    if now.st_size != recorded["size_bytes"]:
        return f"has {now.st_size} bytes, where the run had {recorded['size_bytes']}"
    if path == file.path and now.st_mtime == recorded["modified_at"]:
        return None
    if recorded["sha256"] is None:
        return "may differ, since the run ended before it was hashed"
    if in_place.sha256_of(path) != recorded["sha256"]:
        return "has other content than the run read"
    return None
