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

_START_OF_A_FILE = (0, 0)  # as a Reader's mark


class RawRecord(NamedTuple):
    """A record as it is stored, before its recipe is applied."""

    record: Record
    where: str
    folder: str = ""

    def lot(self, purpose: str) -> float:
        return holdout.lot_of(self.record, purpose)


class SourcePass:
    """One pass over a source. With a `seed`, it takes the source's files in a shuffled order."""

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
        self._source = source
        self._recipe = recipe
        self._node_dir = node_dir
        self._streamed = streamed
        self._files = source.files
        if seed:
            self._files = random.Random(seed).sample(source.files, len(source.files))
        self._start = position
        self._file_index = 0
        self._reader: Reader | None = None
        self._hub_stream: Any = None

    @property
    def position(self) -> Any:
        """The place where a new pass would go on, without reading the earlier records again."""
        if self._reader:
            return self._file_index, self._reader.mark
        if self._hub_stream is not None:
            return self._hub_stream.state_dict()
        return self._start

    def __iter__(self) -> Iterator[RawRecord]:
        if self._source.files:
            return self._from_files()
        return self._from_hub()

    def _from_files(self) -> Iterator[RawRecord]:
        first_index, mark = self._start or (0, _START_OF_A_FILE)
        for index, file in enumerate(self._files[first_index:], first_index):
            self._file_index = index
            self._reader = self._recipe.reader(str(file.found_in(self._node_dir)), file.path, mark)
            folder = os.path.dirname(file.path)
            for where, record in self._reader:
                yield RawRecord(record, where, folder)
            mark = _START_OF_A_FILE

    def _from_hub(self) -> Iterator[RawRecord]:
        rows = self._open_dataset()
        class_names = _class_names(rows)
        rows = _with_undecoded_images(rows)
        if self._streamed:
            self._hub_stream = rows
            if self._start:
                rows.load_state_dict(self._start)
        for number, row in enumerate(rows, 1):
            where = f"{self._source.name}: row {number}"
            if self._start:
                where += " since the restart"
            named_classes = {column: names.get(row[column]) for column, names in class_names.items()}
            yield RawRecord(row | named_classes, where)

    def _open_dataset(self) -> Any:
        source = self._source
        prefetched_folder = source.options.get("saved", "")
        if not os.path.isdir(prefetched_folder):
            return datasets.load_dataset(
                source.name, source.config, split=source.split, revision=source.revision, streaming=self._streamed
            )
        rows = datasets.load_from_disk(prefetched_folder)
        if self._streamed:
            return rows.to_iterable_dataset()
        return rows


def _class_names(rows: Any) -> dict[str, dict[int, str]]:
    """For each column of class labels, the name of each number."""
    names = {}
    for column, feature in (rows.features or {}).items():
        if isinstance(feature, datasets.ClassLabel):
            names[column] = dict(enumerate(feature.names))
    return names


def _with_undecoded_images(rows: Any) -> Any:
    for column, feature in (rows.features or {}).items():
        if isinstance(feature, datasets.Image):
            rows = rows.cast_column(column, datasets.Image(decode=False))
        elif isinstance(getattr(feature, "feature", None), datasets.Image):
            rows = rows.cast_column(column, datasets.List(datasets.Image(decode=False)))
    return rows
