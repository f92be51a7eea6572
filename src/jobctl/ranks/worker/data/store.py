"""Data is prepared once in a run, by one rank, and every later attempt and evaluation maps the same files."""

import dataclasses
import functools
import hashlib
import itertools
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import datasets
from datasets.arrow_writer import ArrowWriter

from jobctl.core.data import Record, conformed, holdout
from jobctl.core.data.holdout import HOLDOUT
from jobctl.core.data.recipe import Recipe
from jobctl.core.store import files
from jobctl.core.store.in_place import EarlierStages
from jobctl.core.store.spec import DataSource, JobSpec
from jobctl.ranks.failure import Failure
from jobctl.ranks.session.context import RankContext
from jobctl.ranks.worker import ranks
from jobctl.ranks.worker.data.sources import RawRecord, SourcePass
from jobctl.ranks.worker.health import RowCounts
from jobctl.ranks.worker.tokenizing import DataFitting

_STREAMED_HOLDOUT_ROWS = 1000
_ROWS_A_PULSE = 1000
_SMOKE_ROWS = 2000


def features_of(first: Record) -> Any:
    """The columns' types for records like this one."""
    is_tokenized = "input_ids" in first

    def feature(column: str, value: Any) -> Any:
        if column == "images":
            return datasets.List(datasets.Image())
        if isinstance(value, str):
            return datasets.Value("string")
        if not isinstance(value, list):
            return datasets.Json()
        if is_tokenized:
            return datasets.List(datasets.Value("int64"))
        # Turns differ in their keys, and a type guessed from the first rows would lose those that come later.
        return datasets.List(datasets.Json())

    return datasets.Features({column: feature(column, value) for column, value in first.items()})


def in_memory(records: list[Record]) -> Any:
    return datasets.Dataset.from_list(records, features=features_of(records[0]))


class DataStore:
    """The run's prepared data. Each file is named by a hash of all that it depends on."""

    def __init__(self, context: RankContext, spec: JobSpec, fitting: DataFitting) -> None:
        self.context = context
        self.spec = spec
        self.streamed = bool(spec.data.get("streaming")) or spec.task == "pretrain"
        self.labels: list[str] | None = spec.data.get("labels")
        self._fitting = fitting
        self._folder = context.run.data_dir
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds a copy of the data

    def recipe(self, source: DataSource, *, evaluating: bool) -> Recipe:
        text_field = self.spec.training.get("dataset_text_field")
        traits = self._fitting.traits
        recipe = Recipe(self.spec.task, text_field, self.spec.data, source.options, evaluating=evaluating, model=traits)
        recipe.fit_to_template = self._fitting.fit
        recipe.labels = self.labels
        return recipe

    def training_rows(self) -> Any:
        sources = self.spec.train_data
        threshold = self.holdout_threshold()
        paths = [self._rows_file(source, evaluating=False, held_below=threshold) for source in sources]
        return _joined(sources, paths, "data.train")

    def training_sample(self) -> Any:
        """The first record, which tells a trainer the data's form."""
        source = self.spec.train_data[0]
        path = self._rows_file(source, evaluating=False, most=1)
        return _joined([DataSource(source.name)], [path], "data.train")

    def evaluation_rows(self) -> dict[str, Any]:
        """Each evaluation set, by its name. A lone set has the name ""."""
        max_samples = None
        if self.spec.evaluating:
            max_samples = self.spec.evaluating.max_samples
        sets = {}
        threshold = self.holdout_threshold()
        if threshold:
            name = "holdout" if self.spec.eval_data else ""
            sets[name] = self._held_out_rows(threshold, max_samples)
        most_read = None
        if self.streamed:
            most_read = max_samples
        for name, sources in self.spec.eval_data.items():
            paths = [self._rows_file(source, evaluating=True, most=most_read) for source in sources]
            sets[name] = _joined(sources, paths, "data.eval")
        for name, rows in sets.items():
            if max_samples and max_samples < len(rows):
                sets[name] = _random_subset(rows, max_samples)
        return sets

    def _held_out_rows(self, threshold: float, max_samples: int | None) -> Any:
        most_read = None
        if self.streamed:
            most_read = max_samples or _STREAMED_HOLDOUT_ROWS
        sources = self.spec.train_data
        paths = [self._rows_file(source, evaluating=True, held_below=threshold, most=most_read) for source in sources]
        without_fractions_or_weights = [DataSource(source.name) for source in sources]
        return _joined(without_fractions_or_weights, paths, "data.holdout")

    def holdout_threshold(self) -> float:
        """A record is held out if its lot is below this."""
        wanted: float = self.spec.data.get("holdout") or 0
        if not wanted or self.streamed:
            return wanted

        def find_threshold() -> float:
            lots = []
            for source in self.spec.train_data:
                lots += [raw.lot(HOLDOUT) for raw in self.raw_records(source)]
            return holdout.threshold_among(lots, wanted)

        threshold: float = self.cached("holdout", [], find_threshold)
        return threshold

    def cached(self, kind: str, inputs: Any, work: Callable[[], Any]) -> Any:
        """The result of `work`, a fact about the training data and `inputs`, which is worked out once."""
        path = self._path_for_training_data(kind, inputs, ".json")

        def read_or_work() -> Any:
            if not path.exists():
                files.write_json(path, work())
            return files.read_json(path)

        return ranks.on_first(read_or_work)

    def cached_rows(self, kind: str, inputs: Any, features: Any, work: Callable[[], Iterable[Record]]) -> Any:
        """The rows that `work` makes from the training data and `inputs`, once."""
        path = self._path_for_training_data(kind, inputs, ".arrow")

        def write_if_missing() -> None:
            if not path.exists():
                _write(path, features, work(), ArrowWriter.write)

        ranks.on_first(write_if_missing)
        return datasets.Dataset.from_file(str(path))

    def cached_examples(
        self, rows: Any, inputs: Any, tokenize: Callable[[], tuple[Any, RowCounts | None]]
    ) -> tuple[Any, RowCounts | None]:
        """The examples that `tokenize` makes of the rows, and its counts. `inputs` is all else that it depends on."""
        path = self._path("tokens", [rows.info.description, len(rows), inputs], ".arrow")
        counts_path = path.with_suffix(".json")

        def write_examples() -> None:
            datasets.disable_caching()  # the steps between then go to the node's own disk
            try:
                examples, counts = tokenize()
            finally:
                datasets.enable_caching()
            files.write_json(counts_path, counts or {})
            _write(path, examples.features, examples.with_format("arrow").iter(1000), ArrowWriter.write_table)

        def read_counts() -> Any:
            if not path.exists():
                write_examples()
            return files.read_json(counts_path)

        stored_counts = ranks.on_first(read_counts)
        examples = datasets.Dataset.from_file(str(path))
        if not stored_counts:
            return examples, None
        return examples, RowCounts(**stored_counts)

    def raw_records(self, source: DataSource) -> Iterator[RawRecord]:
        recipe = self.recipe(source, evaluating=False)
        records: Iterable[RawRecord] = SourcePass(source, recipe, self.context.node_dir, streamed=self.streamed)
        if self.spec.mode == "smoke":
            records = itertools.islice(records, _SMOKE_ROWS)
        for number, raw in enumerate(records):
            if number % _ROWS_A_PULSE == 0:
                self.context.journal.pulse()
            yield raw

    def _rows_file(
        self, source: DataSource, *, evaluating: bool, held_below: float = 0, most: int | None = None
    ) -> str | None:
        """The path of the source's prepared rows, or None if it has none. Call on every rank."""
        return ranks.on_first(lambda: self._write_rows(source, evaluating, held_below, most))

    def _write_rows(self, source: DataSource, evaluating: bool, held_below: float, most: int | None) -> str | None:
        path = self._path("rows", [self._identity(source, evaluating), evaluating, held_below, most], ".arrow")
        if path.exists():
            return str(path)
        records = itertools.islice(self._conformed_records(source, evaluating, held_below), most)
        first = next(records, None)
        if first is None:
            return None
        features = features_of(first)
        encoded = (features.encode_example(record) for record in itertools.chain([first], records))
        _write(path, features, encoded, ArrowWriter.write)
        return str(path)

    def _conformed_records(self, source: DataSource, evaluating: bool, held_below: float) -> Iterator[Record]:
        """With a holdout, evaluation takes the records that are held out, and training the others."""
        recipe = self.recipe(source, evaluating=evaluating)
        for raw in self.raw_records(source):
            if held_below:
                is_held_out = raw.lot(HOLDOUT) < held_below
                if is_held_out != evaluating:
                    continue
            record = recipe.apply(*raw)
            if record:
                self._refuse_changed_images(record)
                yield record

    def _refuse_changed_images(self, record: Record) -> None:
        """Images are too many to look at when submitting, so their dates tell."""
        for image in record.get("images", []):
            is_file = isinstance(image, dict) and not image.get("bytes") and image["path"]
            if is_file and self._is_later_edit(os.path.getmtime(image["path"])):
                raise Failure("input_changed", f"{image['path']} has changed since it was submitted")

    def _is_later_edit(self, modified_at: float) -> bool:
        return modified_at > self._submitted_at and not self._earlier_stages.were_running_at(modified_at)

    @functools.cached_property
    def _submitted_at(self) -> float:
        return float(self.context.run.read_launch(self.context.launch)["at"])

    @functools.cached_property
    def _earlier_stages(self) -> EarlierStages:
        return EarlierStages(self.context.run)

    def _identity(self, source: DataSource, evaluating: bool) -> Any:
        """All that a source's prepared rows depend on."""
        recipe = self.recipe(source, evaluating=evaluating)
        code = None
        if recipe.runs_own_code:
            code = self.spec.code.snapshot
        return (
            dataclasses.asdict(source),
            repr(recipe.rules),
            recipe.columns,
            recipe.steps,
            self.spec.data.get("holdout"),
            code,
        )

    def _path_for_training_data(self, kind: str, inputs: Any, suffix: str) -> Path:
        identities = [self._identity(source, evaluating=False) for source in self.spec.train_data]
        return self._path(kind, [identities, inputs], suffix)

    def _path(self, kind: str, inputs: Any, suffix: str) -> Path:
        digest = hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()
        return self._folder / f"{kind}-{digest[:16]}{suffix}"


def _joined(sources: list[DataSource], paths: list[str | None], key: str) -> Any:
    """One dataset of the sources' rows, by their fractions and weights. `key` is the experiment's, for errors."""
    sources_with_rows = [source for source, path in zip(sources, paths, strict=True) if path]
    files_with_rows = [path for path in paths if path]
    if not files_with_rows:
        raise Failure("bad_data", f"{key} is left without a row; see to data.holdout and data.preprocess")
    wholes = [datasets.Dataset.from_file(path) for path in files_with_rows]
    forms = {conformed.describe(rows[0]) for rows in wholes}
    if len(forms) > 1:
        raise Failure("bad_data", f"{' and '.join(source.name for source in sources)} differ in their columns")

    parts = []
    for source, rows in zip(sources_with_rows, wholes, strict=True):
        if source.fraction < 1:
            rows = _random_subset(rows, math.ceil(source.fraction * len(rows)))
        parts.append(rows)
    joined = _mixed(parts, [source.options.get("weight", 0) for source in sources_with_rows])
    # `cached_examples` knows the dataset by this.
    joined.info.description = " ".join(Path(path).stem for path in files_with_rows)
    return joined


def _random_subset(rows: Any, count: int) -> Any:
    """The seed is fixed, so that a smaller subset is part of a larger one."""
    return rows.shuffle(seed=0, keep_in_memory=True).select(range(count))


def _mixed(parts: list[Any], weights: list[float]) -> Any:
    if len(parts) == 1:
        return parts[0]
    if not all(weights):
        return datasets.concatenate_datasets(parts)
    shares = [weight / sum(weights) for weight in weights]
    return datasets.interleave_datasets(parts, shares, seed=0, stopping_strategy="all_exhausted")


def _write(path: Path, features: Any, pieces: Iterable[Any], write: Callable[[Any, Any], None]) -> None:
    """Writes an Arrow file aside and renames it, since evaluation jobs may prepare the same at once."""
    with files.drafted(path) as draft, ArrowWriter(features=features, path=str(draft)) as writer:
        for piece in pieces:
            write(writer, piece)
        writer.finalize()
