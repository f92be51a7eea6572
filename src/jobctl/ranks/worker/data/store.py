"""A run's prepared data. Each table is made once, and later attempts and evaluations map the same files.

A table has two names. In the run's own folder, it is named by the run's settings, which is quick and never changes
between attempts. On the shelf, where other runs look for it, it is named by the content of all that shapes it.
"""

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
import pyarrow
from datasets.arrow_writer import ArrowWriter

from jobctl.core.data import Record, conformed, holdout
from jobctl.core.data.holdout import HOLDOUT
from jobctl.core.data.labels import LabelSet
from jobctl.core.data.recipe import Recipe
from jobctl.core.store import files, in_place, shelf
from jobctl.core.store.files import Json
from jobctl.core.store.in_place import EarlierStages
from jobctl.core.store.spec import DataSource, JobSpec
from jobctl.ranks.failure import Failure
from jobctl.ranks.session.context import RankContext
from jobctl.ranks.worker import heartbeats, ranks
from jobctl.ranks.worker.data import keys, pieces, workshop
from jobctl.ranks.worker.data.pieces import Cutter, Piece, Survey
from jobctl.ranks.worker.data.sources import RawRecord, SourcePass
from jobctl.ranks.worker.data.workshop import Key, MakePart, Tick, Workshop
from jobctl.ranks.worker.health import RowCounts
from jobctl.ranks.worker.tokenizing import DataFitting

_STREAMED_HOLDOUT_ROWS = 1000
_ROWS_A_PULSE = 1000
_SMOKE_ROWS = 2000
_BATCH_ROWS = 1000  # as `datasets` writes and maps them
_LOTS = datasets.Features({"lot": datasets.Value("float64")})
_LABELS = datasets.Features({"label": datasets.Value("string"), "where": datasets.Value("string")})

Encode = Callable[[Any, Tick], Any]  # some rows → as many rows of tokens
Finish = Callable[[Any], tuple[Any, RowCounts | None]]  # all of those → the examples, and their counts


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


@dataclasses.dataclass(frozen=True)
class _Pass:
    """What one pass over a source makes of its records."""

    activity: str  # for the log, before the source's name
    recipe: Recipe
    conform: Callable[[Iterable[RawRecord]], Iterable[RawRecord]] | None  # it may call the user's functions
    finish: Callable[[Iterable[RawRecord]], Iterable[Record]]
    features: Any = None  # by default, those of the first row
    inputs: Any = None  # what else shapes the table
    most: int | None = None

    def conformed(self, records: Iterable[RawRecord]) -> Iterable[RawRecord]:
        if self.conform is None:
            return records
        return self.conform(records)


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
        # The user's function may remember earlier records, as one that drops duplicates does. So it must see the same
        # passes in the same order, even where another job or attempt has made the earlier tables.
        self._ordered_passes: list[str] = []  # the names of their tables
        self._passes_not_seen: dict[str, tuple[DataSource, _Pass]] = {}
        self._surveys: dict[str, list[Survey]] = {}
        self._mixes: dict[str, list[tuple[DataSource, str]]] = {}  # by a dataset's description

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
        return self._joined(sources, paths, "data.train")

    def training_sample(self) -> Any:
        """The first record, which tells a trainer the data's form."""
        source = self.spec.train_data[0]
        path = self._rows_file(source, evaluating=False, most=1)
        return self._joined([DataSource(source.name)], [path], "data.train")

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
            sets[name] = self._joined(sources, paths, "data.eval")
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
        return self._joined(without_fractions_or_weights, paths, "data.holdout")

    def holdout_threshold(self) -> float:
        """A record is held out if its lot is below this."""
        wanted: float = self.spec.data.get("holdout") or 0
        if not wanted or self.streamed:
            return wanted

        def find_threshold(paths: list[str]) -> float:
            lots = []
            for path in paths:
                lots += datasets.Dataset.from_file(path).data["lot"].to_pylist()
            return holdout.threshold_among(lots, wanted)

        threshold: float = self._cached_from_tables("holdout", self._lots_file, find_threshold)
        return threshold

    def labels_in_data(self) -> set[str]:
        """The labels of all training rows, those that are held out too. Call on every rank."""

        def gather(paths: list[str]) -> list[str]:
            seen = LabelSet()
            for path in paths:
                for row in datasets.Dataset.from_file(path):
                    seen.add(row["label"], row["where"])
            return list(seen.first_seen_at)

        return set(self._cached_from_tables("labels-in-data", self._labels_file, gather))

    def _cached_from_tables(
        self, kind: str, table_of: Callable[[DataSource], str | None], work: Callable[[list[str]], Any]
    ) -> Any:
        """As `cached`, for a fact that `work` finds in a table of each training source."""
        paths = []
        if not ranks.on_first(self._path_for_training_data(kind, [], ".json").exists):
            paths = [table_of(source) for source in self.spec.train_data]
        return self.cached(kind, [], lambda: work([path for path in paths if path]))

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
                with files.drafted(path) as draft:
                    _write(draft, features, work(), ArrowWriter.write)

        ranks.on_first(write_if_missing)
        return datasets.Dataset.from_file(str(path))

    def cached_examples(
        self, rows: Any, inputs: Any, key: Callable[[], Key], encode: Encode | None, finish: Finish
    ) -> tuple[Any, RowCounts | None]:
        """The examples of the rows, and their counts. Call on every rank.

        `inputs` is all else that they depend on within this run, and `key` gives all that they depend on in any.
        Without `encode`, one process does it all, and `finish` gets the rows themselves.
        """
        path = self._path("tokens", [rows.info.description, len(rows), inputs], ".arrow")

        def whole_key() -> Key:
            tokens = key()
            if not tokens.is_shared:
                return Key(path.stem, is_shared=False)
            with heartbeats.while_busy(self.context.journal.pulse):
                mix = self._mixes[rows.info.description]
                contents = [[_content_of(file), source.fraction, source.options.get("weight")] for source, file in mix]
            return Key(["tokens", contents, len(rows), tokens.inputs])

        def make(shop: Workshop) -> None:
            parts = []
            if encode:
                parts = shop.make(_parts_to_encode(rows, encode))
            shop.join(functools.partial(_write_examples, rows, parts, finish))

        activity = f"tokenizing {len(rows):,} rows"
        workshop.obtain(self.context, path, activity, lambda: Key(*ranks.on_first(whole_key)), make)
        stored_counts = ranks.on_first(lambda: files.read_json(shelf.note_beside(path)))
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

    def _joined(self, sources: list[DataSource], paths: list[str | None], key: str) -> Any:
        joined = _joined(sources, paths, key)
        mix = [(source, path) for source, path in zip(sources, paths, strict=True) if path]
        # `cached_examples` knows the dataset by this.
        joined.info.description = " ".join(Path(path).stem for _, path in mix)
        self._mixes[joined.info.description] = mix
        return joined

    def _rows_file(
        self, source: DataSource, *, evaluating: bool, held_below: float = 0, most: int | None = None
    ) -> str | None:
        """The path of the source's prepared rows, or None if it has none. Call on every rank."""
        path = self._path("rows", [self._identity(source, evaluating), evaluating, held_below, most], ".arrow")
        recipe = self.recipe(source, evaluating=evaluating)
        recipe.fit_to_template = None  # which `finish` sees to, since it needs no order

        def conform(records: Iterable[RawRecord]) -> Iterator[RawRecord]:
            """With a holdout, evaluation takes the records that are held out, and training the others."""
            for raw in records:
                if held_below and (raw.lot(HOLDOUT) < held_below) != evaluating:
                    continue
                yield from _applied(recipe, raw)

        def finish(records: Iterable[RawRecord]) -> Iterator[Record]:
            for record, where, _ in records:
                if conformed.is_chat(record):
                    record = self._fitting.fit(record, where)
                yield record

        work = _Pass("reading", recipe, conform, finish, inputs=[evaluating, held_below], most=most)
        found = self._table(source, path, work)
        if found and self._fitting.traits.takes_images:
            ranks.on_first(lambda: self._refuse_changed_images(found))
        return found

    def _lots_file(self, source: DataSource) -> str | None:
        def lots(records: Iterable[RawRecord]) -> Iterator[Record]:
            return ({"lot": raw.lot(HOLDOUT)} for raw in records)

        work = _Pass("choosing the held-out rows of", self.recipe(source, evaluating=False), None, lots, _LOTS)
        return self._table(source, self._path("lots", self._identity(source, evaluating=False), ".arrow"), work)

    def _labels_file(self, source: DataSource) -> str | None:
        recipe = self.recipe(source, evaluating=False)

        def conform(records: Iterable[RawRecord]) -> Iterator[RawRecord]:
            for raw in records:
                yield from _applied(recipe, raw)

        def new_labels(records: Iterable[RawRecord]) -> Iterator[Record]:
            first_seen_at: dict[str, str] = {}
            for record, where, _ in records:
                first_seen_at.setdefault(record["label"], where)
            return ({"label": label, "where": where} for label, where in first_seen_at.items())

        # Its errors name a file, so it goes by the files' names too.
        work = _Pass("finding the labels of", recipe, conform, new_labels, _LABELS, inputs=source.name)
        return self._table(source, self._path("labels", self._identity(source, evaluating=False), ".arrow"), work)

    def _table(self, source: DataSource, path: Path, work: _Pass) -> str | None:
        """The path of the table that one pass makes of the source, or None if it has no rows."""
        needs_order = self._needs_order(work)
        if needs_order:
            self._passes_not_seen[path.name] = (source, work)

        def write_from_the_start() -> None:
            if not path.exists():
                if needs_order:
                    self._catch_up(path.name, self.context.journal.pulse)
                rows = work.finish(work.conformed(self.raw_records(source)))
                with files.drafted(path) as draft:
                    _write_rows(draft, work.features, itertools.islice(rows, work.most))

        if work.most or self.spec.mode == "smoke" or (self.streamed and not source.files):
            ranks.on_first(write_from_the_start)
        else:
            activity = f"{work.activity} {os.path.basename(source.name)}"
            make = functools.partial(self._make_table, source, work, path.name)
            workshop.obtain(self.context, path, activity, lambda: self._key(source, work), make)
        if needs_order:
            self._ordered_passes.append(path.name)
        if ranks.on_first(lambda: path.stat().st_size) == 0:
            return None
        return str(path)

    def _needs_order(self, work: _Pass) -> bool:
        return bool(work.conform and work.recipe.runs_own_code and not self.spec.data.get("parallel_preprocess"))

    def _catch_up(self, name: str, tick: Tick) -> None:
        """Shows the user's function the passes that came before the one of this name, which it is about to see."""
        self._passes_not_seen.pop(name, None)
        for source, work in self._passes_not_seen.values():
            for _ in itertools.islice(work.conformed(pieces.ticking(self.raw_records(source), tick)), work.most):
                pass
        self._passes_not_seen.clear()

    def _key(self, source: DataSource, work: _Pass) -> Key:
        content = keys.of_content(source, self._survey(source))
        inputs = [work.activity, work.inputs, content.inputs, keys.of_reading(work.recipe)]
        if work.conform:
            inputs.append(keys.of_conforming(self.context, source, work.recipe))
        if self._needs_order(work):
            inputs.append(list(self._ordered_passes))
        return Key(inputs, content.is_shared)

    def _survey(self, source: DataSource) -> list[Survey]:
        name = repr(source.files)
        if name not in self._surveys:
            self._surveys[name] = pieces.survey(self.context, source)
        return self._surveys[name]

    def _make_table(self, source: DataSource, work: _Pass, name: str, shop: Workshop) -> None:
        cutter = Cutter(self.context, source, work.recipe, self._survey(source))
        conformed_in_order = work.conformed

        def in_order(records: Iterable[RawRecord], tick: Tick) -> Iterable[RawRecord]:
            self._catch_up(name, tick)
            return conformed_in_order(records)

        if self._needs_order(work):
            all_pieces = cutter.pieces_through(shop, in_order)
            work = dataclasses.replace(work, conform=None)
        else:
            all_pieces = cutter.pieces(shop)

        @functools.cache
        def features() -> Any:
            """By the source's first row, whose form the recipe then requires of every other."""
            records = itertools.chain.from_iterable(piece() for piece in all_pieces)
            first = next(iter(work.finish(itertools.islice(work.conformed(records), 1))), None)
            return first and (work.features or features_of(first))

        def make_part(piece: Piece, draft: Path, tick: Tick) -> None:
            _write_rows(draft, features(), work.finish(work.conformed(pieces.ticking(piece(), tick))))

        parts = {f"rows-{number}": functools.partial(make_part, piece) for number, piece in enumerate(all_pieces)}
        shop.join(functools.partial(_concatenate, shop.make(parts)))

    def _refuse_changed_images(self, path: str) -> None:
        """Images are too many to look at when submitting, so their dates tell. It looks once, at rows that are new."""
        rows = datasets.Dataset.from_file(path).data
        was_checked = Path(path).with_suffix(".checked")
        if "images" not in rows.column_names or was_checked.exists():
            return
        for batch in rows.to_batches():
            self.context.journal.pulse()
            images = batch["images"].flatten()
            for image in images.filter(images.field("bytes").is_null()).field("path").to_pylist():
                if not os.path.isfile(image) or self._is_later_edit(os.path.getmtime(image)):
                    raise Failure("input_changed", f"{image} has changed since it was submitted")
        was_checked.touch()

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
    return _mixed(parts, [source.options.get("weight", 0) for source in sources_with_rows])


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


def _applied(recipe: Recipe, raw: RawRecord) -> Iterator[RawRecord]:
    """The record in its task's form, unless the recipe drops it."""
    record = recipe.apply(*raw)
    if record:
        yield raw._replace(record=record)


def _content_of(rows_file: str) -> str:
    """The hash of a file of rows. One that an earlier release wrote has no note."""
    noted: str | None = files.read_mapping(shelf.note_beside(Path(rows_file))).get("sha256")
    return noted or in_place.sha256_of(rows_file)


def _parts_to_encode(rows: Any, encode: Encode) -> dict[str, MakePart]:
    def encode_part(indices: range, draft: Path, tick: Tick) -> None:
        _write_dataset(draft, encode(rows.select(indices), tick))

    row_bytes = rows.data.nbytes / rows.data.num_rows
    count = _rows_in_a_part(workshop.part_bytes(int(row_bytes * len(rows) / 4)) / row_bytes)
    ranges = [range(start, min(start + count, len(rows))) for start in range(0, len(rows), count)]
    return {f"tokens-{each.start}-{each.stop}": functools.partial(encode_part, each) for each in ranges}


def _rows_in_a_part(wanted: float) -> int:
    """Each batch of the packing must begin where a part or a batch of one does, since TRL misreads some slices."""
    if wanted >= _BATCH_ROWS:
        return int(wanted // _BATCH_ROWS) * _BATCH_ROWS
    return max(count for count in range(1, int(max(1, wanted)) + 1) if _BATCH_ROWS % count == 0)


def _write_examples(rows: Any, parts: list[Path], finish: Finish, table: Path) -> Json:
    datasets.disable_caching()  # the steps between then go to the node's own disk
    try:
        if parts:
            rows = datasets.concatenate_datasets([datasets.Dataset.from_file(str(part)) for part in parts])
        examples, counts = finish(rows)
    finally:
        datasets.enable_caching()
    _write_dataset(table, examples)
    if counts is None:
        return {}
    return dataclasses.asdict(counts)


def _concatenate(parts: list[Path], table: Path) -> Json:
    """Joins Arrow files that have one schema, or are empty."""
    filled = [part for part in parts if part.stat().st_size]
    table.touch()
    if filled:
        schema = pyarrow.ipc.open_stream(str(filled[0])).schema
        with pyarrow.ipc.new_stream(str(table), schema) as writer:
            for part in filled:
                writer.write_table(pyarrow.ipc.open_stream(str(part)).read_all())
    return {"sha256": in_place.sha256_of(str(table))}


def _write_rows(path: Path, features: Any, rows: Iterable[Record]) -> None:
    """Without a row, the file is left empty. Without `features`, the first row decides them."""
    rows = iter(rows)
    first = next(rows, None)
    if first is None:
        return
    features = features or features_of(first)
    encoded = (features.encode_example(row) for row in itertools.chain([first], rows))
    _write(path, features, encoded, ArrowWriter.write)


def _write_dataset(path: Path, dataset: Any) -> None:
    _write(path, dataset.features, dataset.with_format("arrow").iter(_BATCH_ROWS), ArrowWriter.write_table)


def _write(path: Path, features: Any, items: Iterable[Any], write: Callable[[Any, Any], None]) -> None:
    with path.open("wb") as file, ArrowWriter(features=features, stream=file) as writer:
        for item in items:
            write(writer, item)
        writer.finalize(close_stream=False)
