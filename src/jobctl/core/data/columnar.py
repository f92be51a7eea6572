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
    try:
        for before, batch in _parquet(path, skipped) if kind == "parquet" else _arrow(path):
            if before + len(batch) > skipped:
                features = json.loads((batch.schema.metadata or {}).get(b"huggingface", "{}"))
                features = features.get("info", {}).get("features", {})
                for number, row in enumerate(batch.to_pylist(), before + 1):
                    if number > skipped:
                        yield number, decoded(row, features)
    except pyarrow.ArrowException as error:
        raise bad(label, f"this is not a whole {kind} file: {error}", "write it again") from None


def decoded(value: Any, feature: Any) -> Any:
    """The datasets library stores a class as its number, and a value of mixed type as JSON."""
    if value is None or not isinstance(feature, dict):
        return value
    kind = feature.get("_type")
    if kind == "ClassLabel":
        return feature["names"][value] if value >= 0 else None
    if kind == "Json" and isinstance(value, str):
        return json.loads(value)
    if isinstance(value, list):
        return [decoded(item, feature.get("feature")) for item in value]
    if isinstance(value, dict) and kind is None:
        return {name: decoded(item, feature.get(name)) for name, item in value.items()}
    return value


def _parquet(path: str, skipped: int) -> Iterator[tuple[int, Any]]:
    file, before = pyarrow.parquet.ParquetFile(path), 0
    for group in range(file.num_row_groups):
        if before + (size := file.metadata.row_group(group).num_rows) <= skipped:
            before += size
            continue
        for batch in file.iter_batches(_BATCH_ROWS, row_groups=[group]):
            yield before, batch.replace_schema_metadata(file.schema_arrow.metadata)
            before += len(batch)


def _arrow(path: str) -> Iterator[tuple[int, Any]]:
    before = 0
    for batch in pyarrow.ipc.open_stream(pyarrow.memory_map(path)):
        yield before, batch
        before += len(batch)
