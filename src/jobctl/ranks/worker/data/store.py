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
from jobctl.ranks.session.context import RankContext
from jobctl.ranks.worker import ranks
from jobctl.ranks.worker.data.sources import RawRecord, SourcePass
from jobctl.ranks.worker.failure import Failure
from jobctl.ranks.worker.tokenizing import DataFitting

_STREAMED_HOLDOUT_ROWS = 1000
_ROWS_A_PULSE = 1000
_SMOKE_ROWS = 2000


def features_of(first: Record) -> Any:
    """Turns differ in their keys, and a type guessed from the first rows would lose those that come later."""

    def feature(column: str, value: Any) -> Any:
        if column == "images":
            return datasets.List(datasets.Image())
        if isinstance(value, list):
            return datasets.List(datasets.Value("int64") if "input_ids" in first else datasets.Json())
        return datasets.Value("string") if isinstance(value, str) else datasets.Json()

    return datasets.Features({column: feature(column, value) for column, value in first.items()})


def in_memory(records: list[Record]) -> Any:
    return datasets.Dataset.from_list(records, features=features_of(records[0]))


class DataStore:
    def __init__(self, context: RankContext, spec: JobSpec, fitting: DataFitting) -> None:
        self._fitting = fitting
        self.context, self.spec = context, spec
        self.streamed = bool(self.spec.data.get("streaming")) or self.spec.task == "pretrain"
        self.labels: list[str] | None = self.spec.data.get("labels")
        self._folder = context.run.storage / "data"
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds a copy of the data

    def recipe(self, source: DataSource, *, evaluating: bool) -> Recipe:
        text_field = self.spec.training.get("dataset_text_field")
        traits = self._fitting.traits
        recipe = Recipe(self.spec.task, text_field, self.spec.data, source.options, evaluating=evaluating, model=traits)
        recipe.fit_to_template = self._fitting.fit
        recipe.labels = self.labels
        return recipe

    def training_rows(self) -> Any:
        threshold = self.holdout_threshold()
        parts = [self._rows(source, evaluating=False, held_below=threshold) for source in self.spec.train_data]
        return self._joined(self.spec.train_data, parts, "data.train")

    def training_sample(self) -> Any:
        """The first record, which tells a trainer the data's form."""
        source = self.spec.train_data[0]
        first = ranks.on_first(lambda: self._write_rows(source, False, 0, 1))
        return self._joined([DataSource(source.name)], [first], "data.train")

    def evaluation_rows(self) -> dict[str, Any]:
        rule, sets = self.spec.evaluating, {}
        most = rule.max_samples if rule else None
        if threshold := self.holdout_threshold():
            enough = (most or _STREAMED_HOLDOUT_ROWS) if self.streamed else None
            parts = [
                self._rows(each, evaluating=True, held_below=threshold, most=enough) for each in self.spec.train_data
            ]
            whole = [DataSource(each.name) for each in self.spec.train_data]
            sets["holdout" if self.spec.eval_data else ""] = self._joined(whole, parts, "data.holdout")
        for name, sources in self.spec.eval_data.items():
            parts = [self._rows(each, evaluating=True, most=most if self.streamed else None) for each in sources]
            sets[name] = self._joined(sources, parts, "data.eval")
        return {
            name: rows.shuffle(seed=0, keep_in_memory=True).select(range(most)) if most and most < len(rows) else rows
            for name, rows in sets.items()
        }

    def holdout_threshold(self) -> float:
        """A record is held out if its lot is below this."""
        wanted: float = self.spec.data.get("holdout") or 0
        if not wanted or self.streamed:
            return wanted

        def find() -> float:
            lots = [raw.lot(HOLDOUT) for source in self.spec.train_data for raw in self.raw(source)]
            return holdout.threshold_among(lots, wanted)

        threshold: float = self.cached("holdout", [], find)
        return threshold

    def cached(self, kind: str, inputs: Any, work: Callable[[], Any]) -> Any:
        """A fact about the training data and `inputs`."""
        path = self._path_for_training_data(kind, inputs, ".json")

        def find() -> Any:
            if not path.exists():
                files.write_json(path, work())
            return files.read_json(path)

        return ranks.on_first(find)

    def cached_rows(self, kind: str, inputs: Any, features: Any, work: Callable[[], Iterable[Record]]) -> Any:
        """Rows that are made from the training data and `inputs`."""
        path = self._path_for_training_data(kind, inputs, ".arrow")

        def make() -> None:
            if not path.exists():
                _write(path, features, work(), ArrowWriter.write)

        ranks.on_first(make)
        return datasets.Dataset.from_file(str(path))

    def tokens(self, rows: Any, inputs: Any, work: Callable[[], tuple[Any, files.Json]]) -> tuple[Any, files.Json]:
        """What `work` makes of the rows, with its counts. `inputs` is all else that it depends on."""
        path = self._path("tokens", [rows.info.description, len(rows), inputs], ".arrow")

        def make() -> Any:
            if not path.exists():
                datasets.disable_caching()  # the steps between then go to the node's own disk
                try:
                    made, counts = work()
                finally:
                    datasets.enable_caching()
                files.write_json(path.with_suffix(".json"), counts)
                _write(path, made.features, made.with_format("arrow").iter(1000), ArrowWriter.write_table)
            return files.read_json(path.with_suffix(".json")) or {}

        counts = ranks.on_first(make)
        return datasets.Dataset.from_file(str(path)), counts

    def raw(self, source: DataSource) -> Iterator[RawRecord]:
        recipe = self.recipe(source, evaluating=False)
        records = SourcePass(source, recipe, self.context.node_dir, streamed=self.streamed)
        for number, raw in enumerate(itertools.islice(records, _SMOKE_ROWS if self.spec.mode == "smoke" else None)):
            if number % _ROWS_A_PULSE == 0:
                self.context.journal.pulse()
            yield raw

    def _rows(
        self, source: DataSource, *, evaluating: bool, held_below: float = 0, most: int | None = None
    ) -> str | None:
        return ranks.on_first(lambda: self._write_rows(source, evaluating, held_below, most))

    def _write_rows(self, source: DataSource, evaluating: bool, held_below: float, most: int | None) -> str | None:
        """The file's path, or None if there are no rows. Evaluation takes those held out, and training the others."""
        path = self._path("rows", [self._identity(source, evaluating), evaluating, held_below, most], ".arrow")
        if not path.exists():
            recipe = self.recipe(source, evaluating=evaluating)
            own = (raw for raw in self.raw(source) if not held_below or (raw.lot(HOLDOUT) < held_below) == evaluating)
            conformed_rows = itertools.islice(filter(None, itertools.starmap(recipe.apply, own)), most)
            records = map(self._with_unchanged_images, conformed_rows)
            if (first := next(records, None)) is None:
                return None
            features = features_of(first)
            _write(path, features, map(features.encode_example, itertools.chain([first], records)), ArrowWriter.write)
        return str(path)

    def _with_unchanged_images(self, record: Record) -> Record:
        """They are too many to look at when submitting, so their dates tell."""
        for image in record.get("images", []):
            path = image["path"] if isinstance(image, dict) and not image.get("bytes") else None
            if path and self._is_edit(os.path.getmtime(path)):
                raise Failure("input_changed", f"{path} has changed since it was submitted")
        return record

    @functools.cached_property
    def _is_edit(self) -> Callable[[float], bool]:
        run = self.context.run
        submitted_at, stages = run.read_launch(self.context.launch)["at"], EarlierStages(run)
        return lambda date: date > submitted_at and not stages.were_running_at(date)

    def _joined(self, sources: list[DataSource], paths: list[str | None], key: str) -> Any:
        found = [
            (source, datasets.Dataset.from_file(path)) for source, path in zip(sources, paths, strict=True) if path
        ]
        if not found:
            raise Failure("bad_data", f"{key} is left without a row; see to data.holdout and data.preprocess")
        if len({conformed.describe(rows[0]) for _, rows in found}) > 1:
            raise Failure("bad_data", f"{' and '.join(source.name for source in sources)} differ in their columns")
        # A fixed seed, so that a smaller fraction is part of a larger one.
        parts = [
            rows.shuffle(seed=0, keep_in_memory=True).select(range(math.ceil(source.fraction * len(rows))))
            if source.fraction < 1
            else rows
            for source, rows in found
        ]
        weights = [source.options.get("weight", 0) for source, _ in found]
        if len(parts) > 1 and all(weights):
            shares = [weight / sum(weights) for weight in weights]
            joined = datasets.interleave_datasets(parts, shares, seed=0, stopping_strategy="all_exhausted")
        else:
            joined = parts[0] if len(parts) == 1 else datasets.concatenate_datasets(parts)
        joined.info.description = " ".join(Path(path).stem for path in filter(None, paths))  # what `tokens` knows it by
        return joined

    def _identity(self, source: DataSource, evaluating: bool) -> Any:
        recipe = self.recipe(source, evaluating=evaluating)
        code = self.spec.code.snapshot if recipe.runs_own_code else None
        return (
            dataclasses.asdict(source),
            repr(recipe.rules),
            recipe.columns,
            recipe.steps,
            self.spec.data.get("holdout"),
            code,
        )

    def _path_for_training_data(self, kind: str, inputs: Any, suffix: str) -> Path:
        return self._path(kind, [[self._identity(each, False) for each in self.spec.train_data], inputs], suffix)

    def _path(self, kind: str, inputs: Any, suffix: str) -> Path:
        return (
            self._folder
            / f"{kind}-{hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:16]}{suffix}"
        )


def _write(path: Path, features: Any, pieces: Iterable[Any], write: Callable[[Any, Any], None]) -> None:
    """Aside, then renamed, since evaluation jobs may prepare the same at once."""
    with files.drafted(path) as draft, ArrowWriter(features=features, path=str(draft)) as writer:
        for piece in pieces:
            write(writer, piece)
        writer.finalize()
