"""A rerun's data: small sources from their snapshots, and large ones where they lie, if they are unchanged."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from jobctl.core.catalog import input_key
from jobctl.core.store import files, hub_commits, in_place
from jobctl.core.store.spec import DataFile, DataSource
from jobctl.login.config.inputs import Inputs
from jobctl.login.reproduce.differences import sets_of
from jobctl.login.reproduce.rerun_original import Draft, Original
from jobctl.login.snapshot.archives import Archive


@dataclass(frozen=True)
class Named:
    source: DataSource
    key: str  # that names its path in the experiment
    split_key: str | None

    @property
    def section(self) -> str:
        return ".".join(self.key.split(".")[:2])

    def files(self) -> dict[str, DataFile]:
        """By their names in a copy, which sort as their paths do."""
        paths = [os.path.normpath(file.path) for file in self.source.files]
        top = os.path.commonpath([os.path.dirname(path) for path in paths])
        return {os.path.relpath(path, top): file for path, file in zip(paths, self.source.files, strict=True)}


def sources_of(original: Original) -> Iterator[Named]:
    for key, sources in sets_of(original.spec).items():
        written: Any = original.experiment
        for part in key.split(".", 2):
            written = written.get(part, {})
        for index, source in enumerate(sources):
            own, own_key = (written[index], f"{key}.{index}") if isinstance(written, list) else (written, key)
            if isinstance(own, dict):
                yield Named(source, f"{own_key}.name", f"{own_key}.split" if "split" in own else None)
            else:
                yield Named(source, own_key, None)


def restore(draft: Draft) -> list[Archive]:
    """Returns the snapshots that the new run needs."""
    original, needed = draft.original, []
    kept = [each for each in sources_of(original) if not draft.replaces(each.key)]
    for each in kept:
        if not each.source.files and os.path.isabs(each.source.name):
            draft.lacks(f"{each.key}: no earlier stage wrote {each.source.name}", f"add {each.key}=PATH")
        elif hub_commits.of_source(as_it_was_read(original, each.source)).may_move:
            draft.differs("data", each.source.name, "its commit on the hub was not recorded; today's is used")
    local = [(each, original.snapshot(each.source.files[0].snapshot)) for each in kept if each.source.files]
    # An override within train or eval has all of that read again from its paths, so small data needs one too.
    read_again = {each.section for each, copy in local if draft.touches(each.section) or _is_lost(draft, each, copy)}
    for number, (each, copy) in enumerate(local):
        if each.key in original.source.packed:
            _point(draft, each, original.source.unpack(each.key, draft.staging))
        elif copy is None:
            _check_in_place(draft, each)
        else:
            _note_changes(draft, each)
            if each.section in read_again:
                _point(draft, each, _unpack(each, copy, draft.staging / "data" / str(number)))
            else:
                needed.append(copy)
    return needed


def as_it_was_read(original: Original, source: DataSource) -> DataSource:
    commit = original.facts.commit_of(hub_commits.of_source(source))
    return replace(source, revision=commit) if commit and commit != source.revision else source


def compare_replaced(draft: Draft, inputs: Inputs) -> None:
    """A path that the user gives may be a copy of the recorded data, or other data."""
    now = {f"data.eval.{name}".rstrip("."): each for name, each in inputs.eval_data.items()}
    now[f"data.{input_key(draft.original.spec.task)}"] = inputs.train_data
    for key, sources in sets_of(draft.original.spec).items():
        before, after = ([file for each in listed for file in each.files] for listed in (sources, now.get(key, [])))
        if before and draft.touches(key):
            flaws = [_flaw(draft.original, old, new.path) for old, new in zip(before, after, strict=False)]
            if flaw := next(filter(None, flaws), None if len(before) == len(after) else "has other files"):
                draft.differs("data", key, flaw)


def flaw_of(original: Original, source: DataSource) -> str | None:
    """Why its files cannot be trusted where they lay."""
    flaws = (f"{file.path} {flaw}" for file in source.files if (flaw := _flaw(original, file, file.path)))
    return next(flaws, None)


def _is_lost(draft: Draft, named: Named, copy: Archive | None) -> bool:
    return named.key in draft.original.source.packed or (copy is None and bool(named.source.files[0].snapshot))


def _point(draft: Draft, named: Named, folder: Path) -> None:
    names = list(named.files())
    draft.set(named.key, folder / names[0] if len(names) == 1 else folder)
    if named.split_key:  # the copy has only that split
        draft.set(named.split_key, None)


def _unpack(named: Named, copy: Archive, folder: Path) -> Path:
    contents = {member.name: member.content for member in copy.members}
    for name, file in named.files().items():
        files.write_bytes(folder / name, contents[file.member])
    return folder


def _note_changes(draft: Draft, named: Named) -> None:
    if not draft.original.is_archive and flaw_of(draft.original, named.source):
        state = "has changed" if os.path.exists(named.source.files[0].path) else "is gone"
        draft.differs("data", named.source.name, state, held=True)


def _check_in_place(draft: Draft, named: Named) -> None:
    original, source = draft.original, named.source
    is_there = all(os.access(file.path, os.R_OK) for file in source.files)
    if flaw := flaw_of(original, source):
        if draft.force and is_there:
            draft.differs("data", named.key, f"{flaw}, and is used as it is")
        else:
            other = ", or export the run again with --with-inputs" if original.is_archive else ""
            other = ", or --force to use it as it is" if is_there else other
            draft.lacks(
                f"{named.key}: {flaw}, and the run has no copy", f"add {named.key}=PATH for a copy of it{other}"
            )
            return
    if source.files[0].snapshot:  # which is lost, so that one is taken anew
        draft.set(named.key, source.name)


def _flaw(original: Original, file: DataFile, path: str) -> str | None:
    if not os.access(path, os.R_OK):
        return "is not here" if original.is_archive else "is gone, or cannot be read"
    hashed = files.read_json(original.run.launch_dir(original.facts.launch) / in_place.HASHES) or {}
    known, status = vars(file) | hashed.get(file.path, {}), os.stat(path)
    if status.st_size != known["size_bytes"]:
        return f"has {status.st_size} bytes, where the run had {known['size_bytes']}"
    if path == file.path and status.st_mtime == known["modified_at"]:
        return None
    if known["sha256"] is None:
        return "may differ, since the run ended before it was hashed"
    return None if in_place.sha256_of(path) == known["sha256"] else "has other content than the run read"
