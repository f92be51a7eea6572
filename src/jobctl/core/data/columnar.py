"""Parquet files, and the Arrow files of a dataset that was saved to disk."""

import json
from collections.abc import Iterator
from typing import Any

import pyarrow
import pyarrow.parquet

from jobctl.core.data import Record, bad

_BATCH_ROWS = 256


def rows(path: str, label: str, kind: str, skipped: int) -> Iterator[tuple[int, Record]]:
    """Each row after the first `skipped`, with its number."""
    if kind == "parquet":
        batches = _parquet_batches(path, skipped)
    else:
        batches = _arrow_batches(path)
    try:
        for rows_before, batch in batches:
            if rows_before + len(batch) <= skipped:
                continue
            features = _features_of(batch)
            for number, row in enumerate(batch.to_pylist(), rows_before + 1):
                if number > skipped:
                    yield number, decoded(row, features)
    except pyarrow.ArrowException as error:
        raise bad(label, f"this is not a whole {kind} file: {error}", "write it again") from None


def _features_of(batch: Any) -> Any:
    """The types of the columns, if the datasets library wrote the file."""
    metadata = batch.schema.metadata or {}
    description = json.loads(metadata.get(b"huggingface", "{}"))
    return description.get("info", {}).get("features", {})


def decoded(value: Any, feature: Any) -> Any:
    """The datasets library stores a class as its number, and a value of mixed type as JSON."""
    if value is None or not isinstance(feature, dict):
        return value
    kind = feature.get("_type")
    if kind == "ClassLabel":
        if value < 0:  # unlabelled
            return None
        return feature["names"][value]
    if kind == "Json" and isinstance(value, str):
        return json.loads(value)
    if isinstance(value, list):
        return [decoded(item, feature.get("feature")) for item in value]
    if isinstance(value, dict) and kind is None:
        return {name: decoded(item, feature.get(name)) for name, item in value.items()}
    return value


def _parquet_batches(path: str, skipped: int) -> Iterator[tuple[int, Any]]:
    """Each batch with the number of rows before it. A group of rows that are all skipped is not read."""
    file = pyarrow.parquet.ParquetFile(path)
    rows_before = 0
    for group in range(file.num_row_groups):
        rows_in_group = file.metadata.row_group(group).num_rows
        if rows_before + rows_in_group <= skipped:
            rows_before += rows_in_group
            continue
        for batch in file.iter_batches(_BATCH_ROWS, row_groups=[group]):
            yield rows_before, batch.replace_schema_metadata(file.schema_arrow.metadata)
            rows_before += len(batch)


def _arrow_batches(path: str) -> Iterator[tuple[int, Any]]:
    rows_before = 0
    for batch in pyarrow.ipc.open_stream(pyarrow.memory_map(path)):
        yield rows_before, batch
        rows_before += len(batch)
