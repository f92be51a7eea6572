"""Turning the spec's data sources into datasets."""

import math
from collections.abc import Iterator
from typing import Any

import datasets

from jobctl.catalog import sft_records
from jobctl.errors import InputError
from jobctl.runs.spec import DataSource
from jobctl.session.participant import Participant
from jobctl.worker.failure import Failure


def load(participant: Participant, sources: list[DataSource], arguments: Any) -> Any:
    with arguments.main_process_first(local=True):  # the others on its node then read its cache
        parts = [_load_source(participant, source, arguments.dataset_text_field) for source in sources]
    forms = {sft_records.columns_of(part[0], arguments.dataset_text_field) for part in parts}
    if len(forms) > 1:
        raise Failure("bad_data", f"{' and '.join(source.name for source in sources)} differ in their columns")
    return parts[0] if len(parts) == 1 else datasets.concatenate_datasets(parts)


def _load_source(participant: Participant, source: DataSource, text_field: str) -> Any:
    if source.files:
        dataset = _load_files(participant, source, text_field)
    else:
        dataset = datasets.load_dataset(source.name, source.config, split=source.split, revision=source.revision)
        if not sft_records.columns_of(dataset[0], text_field):
            raise Failure("bad_data", f"{source.name} has no column to train on among {dataset.column_names}")
        # Chat datasets often carry the first turn as `prompt` too, and TRL would take that for their form.
        if "prompt" in dataset.column_names and "completion" not in dataset.column_names:
            dataset = dataset.remove_columns("prompt")
    if source.fraction < 1:
        # A fixed seed, so that a smaller fraction is part of a larger one.
        dataset = dataset.shuffle(seed=0).select(range(math.ceil(source.fraction * len(dataset))))
    return dataset


def _load_files(participant: Participant, source: DataSource, text_field: str) -> Any:
    # A tuple, since datasets would shard a list.
    copies = tuple((str(file.found_in(participant.node_dir)), file.path) for file in source.files)
    try:
        return datasets.Dataset.from_generator(
            _records,
            features=_features(next(_records(copies, text_field))),
            gen_kwargs={"copies": copies, "text_field": text_field},
            cache_dir=str(participant.node_dir / "datasets"),  # its lock would fail on Lustre
        )
    except (InputError, FileNotFoundError, datasets.exceptions.DatasetGenerationError) as error:
        raise Failure("bad_data", str(error.__cause__ or error).replace("\n", ";")) from None


def _features(first: dict[str, Any]) -> Any:
    """Turns differ in their keys, and a type guessed from the first rows would lose those that come later."""
    if not sft_records.is_chat(first):
        return None
    turns = {column: datasets.List(datasets.Json()) for column, value in first.items() if isinstance(value, list)}
    return datasets.Features(turns | {"tools": datasets.Value("string"), "chat_template_kwargs": datasets.Json()})


def _records(copies: tuple[tuple[str, str], ...], text_field: str) -> Iterator[dict[str, Any]]:
    for copy, original in copies:
        with open(copy, "rb") as lines:
            yield from sft_records.read_records(lines, original, text_field)
