"""Work that is done once for all the runs of a submission."""

import dataclasses
import functools
import json
from pathlib import Path

from jobctl.core.errors import InputError
from jobctl.core.store import checkpoints, digests, homes, packages
from jobctl.login.checks.inspection import SharedChecks
from jobctl.login.checks.likeness import Likeness
from jobctl.login.config.load import LoadedExperiment
from jobctl.login.snapshot import code, data, runtime
from jobctl.login.snapshot.archives import Archive
from jobctl.login.snapshot.readers import Readers
from jobctl.login.submit import parents


class SharedWork:
    def __init__(self) -> None:
        self.checks = SharedChecks()
        self.readers = functools.cache(Readers)
        self.data_copies = data.Copies()
        self.first_copies: dict[tuple[str, str], str] = {}  # the path of a record's file, by name and text
        self.earlier_runs = functools.cache(digests.read)
        self._snapshots: dict[str, code.Snapshot] = {}
        self._parents: dict[tuple[str | None, str | None, Path], parents.NamedCheckpoint | None] = {}

    @functools.cached_property
    def runtime(self) -> Archive:
        return runtime.snapshot()

    @functools.cached_property
    def packages_json(self) -> str:
        return json.dumps(packages.installed(), indent=1)

    def code_of(self, loaded: LoadedExperiment, home: Path) -> code.Snapshot:
        key = Likeness(loaded).of_code
        if key not in self._snapshots:
            self._snapshots[key] = self._without_second_copy(take_code(loaded, home))
        return self._snapshots[key]

    def parent_of(self, loaded: LoadedExperiment, home: Path) -> parents.NamedCheckpoint | None:
        key = (loaded.experiment.start_from, loaded.experiment.model.name, home)
        if key not in self._parents:
            self._parents[key] = parents.locate(loaded, home)
        return self._parents[key]

    def parent_folder(self, loaded: LoadedExperiment, home: Path) -> Path | None:
        """For the checks. What is wrong with the name is raised later, with the other problems before it."""
        try:
            named = self.parent_of(loaded, home)
        except InputError:
            return None
        if named is None:
            return None
        return checkpoints.openable(named.folder)

    def _without_second_copy(self, snapshot: code.Snapshot) -> code.Snapshot:
        """An archive holds the whole project in memory."""
        for earlier in self._snapshots.values():
            if earlier.code.snapshot == snapshot.code.snapshot:
                return dataclasses.replace(snapshot, archive=earlier.archive)
        return snapshot


def take_code(loaded: LoadedExperiment, home: Path) -> code.Snapshot:
    outputs = [home / name for name in homes.FOLDERS]
    if loaded.profile.scratch:
        outputs.append(Path(loaded.profile.scratch))
    return code.take(loaded, outputs, Readers(home / "snapshots"))
