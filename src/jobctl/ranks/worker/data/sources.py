"""One pass over a source's records as they are stored, in files or on the hub."""

import os
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import datasets

from jobctl.core.data import Record, holdout
from jobctl.core.data.formats import Reader
from jobctl.core.data.recipe import Recipe
from jobctl.core.store.spec import DataSource


class RawRecord(NamedTuple):
    record: Record
    where: str
    folder: str = ""

    def lot(self, purpose: str) -> float:
        return holdout.lot_of(self.record, purpose)


class SourcePass:
    """`position` is where a new one would go on, without reading the earlier records again."""

    def __init__(
        self,
        source: DataSource,
        recipe: Recipe,
        node_dir: Path,
        *,
        streamed: bool,
        seed: str = "",
        position: Any = None,
    ) -> None:
        self.source, self.recipe, self.node_dir, self.streamed = source, recipe, node_dir, streamed
        self._files = random.Random(seed).sample(source.files, len(source.files)) if seed else source.files
        self._start, self._index = position, 0
        self._reader: Reader | None = None
        self._hub: Any = None

    @property
    def position(self) -> Any:
        if self._reader:
            return self._index, self._reader.mark
        return self._start if self._hub is None else self._hub.state_dict()

    def __iter__(self) -> Iterator[RawRecord]:
        return self._from_files() if self.source.files else self._from_hub()

    def _from_files(self) -> Iterator[RawRecord]:
        first, mark = self._start or (0, (0, 0))
        for index, file in enumerate(self._files[first:], first):
            self._index, start = index, mark if index == first else (0, 0)
            copy, folder = str(file.found_in(self.node_dir)), os.path.dirname(file.path)
            self._reader = self.recipe.reader(copy, file.path, start)
            yield from (RawRecord(record, where, folder) for where, record in self._reader)

    def _from_hub(self) -> Iterator[RawRecord]:
        source = self.source
        if os.path.isdir(saved := source.options.get("saved", "")):
            rows = datasets.load_from_disk(saved)
            rows = rows.to_iterable_dataset() if self.streamed else rows
        else:
            rows = datasets.load_dataset(
                source.name, source.config, split=source.split, revision=source.revision, streaming=self.streamed
            )
        classes = {}
        for column, feature in (rows.features or {}).items():
            if isinstance(feature, datasets.ClassLabel):
                classes[column] = dict(enumerate(feature.names))
            elif isinstance(feature, datasets.Image):
                rows = rows.cast_column(column, datasets.Image(decode=False))
            elif isinstance(getattr(feature, "feature", None), datasets.Image):
                rows = rows.cast_column(column, datasets.List(datasets.Image(decode=False)))
        if self.streamed:
            self._hub = rows
            if self._start:
                rows.load_state_dict(self._start)
        for number, row in enumerate(rows, 1):
            named = {column: names.get(row[column]) for column, names in classes.items()}
            yield RawRecord(row | named, f"{source.name}: row {number}{' since the restart' if self._start else ''}")
